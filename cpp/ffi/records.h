// The records that describe stages, as docs/format.md defines them, and the call that runs them.
#pragma once

#include "ffi/call.h"
#include "nn/stage.h"

namespace jb {

using List = std::vector<int64_t>;

inline constexpr size_t kMostStages = 64;

// A buffer of a stage. The input and the output are those of the forward pass.
struct Slot {
  // The examples share those from the kernel on.
  enum Shape {
    kInput,
    kOutput,
    kPerExample,
    kPerPixel,
    kScalars,
    kKernel,
    kVector,
    kScalar,
    kDepthMatrix,
    kHeightMatrix,
    kWidthMatrix
  };

  const char* name;
  Shape shape;
  float* nn::Stage::* pointer;
};

struct Signature {
  // The operands of the post-ops lie between the first and the last.
  std::vector<Slot> operands, results, last_operands = {};
};

struct Record {
  // In the order of their codes.
  enum Key {
    kTypes,
    kRank,
    kChannels,
    kWindow,
    kPostOps,
    kWinograd,
    kPacked,
    kEpsilon,
    kCentered,
    kCounts,
    kSources,
    kWeights,
    kDense,
    kZeroPoint,
    kWidened,
    kHeads,
    kOrders,
    kScoreOps,
    kMatrices,
    kSmallInputs,
    kKeys
  };

  // A field of one number, which must be below `limit`. An absent one is 0.
  int64_t Scalar(Key key, int64_t limit = 2) const;
  int Rank() const;
  // Of the blocked images that it reads, and of those that it writes. Its other types follow.
  ElementType InputType() const;
  ElementType OutputType() const;
  // Without buffers, for one example whose input has these spatial extents.
  nn::Stage StageOn(Ints size, bool dense) const;

  nn::Stage::Kind kind;
  Ints fields[kKeys] = {};
  const Signature* signature = nullptr;  // In place of its kind's.
};

// Attributes hold a float as its bits.
float FloatOfBits(int64_t bits);

// Their fields point into `stages`.
std::vector<Record> DecodeRecords(Ints stages);

// What Python asks while it lowers: see jax_blocked/_native.pyi.
int64_t ChainLength(Ints stages, List size, bool is_narrow);
nn::Conv ConvOfRecord(Ints stage);  // Without extents or padding.

// The attributes of those names.
struct StageOptions {
  int64_t ragged = 0, joined = 0;
};

// stages.cc
void HandleStages(Call& call);
void RunStages(Call& call, const std::vector<Record>& records, StageOptions options = {});
// Runs `count` calls as one, if that gains, with the bits that each would give. Their operands and
// then their results lie `steps` bytes after those of the call before.
bool RunStagesRepeated(Call& call, int64_t count, Ints steps);
// attention.cc
void RunAttention(Call& call, const Record& record);

}  // namespace jb
