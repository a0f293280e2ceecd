#include "layout/sizes.h"

#include "base/error.h"

namespace jb {
namespace {

enum CheckKind { kAxisSize, kElementCount, kMergedExample, kOperandSize, kZeroPoint, kFactor };

int32_t* Int32s(const Buffer& buffer) { return reinterpret_cast<int32_t*>(buffer.data); }

[[noreturn]] void RefuseSize(int64_t kind, int64_t axis, int32_t value, int32_t low, int32_t high,
                             int32_t divisor) {
  // Wider integers saturate on their way here.
  const char* const beyond = value == INT32_MAX    ? " or more"
                             : value <= -INT32_MAX ? " or less"
                                                   : "";
  Require(kind != kZeroPoint, "the zero point ", value, beyond,
          " is no value of the dtype to quantize to; clip it, or choose a wider dtype");
  const bool in_range = low <= value && value <= high;
  Require(divisor != 0 || (!in_range && kind == kAxisSize), "the check of the run-time size ",
          value, " along axis ", axis, " failed for another example");
  Require(kind != kFactor, "size ", value, " of axis ", axis, " is no multiple of ", divisor,
          ", which the function needs");
  if (kind == kElementCount) {
    Require(in_range, "the ", value, " elements present are outside the ", low, "..", high,
            " that the target shape holds");
    Refuse("the ", value, " elements present are not divisible by ", divisor,
           ", the product of the target's other dimensions");
  }
  Require(in_range || kind != kMergedExample, "examples that the result merges have the sizes ",
          value, " and ", value < low ? low : high, " along axis ", axis, ", which must agree");
  Require(in_range || kind != kOperandSize, "the operands have the sizes ", low, " and ", value,
          " along axis ", axis, ", which must agree");
  Require(in_range, "size ", value, beyond, " of axis ", axis, " is outside ", low, "..", high,
          "; to clamp it, give with_sizes mode=\"clip\"");
  Refuse("size ", value, " of axis ", axis, " is not divisible by ", divisor);
}

}  // namespace

Sizes::Sizes(const Tensor& tensor, const Buffer* operand, bool allow_example_axes)
    : examples_(tensor.view.axes[0].size) {
  const Descriptor& descriptor = tensor.descriptor;
  for (int axis = 0; axis < descriptor.rank(); ++axis) {
    if (descriptor.sizes[axis] == kRunTimeSize) axes_.push_back(axis + 1);
  }
  const int count = axes_.size();
  if (!operand) return;

  values_ = Int32s(*operand);
  const Ints shape = operand->shape, batch = tensor.batch_shape;
  const int64_t example_rank = shape.size - 1 - batch.size;
  bool fits = example_rank >= 0 && example_rank <= (allow_example_axes ? axes_[0] - 1 : 0) &&
              shape.First(batch.size) == batch && shape[shape.size - 1] == count;
  for (int axis = 0; fits && axis < example_rank; ++axis) {
    const int64_t extent = shape[batch.size + axis];
    fits = descriptor.order[axis] == axis && descriptor.BlockProduct(axis) == 1 &&
           extent == tensor.view.axes[axis + 1].size;
    if (fits) examples_ *= extent;
  }
  Require(fits, "sizes of shape ", shape, " do not fit the batch shape ", batch, " and ", count,
          " run-time axes");
  example_rank_ = static_cast<int>(example_rank);

  for (int64_t example = 0; example < examples_; ++example) {
    for (int i = 0; i < count; ++i) {
      const int64_t size = values_[example * count + i];
      const int64_t capacity = tensor.view.axes[axes_[i]].capacity;
      Require(size >= 0 && size <= capacity, "size ", size, " of axis ", batch.size + axes_[i] - 1,
              " is outside 0..", capacity);
      ragged_ |= size != values_[i];
    }
  }
}

View Sizes::Shared(const View& whole) const {
  View view = whole;
  if (examples_ == 0) return view;
  for (int i = 0; i < axes_.size(); ++i) view.axes[axes_[i]].size = values_[i];
  return view;
}

View Sizes::Example(const View& whole, int64_t example) const {
  View view = whole;
  view.data += example * view.digits[example_rank_].stride;
  for (int axis = 0; axis <= example_rank_; ++axis) {
    view.axes[axis] = {1, 1};
    view.digits[axis].extent = 1;
  }
  for (int i = 0; i < axes_.size(); ++i) {
    view.axes[axes_[i]].size = values_[example * axes_.size() + i];
  }
  return view;
}

int64_t Sizes::Key(const View& whole, int64_t example) const {
  int64_t key = 0;
  for (int i = 0; i < axes_.size(); ++i)
    key = key * (whole.axes[axes_[i]].capacity + 1) + values_[example * axes_.size() + i];
  return key;
}

int64_t Sizes::ElementsOfExample(const View& whole, int64_t example) const {
  int64_t elements = 1;
  for (int axis = example_rank_ + 1, i = 0; axis < whole.axes.size(); ++axis) {
    const bool run_time = i < axes_.size() && axes_[i] == axis;
    elements *= run_time ? values_[example * axes_.size() + i++] : whole.axes[axis].size;
  }
  return elements;
}

void CheckSizes(int64_t kind, int64_t axis, const Buffer& value, const Buffer& low,
                const Buffer& high, const Buffer& divisor, const Buffer& quotient) {
  Require(kind >= kAxisSize && kind <= kFactor, "kind ", kind, " is outside 0..5");
  for (const Buffer* other : {&low, &high, &divisor, &quotient}) {
    Require(other->shape == value.shape, "the shapes ", value.shape, " and ", other->shape,
            " differ");
  }
  const int64_t count = CountElements(value);
  const int32_t *values = Int32s(value), *lows = Int32s(low), *highs = Int32s(high),
                *divisors = Int32s(divisor);
  int32_t* quotients = Int32s(quotient);
  for (int64_t i = 0; i < count; ++i) {
    if (values[i] < lows[i] || values[i] > highs[i] || divisors[i] <= 0 ||
        (divisors[i] > 1 && values[i] % divisors[i] != 0)) {
      RefuseSize(kind, axis, values[i], lows[i], highs[i], divisors[i]);
    }
  }
  for (int64_t i = 0; i < count; ++i)
    quotients[i] = divisors[i] == 1 ? values[i] : values[i] / divisors[i];
}

}  // namespace jb
