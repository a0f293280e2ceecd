// The buffers that each kind of stage takes, and their shapes.
#pragma once

#include "base/small_vector.h"
#include "ffi/records.h"

namespace jb {

struct Kind {
  void (*run)(Workers&, nn::Stage&);  // Null if it runs only as a chain.
  Signature signature;
};

const Kind& KindOf(nn::Stage::Kind kind);
// Whether this stage does without a buffer that its kind has.
bool Lacks(const nn::Stage& stage, const Slot& slot);

inline constexpr Slot kZeroPoints[] = {{"the zero point", Slot::kScalar, &nn::Stage::zero_point},
                                       {"the zero points", Slot::kScalars, &nn::Stage::zero_point}};

inline constexpr Slot kMatrices[nn::kAxes] = {
    {"a matrix", Slot::kDepthMatrix, &nn::Stage::depth_matrix},
    {"a matrix", Slot::kHeightMatrix, &nn::Stage::height_matrix},
    {"a matrix", Slot::kWidthMatrix, &nn::Stage::width_matrix}};
// What the field `matrices` says of an axis.
enum Sampling { kListed, kUnchanged, kByMatrix, kSamplings };

// An image has axes for its examples, its blocks and its lanes, beside the spatial ones.
inline constexpr int kOtherImageAxes = 3;
using Shape = SmallVector<int64_t, nn::kAxes + kOtherImageAxes + 1>;

Shape ShapeOf(const nn::Conv& conv, Slot::Shape slot);
// The extents of its spatial axes.
Ints SizeOfImage(Ints shape, int rank);

// Gives a stage that resamples its samples, for a result of this size.
void SetSamples(nn::Stage& stage, const Record& record, Ints size);
// Whether they subtract, multiply by and add a vector, and then at most add an image and activate.
bool HasGradient(const nn::PostOps& post_ops);

}  // namespace jb
