#include "ffi/call.h"

namespace jb {

Number NumberOf(int64_t type) {
  constexpr ElementType kTypes[kNumbers] = {kF32, kBf16, kF16, kS8, kU8};
  for (int i = 0; i < kNumbers; ++i) {
    if (kTypes[i] == type) return Number(i);
  }
  Refuse("XLA type ", type, " is none of f32, bf16, f16, s8 and u8");
}

std::shared_ptr<const CallPlan> KeptPlan::Find() {
  const std::lock_guard lock(mutex_);
  return plan_ && settings_ == Active() ? plan_ : nullptr;
}

void KeptPlan::Keep(CallPlan plan, Settings settings) {
  const std::lock_guard lock(mutex_);
  plan_ = std::make_shared<const CallPlan>(std::move(plan)), settings_ = settings;
}

Call::Call(const Frame& frame, int64_t version, Workers& workers)
    : frame_(frame), version_(version), workers_(workers) {
  const int64_t given = Scalar("version");
  Require(given == version, "format version ", given, " is unknown; this target reads ", version,
          ", so upgrade jax_blocked");
  memory_.resize(frame.operand_count + frame.result_count);
}

int64_t Call::Scalar(std::string_view name) {
  const std::optional<int64_t> value = frame_.Scalar(name);
  if (!value) Refuse("the call lacks the int64 attribute '", name, "'");
  ++attributes_taken_;
  return *value;
}

Ints Call::Array(std::string_view name) {
  const std::optional<Ints> values = frame_.Array(name);
  if (!values) Refuse("the call lacks the int64 array attribute '", name, "'");
  ++attributes_taken_;
  return *values;
}

TypedBuffer Call::OperandAt(int64_t i) const {
  Require(i < frame_.operand_count, "the call has ", frame_.operand_count,
          " operands where its attributes need more");
  return frame_.Operand(i);
}

TypedBuffer Call::ResultAt(int64_t i) const {
  Require(i < frame_.result_count, "the call has ", frame_.result_count,
          " results where its attributes need more");
  return frame_.Result(i);
}

Buffer Call::Operand(std::optional<ElementType> type) {
  const int64_t i = operands_taken_++;
  return Take(OperandAt(i), type, i);
}

Buffer Call::Result(std::optional<ElementType> type) {
  const int64_t i = results_taken_++;
  return Take(ResultAt(i), type, frame_.operand_count + i);
}

Buffer Call::Take(const TypedBuffer& given, std::optional<ElementType> type, int64_t position) {
  if (type) {
    Require(given.type == *type,
            *type == kS32   ? "sizes must be int32"
            : *type == kF32 ? "buffers must be f32"
                            : "buffers must have their stated type",
            ", not XLA type ", given.type);
  } else {
    if (!shared_type_) shared_type_ = given.type;
    Require(given.type == *shared_type_, "the buffers' dtypes differ: XLA types ", *shared_type_,
            " and ", given.type);
  }
  const Buffer& buffer = given.buffer;
  Require(buffer.width > 0, "XLA element type ", given.type, " does not fill whole bytes");
  memory_[position] = {buffer.data, CountElements(buffer) * buffer.width};
  return buffer;
}

void Call::Accept(Ints overwritable) {
  Require(operands_taken_ == frame_.operand_count && results_taken_ == frame_.result_count,
          "the call has ", frame_.operand_count, " operands and ", frame_.result_count,
          " results where its attributes need ", operands_taken_, " and ", results_taken_);
  Require(attributes_taken_ == frame_.attribute_count, "the call has ", frame_.attribute_count,
          " attributes where its target takes ", attributes_taken_);
  for (size_t i = frame_.operand_count; i < memory_.size(); ++i) {
    const Memory result = memory_[i];
    if (result.bytes == 0) continue;
    has_work_ = true;
    // XLA aliases whole buffers, so equal addresses are the only overlap there can be.
    for (int64_t j = 0; j < frame_.operand_count; ++j) {
      Require(result.data != memory_[j].data || memory_[j].bytes == 0 ||
                  std::count(overwritable.begin(), overwritable.end(), j),
              "a result aliases an operand; call it without input_output_aliases");
    }
  }
}

void Call::Run(CallPlan plan) {
  plan(frame_, workers_);
  if (frame_.kept) frame_.kept->Keep(std::move(plan), settings_);
}

void RequireShape(const char* name, Ints shape, Ints batch, Ints rest) {
  const int64_t rank = batch.size + rest.size;
  Require(shape.size == rank, name, " has ", shape.size, " axes, not ", rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t expected = axis < batch.size ? batch[axis] : rest[axis - batch.size];
    Require(shape[axis] == expected, "axis ", axis, " of ", name, " is ", shape[axis], ", not ",
            expected);
  }
}

std::optional<Failure> Execute(const CallTarget& target, const Frame& frame, Workers& workers) {
  const auto describe = [&](const char* problem) {
    return std::string("jax_blocked ") + target.operation + ": " + problem;
  };
  try {
    if (const auto plan = frame.kept ? frame.kept->Find() : nullptr)
      return (*plan)(frame, workers), std::nullopt;
    Call call(frame, target.version, workers);
    target.handler(call);
    return std::nullopt;
  } catch (const std::bad_alloc&) {
    return Failure{true, describe("out of memory")};
  } catch (const std::exception& error) {
    return Failure{false, describe(error.what())};
  }
}

}  // namespace jb
