#include "nn/post_ops.h"

namespace jb::nn {

bool AreInRegisters(const PostOps& post_ops) {
  const PostOp *next = post_ops.begin(), *const end = post_ops.end();
  const auto skip = [&](bool multiplies) {
    next += next != end && next->operand != PostOp::kImage && next->kind <= PostOp::kMultiply &&
            (next->kind == PostOp::kMultiply) == multiplies;
  };
  skip(false), skip(false), skip(true), skip(false);
  return next == end ||
         (next + 1 == end && next->kind == PostOp::kActivate && IsClamp(next->activation.function));
}

PackedEpilogue::PackedEpilogue(const PostOps& post_ops, const Conv& conv) : post_ops_(post_ops) {
  const int64_t channels = conv.outputs, padded = Blocks(channels) * kLanes;
  example_lanes_ = Takes(post_ops, PostOp::kPerExample) ? padded : 0;
  pixels_ = Takes(post_ops, PostOp::kPerPixel) ? conv.window.Out().StoredPixels() : 0;
  example_size_ = conv.OutputExampleSize(), plane_ = conv.OutputPlaneSize();
  const int64_t copies = example_lanes_ ? conv.examples : 1, size = copies * padded;
  float* room = vectors_.Room((2 + post_ops.size()) * size);
  // Adding -0 changes no value, not even a zero's sign.
  const float *const zeros = zeros_ = room, *const ones = ones_ = room + size;
  room = std::fill_n(std::fill_n(room, size, -0.f), size, 1.f);
  for (PostOp& op : post_ops_) {
    if (!op.HasOperand() || op.operand == PostOp::kImage || op.operand == PostOp::kPerPixel)
      continue;
    if (op.operand == PostOp::kScalar) {
      std::fill_n(room, size, *op.values), op.operand = PostOp::kVector;
    } else if (op.kind != PostOp::kSubtract && size == channels) {
      continue;
    } else {
      for (int64_t i = 0; i < copies; ++i)
        std::copy_n(op.values + (op.operand == PostOp::kPerExample) * i * channels, channels,
                    room + i * padded);
    }
    if (op.kind == PostOp::kSubtract) {
      std::transform(room, room + size, room, [](float value) { return -value; });
      op.kind = PostOp::kAdd;
    }
    op.values = std::exchange(room, room + size);
  }

  const PostOp *next = post_ops_.begin(), *end = next + post_ops_.size();
  const auto is = [](const PostOp& op, PostOp::Kind kind, PostOp::Operand operand) {
    return op.kind == kind &&
           (op.operand == PostOp::kPerExample ? PostOp::kVector : op.operand) == operand;
  };
  const auto take = [&](PostOp::Kind kind,
                        PostOp::Operand operand = PostOp::kVector) -> const float* {
    return next != end && is(*next, kind, operand) ? next++->values : nullptr;
  };
  const auto take_last = [&](PostOp::Kind kind, const float* otherwise) -> const float* {
    return next != end && is(end[-1], kind, PostOp::kVector) ? (--end)->values : otherwise;
  };
  whole_.rounding = {ones, zeros, zeros, false, false, -128, 127};
  if (WidthOf(conv.output_type) == 1) {
    Rounding& rounding = whole_.rounding;
    if (next != end && end[-1].kind == PostOp::kClip) {
      const int lowered = conv.output_type == Number::kU8 ? 128 : 0;
      --end, rounding.low = end->low - lowered, rounding.high = end->high - lowered;
    }
    rounding.twice = end - next >= 2 && end[-2].activation.function >= Function::kRound &&
                     is(end[-1], PostOp::kAdd, PostOp::kVector);
    rounding.clears_nan = rounding.twice && end[-2].activation.function == Function::kRound;
    if (rounding.twice) rounding.after = take_last(PostOp::kAdd, zeros), --end;
    // An addition is part of a batch norm, unless it follows the division.
    if (end - next >= 2 && is(end[-2], PostOp::kDivide, PostOp::kVector))
      rounding.before = take_last(PostOp::kAdd, zeros);
    rounding.divisor = take_last(PostOp::kDivide, ones);
  }
  if (conv.IsInteger()) whole_.pixel_factors = take(PostOp::kMultiply, PostOp::kPerPixel);
  for (int i = 0; i < 2; ++i) {
    const bool takes = conv.IsInteger() && (i > 0 || !whole_.pixel_factors);
    const float* const factor = takes ? take(PostOp::kMultiply) : nullptr;
    whole_.factors[i] = factor ? factor : ones;
  }
  const PostOp* const start = next;
  const float *lead = take(PostOp::kAdd), *shift = take(PostOp::kAdd);
  const float *const scale = take(PostOp::kMultiply), *bias = take(PostOp::kAdd);
  // The later an addition's place, the less it costs.
  if (!shift) shift = std::exchange(lead, nullptr);
  if (!scale && !bias) bias = std::exchange(shift, std::exchange(lead, nullptr));
  whole_.lead = lead, whole_.shift = shift ? shift : zeros, whole_.shifts = shift != nullptr;
  whole_.scale = scale ? scale : ones, whole_.bias = bias ? bias : zeros;
  whole_.residual = take(PostOp::kAdd, PostOp::kImage);
  if (next != end && next->kind == PostOp::kActivate && IsClamp(next->activation.function))
    whole_.clamp = next++->activation.function;
  whole_.type = conv.output_type, whole_.has_bf16 = ActiveFeatures() & kAvx512Bf16;
  whole_.rest = next, whole_.rest_end = end, whole_.has_start = next != start;
}

const FoldedBlock* PackedEpilogue::Folded(const Conv& conv, AlignedFloats& room) const {
  if (WidthOf(whole_.type) > 1 || HasRest() || whole_.pixel_factors) return nullptr;
  const int64_t copies = example_lanes_ ? conv.examples : 1, blocks = Blocks(conv.outputs);
  const float largest_sum =
      HasResidual() ? 0 : std::min(255.f * 255 * conv.window.Taps() * conv.GroupInputs(), 0x1p31f);
  auto* const folded = reinterpret_cast<FoldedBlock*>(
      room.Room(copies * blocks * sizeof(FoldedBlock) / sizeof(float)));
  for (int64_t i = 0; i < copies; ++i) {
    Epilogue e = At(0, 0, i);
    if (HasResidual()) {
      e.factors[0] = e.factors[1] = e.scale = ones_, e.shift = e.bias = zeros_;
      e.lead = nullptr;
    }
    if (!conv.kernels->FoldEpilogue(e, conv.outputs, largest_sum, &folded[i * blocks]))
      return nullptr;
  }
  return folded;
}

}  // namespace jb::nn
