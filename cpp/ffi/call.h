// The one validation of a custom call. It knows nothing of XLA's headers, so that tests and the
// fuzzer run the very code that XLA runs.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/parallel.h"
#include "cpu/kernels.h"
#include "cpu/tuning.h"
#include "layout/buffer.h"

namespace jb {

// XLA's numbers for element types.
enum ElementType : int { kBool = 1, kS8 = 2, kS32 = 4, kU8 = 6, kF16 = 10, kF32 = 11, kBf16 = 16 };
// Refuses a type that no kernel knows.
Number NumberOf(int64_t type);

// A buffer's width is 0 if its elements do not fill whole bytes.
struct TypedBuffer {
  Buffer buffer;
  int type;
};

class Frame;
// Runs a call that was accepted, on the buffers of any frame that differs only in their addresses.
using CallPlan = std::function<void(const Frame&, Workers&)>;

// What a compiled program remembers of one of its calls. Any thread may use it.
class KeptPlan {
 public:
  using Settings = std::pair<Features, const Tuning*>;
  static Settings Active() { return {ActiveFeatures(), &ActiveTuning()}; }

  // Null if there is none for the active settings.
  std::shared_ptr<const CallPlan> Find();
  void Keep(CallPlan plan, Settings settings);

 private:
  std::mutex mutex_;
  Settings settings_ = {};
  std::shared_ptr<const CallPlan> plan_;
};

// What a call came with, unchecked.
class Frame {
 public:
  virtual ~Frame() = default;
  virtual TypedBuffer Operand(int64_t i) const = 0;
  virtual TypedBuffer Result(int64_t i) const = 0;
  // Nothing if the attribute is missing or has another type.
  virtual std::optional<int64_t> Scalar(std::string_view name) const = 0;
  virtual std::optional<Ints> Array(std::string_view name) const = 0;

  int64_t operand_count = 0, result_count = 0, attribute_count = 0;
  KeptPlan* kept = nullptr;  // Unless its shapes or attributes may change.
};

// Hands out a call's attributes, and its operands and results in order. Each function refuses a
// call that does not have what is asked for.
class Call {
 public:
  // Checks that the call has its target's version.
  Call(const Frame& frame, int64_t version, Workers& workers);

  int64_t version() const { return version_; }
  Workers& workers() const { return workers_; }

  size_t buffer_count() const { return memory_.size(); }
  int64_t operands_taken() const { return operands_taken_; }
  int64_t results_taken() const { return results_taken_; }

  // Take each attribute once.
  int64_t Scalar(std::string_view name);
  int64_t ScalarOr0(std::string_view name) { return frame_.Scalar(name) ? Scalar(name) : 0; }
  Ints Array(std::string_view name);
  // For a call that passes them on.
  const Frame& TakeOtherAttributes() { return attributes_taken_ = frame_.attribute_count, frame_; }

  // Without a type, any that all such buffers share.
  Buffer Operand(std::optional<ElementType> type = std::nullopt);
  Buffer Result(std::optional<ElementType> type = std::nullopt);
  bool HasMoreResults() const { return results_taken_ < frame_.result_count; }

  // For shapes and types that the others follow from. These take nothing.
  Ints OperandShape(int64_t i) const { return OperandAt(i).buffer.shape; }
  Ints ResultShape(int64_t i) const { return ResultAt(i).buffer.shape; }
  ElementType OperandType(int64_t i) const { return ElementType(OperandAt(i).type); }
  ElementType ResultType(int64_t i) const { return ElementType(ResultAt(i).type); }

  // Call it once everything has been taken, and before any result is written. A result may
  // lie in the memory of the `overwritable` operands, and of no other.
  void Accept(Ints overwritable = {});
  // Whether any result of an accepted call has elements. The extents of empty buffers are bounded
  // by no memory.
  bool HasWork() const { return has_work_; }
  // Later runs of the same compiled call then skip the handler.
  void Run(CallPlan plan);

 private:
  struct Memory {
    const char* data;
    int64_t bytes;
  };

  TypedBuffer OperandAt(int64_t i) const;
  TypedBuffer ResultAt(int64_t i) const;
  Buffer Take(const TypedBuffer& given, std::optional<ElementType> type, int64_t position);

  const Frame& frame_;
  const int64_t version_;
  Workers& workers_;
  const KeptPlan::Settings settings_ = KeptPlan::Active();
  int64_t operands_taken_ = 0, results_taken_ = 0, attributes_taken_ = 0;
  std::optional<int> shared_type_;
  bool has_work_ = false;
  std::vector<Memory> memory_;  // The operands', then the results'.
};

// Refuses a shape other than `batch` followed by `rest`.
void RequireShape(const char* name, Ints shape, Ints batch, Ints rest);

using Handler = void (*)(Call&);

struct CallTarget {
  std::string FullName() const {
    return "jax_blocked_" + (name + ("_v" + std::to_string(version)));
  }

  const char* name;
  int version;
  const char* operation;  // As errors call it.
  Handler handler;
};

// targets.cc. Those of docs/format.md.
const std::vector<CallTarget>& CallTargets();
// released_calls.cc
void AddReleasedTargets(std::vector<CallTarget>& targets);

struct Failure {
  bool out_of_memory;  // Otherwise the call was refused.
  std::string message;
};

std::optional<Failure> Execute(const CallTarget& target, const Frame& frame, Workers& workers);

}  // namespace jb
