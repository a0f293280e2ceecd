// Runs another call once for each example, with shapes and attributes that follow from its sizes.
#include "ffi/sized.h"

#include <algorithm>
#include <map>
#include <memory>

#include "base/integers.h"
#include "cpu/tuning.h"
#include "ffi/records.h"
#include "move/slice.h"

namespace jb {
namespace {

// In the order of their codes in docs/format.md.
enum Operator {
  kNumber,
  kSize,
  kAdd,
  kMultiply,
  kFloorDivide,
  kMod,
  kMaximum,
  kMinimum,
  kOperators
};
constexpr int kStepFields = 3, kOwnAttributes = 4;
// A number from here down stands for the value of a step.
constexpr int64_t kFirstStep = -(int64_t{1} << 62);

int64_t Apply(int64_t op, int64_t a, int64_t b) {
  if (op == kMaximum || op == kMinimum) return op == kMaximum ? Max(a, b) : Min(a, b);
  if (op == kFloorDivide || op == kMod) {
    b += b == 0;
    const int64_t quotient = a / b - (a % b != 0 && (a < 0) != (b < 0));
    return op == kMod ? a - quotient * b : quotient;
  }
  int64_t result;
  const bool overflows =
      op == kAdd ? __builtin_add_overflow(a, b, &result) : __builtin_mul_overflow(a, b, &result);
  return overflows ? INT64_MAX : result;
}

std::vector<int64_t> Evaluate(Ints steps, const int32_t* sizes, int64_t count) {
  Require(steps.size % kStepFields == 0, "steps has ", steps.size, " entries, not 3 for each");
  std::vector<int64_t> values;
  values.reserve(steps.size / kStepFields);
  while (steps.size > 0) {
    const Ints step = steps.Take(kStepFields);
    const int64_t op = step[0], known = op == kSize ? count : values.size();
    Require(op == kNumber ||
                (Within(op, kOperators) && Within(step[1], known) && Within(step[2], known)),
            "the step ", step, " has no such operator or operand");
    values.push_back(op == kNumber ? step[1]
                     : op == kSize ? sizes[step[1]]
                                   : Apply(op, values[step[1]], values[step[2]]));
    Require(kFirstStep < values.back() && values.back() < -kFirstStep, "the step ", step,
            " overflows");
  }
  return values;
}

const CallTarget& TargetOf(Ints letters) {
  static const auto& by_name = *[] {
    auto* const all = new std::map<std::string, const CallTarget*>;
    for (const CallTarget& target : CallTargets()) {
      if (target.handler != HandleSized) all->emplace(target.FullName(), &target);
    }
    return all;
  }();
  const auto found = by_name.find(std::string(letters.begin(), letters.end()));
  Require(found != by_name.end(), "call spells no other target, so upgrade jax_blocked");
  return *found->second;
}

// The first of a list in which each shape follows its rank.
Ints TakeShape(Ints& list) {
  Require(list.size > 0 && Within(list[0], list.size), "shapes or rooms has too few entries");
  return list.Take(list.Take(1)[0]);
}

// The other call, as one example has it.
class ExampleFrame final : public Frame {
 public:
  ExampleFrame(const Frame& outer, int64_t version, std::vector<int64_t> values, Ints shapes,
               Ints rooms, std::vector<TypedBuffer> buffers, Workers& workers)
      : outer_(outer), version_(version), values_(std::move(values)), buffers_(std::move(buffers)) {
    operand_count = outer.operand_count - 1, result_count = outer.result_count;
    attribute_count = outer.attribute_count - kOwnAttributes;
    shapes = Filled(shapes);
    for (int64_t i = 0; i < operand_count + result_count; ++i) {
      Buffer& buffer = buffers_[i].buffer;
      const int64_t count = buffer.shape.end()[-1];
      const Ints shape = TakeShape(shapes), room = i < operand_count ? TakeShape(rooms) : Ints();
      buffer.shape = room.size ? room : shape;
      Require(CountElements(buffer) <= count, "a buffer of ", count, " elements cannot hold ",
              buffer.shape);
      if (!(buffer.shape == shape)) buffer = Compacted(workers, buffer, shape);
    }
    Require(shapes.size == 0 && rooms.size == 0, "shapes or rooms has too many entries");
  }

  TypedBuffer Operand(int64_t i) const override { return buffers_[i]; }
  TypedBuffer Result(int64_t i) const override { return buffers_[operand_count + i]; }
  std::optional<int64_t> Scalar(std::string_view name) const override {
    const std::optional<int64_t> value = name == "version" ? version_ : outer_.Scalar(name);
    return value ? std::optional(Filled(*value)) : value;
  }
  std::optional<Ints> Array(std::string_view name) const override {
    const std::optional<Ints> values = outer_.Array(name);
    return values ? std::optional(Filled(*values)) : values;
  }

  int64_t CountEmpty(int64_t first, int64_t end) const {
    return std::count_if(buffers_.begin() + first, buffers_.begin() + end,
                         [](const TypedBuffer& given) { return CountElements(given.buffer) == 0; });
  }

 private:
  struct alignas(kLineBytes) Line {
    char bytes[kLineBytes];
  };

  // A copy of the start of each axis.
  Buffer Compacted(Workers& workers, const Buffer& padded, Ints shape) {
    Require(shape.size == padded.shape.size && shape.size <= kMaxRank &&
                std::equal(shape.begin(), shape.end(), padded.shape.begin(), std::less_equal()),
            "the room ", padded.shape, " cannot hold ", shape);
    Buffer copy = {nullptr, shape, padded.width};
    std::unique_ptr<Line[]> lines(new Line[CeilDiv(CountElements(copy) * copy.width, kLineBytes)]);
    Descriptor row_major;
    std::vector<int64_t> ranges;
    for (int axis = 0; axis < shape.size; ++axis) {
      row_major.sizes.push_back(kBufferExtent), row_major.order.push_back(axis);
      ranges.insert(ranges.end(), {shape[axis], 0, 1, 0, 1});
    }
    copy.data = reinterpret_cast<char*>(copies_.emplace_back(std::move(lines)).get());
    Slice(workers, Bind(row_major, padded), nullptr, ranges, Bind(row_major, copy));
    return copy;
  }

  int64_t Filled(int64_t number) const {
    if (number > kFirstStep) return number;
    Require(kFirstStep - number < int64_t(values_.size()), "there is no step ",
            kFirstStep - number);
    return values_[kFirstStep - number];
  }
  Ints Filled(Ints numbers) const {
    std::vector<int64_t>& filled = arrays_.emplace_back(numbers.begin(), numbers.end());
    for (int64_t& number : filled) number = Filled(number);
    return filled;
  }

  const Frame& outer_;
  const int64_t version_;
  const std::vector<int64_t> values_;
  std::vector<TypedBuffer> buffers_;
  std::vector<std::unique_ptr<Line[]>> copies_;
  mutable std::vector<std::vector<int64_t>> arrays_;
};

// Along a batch axis of size 1, all examples have the same row.
TypedBuffer RowOf(TypedBuffer given, Ints batch, int64_t example) {
  Buffer& buffer = given.buffer;
  int64_t bytes = buffer.shape[batch.size] * buffer.width;
  for (int64_t axis = batch.size - 1; axis >= 0; bytes *= buffer.shape[axis--]) {
    buffer.data += example % buffer.shape[axis] * bytes;
    example /= batch[axis];
  }
  return given;
}

bool HasEqualRows(const Buffer& sizes) {
  const int32_t* const first = reinterpret_cast<int32_t*>(sizes.data);
  return std::equal(first + sizes.shape.end()[-1], first + CountElements(sizes), first);
}

// The bytes between the rows of each buffer but the sizes, unless some have no one distance.
std::optional<List> RowSteps(const std::vector<TypedBuffer>& buffers, int64_t examples) {
  List steps;
  for (size_t i = 1; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i].buffer;
    const int64_t row = buffer.shape.end()[-1], all = CountElements(buffer);
    if (row == 0 || (all != row && all / row != examples)) return std::nullopt;
    steps.push_back(all == row ? 0 : row * buffer.width);
  }
  return steps;
}

bool AddsTasks(const Frame& frame) {
  const Ints record = frame.Array("stages").value_or(Ints());
  return record.size > 1 && Within(record[1], nn::Stage::kKinds) &&
         nn::Stage::AddsTasks(nn::Stage::Kind(record[1]));
}

void RunExample(const CallTarget& target, const ExampleFrame& frame, bool has_zero_size,
                Workers& workers) {
  const int64_t operands = frame.operand_count, results = frame.result_count;
  if (frame.CountEmpty(operands, operands + results) == results) return;
  try {
    Call inner(frame, target.version, workers);
    target.handler(inner);
  } catch (const InvalidInput&) {
    // Some handlers take nothing empty, and JAX's formulas need not agree for a size of 0.
    if (!frame.CountEmpty(0, operands) && !has_zero_size) throw;
    for (int64_t i = 0; i < results; ++i) {
      const Buffer result = frame.Result(i).buffer;
      std::fill_n(result.data, CountElements(result) * result.width, 0);
    }
  }
}

}  // namespace

void HandleSized(Call& call) {
  const CallTarget& target = TargetOf(call.Array("call"));
  const Ints steps = call.Array("steps"), shapes = call.Array("shapes"),
             rooms = call.Array("rooms");
  const Ints first = call.ResultShape(0);
  const Frame& outer = call.TakeOtherAttributes();
  Require(first.size > 0, "a result has no axis");
  const Ints batch = first.First(first.size - 1);
  std::vector<TypedBuffer> buffers;
  for (int64_t i = 0; i < Max(outer.operand_count, 1) + outer.result_count; ++i) {
    const int64_t result = i - Max(outer.operand_count, 1);
    const ElementType type = i == 0       ? kS32
                             : result < 0 ? call.OperandType(i)
                                          : call.ResultType(result);
    const Buffer buffer = result < 0 ? call.Operand(type) : call.Result(type);
    bool fits = buffer.shape.size == first.size;
    for (int64_t axis = 0; fits && axis < batch.size; ++axis)
      fits = buffer.shape[axis] == batch[axis] || (result < 0 && buffer.shape[axis] == 1);
    Require(fits, "a buffer of shape ", buffer.shape, " has no row for each of ", batch);
    buffers.push_back({buffer, type});
  }
  call.Accept();

  int64_t count = call.HasWork();
  for (int64_t extent : batch) count *= extent;
  const int64_t axes = buffers[0].buffer.shape[batch.size];
  const auto sizes_of = [&](int64_t example) {
    return reinterpret_cast<const int32_t*>(RowOf(buffers[0], batch, example).buffer.data);
  };
  const auto has_zero_size = [&](int64_t example) {
    const int32_t* const sizes = sizes_of(example);
    return std::count(sizes, sizes + axes, 0) > 0;
  };
  const auto frame_of = [&](int64_t example, Workers& workers) {
    std::vector<TypedBuffer> rows(buffers.begin() + 1, buffers.end());
    for (TypedBuffer& given : rows) given = RowOf(given, batch, example);
    return ExampleFrame(outer, target.version, Evaluate(steps, sizes_of(example), axes), shapes,
                        rooms, std::move(rows), workers);
  };

  const bool are_alike = count > 1 && HasEqualRows(buffers[0].buffer);
  const bool may_repeat = are_alike && target.handler == HandleStages && !has_zero_size(0) &&
                          std::count(rooms.begin(), rooms.end(), 0) == rooms.size;
  if (const auto row_steps = may_repeat ? RowSteps(buffers, count) : std::nullopt) {
    const ExampleFrame frame = frame_of(0, call.workers());
    Call inner(frame, target.version, call.workers());
    if (!frame.CountEmpty(0, row_steps->size()) && RunStagesRepeated(inner, count, *row_steps))
      return;
  }

  const int64_t threads = call.workers().Threads();
  // Threads share whole examples if that keeps them all busy: there are many, or they are alike.
  // But the others' sizes must not change an example's rounding.
  const bool apart = count >= threads * ActiveTuning().examples_per_thread ||
                     (are_alike && count % threads == 0 && !AddsTasks(outer));
  Workers& workers = apart ? CallingThread() : call.workers();
  ParallelFor(call.workers(), {apart ? threads : 1, count}, [&](int64_t example) {
    RunExample(target, frame_of(example, workers), has_zero_size(example), workers);
  });
}

}  // namespace jb
