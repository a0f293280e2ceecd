#include "nn/post_ops.h"

namespace jb::nn {

PackedEpilogue::PackedEpilogue(const PostOps& post_ops, const Conv& conv) : post_ops_(post_ops) {
  const int64_t channels = conv.outputs, padded = Blocks(channels) * kLanes;
  example_lanes_ = Takes(post_ops, PostOp::kPerExample) ? padded : 0;
  const int64_t copies = example_lanes_ ? conv.examples : 1, size = copies * padded;
  float* room = vectors_.Room((2 + post_ops.size()) * size);
  // Adding -0 changes no value, not even a zero's sign.
  const float *const zeros = room, *const ones = room + size;
  room = std::fill_n(std::fill_n(room, size, -0.f), size, 1.f);
  for (PostOp& op : post_ops_) {
    if (op.kind == PostOp::kActivate || op.operand == PostOp::kImage) continue;
    for (int64_t i = 0; i < copies; ++i)
      std::copy_n(op.values + (op.operand == PostOp::kPerExample) * i * channels, channels,
                  room + i * padded);
    if (op.kind == PostOp::kSubtract) {
      std::transform(room, room + size, room, [](float value) { return -value; });
      op.kind = PostOp::kAdd;
    }
    op.values = std::exchange(room, room + size);
  }

  const PostOp *next = post_ops_.data(), *const end = next + post_ops_.size();
  const auto take = [&](PostOp::Kind kind, bool by_image = false) -> const float* {
    return next != end && next->kind == kind && (next->operand == PostOp::kImage) == by_image
               ? next++->values
               : nullptr;
  };
  const float *lead = take(PostOp::kAdd), *shift = take(PostOp::kAdd);
  const float *const scale = take(PostOp::kMultiply), *bias = take(PostOp::kAdd);
  // The later an addition's place, the less it costs.
  if (!shift) shift = std::exchange(lead, nullptr);
  if (!scale && !bias) bias = std::exchange(shift, std::exchange(lead, nullptr));
  whole_.lead = lead, whole_.shift = shift ? shift : zeros, whole_.shifts = shift != nullptr;
  whole_.scale = scale ? scale : ones, whole_.bias = bias ? bias : zeros;
  whole_.residual = take(PostOp::kAdd, true);
  if (next != end && next->kind == PostOp::kActivate && IsClamp(next->activation.function))
    whole_.clamp = next++->activation.function;
  whole_.type = conv.output_type, whole_.has_bf16 = ActiveFeatures() & kAvx512Bf16;
  whole_.rest = next, whole_.rest_end = end;
}

}  // namespace jb::nn
