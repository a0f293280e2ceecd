// What would make every tile's code long: the rest of an epilogue, padding and dense targets.
#include "nn/kernels/activation.h"
#include "nn/kernels/completer.h"
#include "nn/kernels/typed.h"

namespace jb::JB_ISA {
namespace {

// Replaces each vector of the pixels with apply(it, its lane in the block, its offset).
template <class Apply>
JB_INLINE void Replace(const PixelsOfBlock& pixels, float* target, Apply apply) {
  const int64_t step = pixels.step, end = pixels.offset + pixels.count * step;
  for (int64_t at = pixels.offset; at != end; at += step) {
    JB_UNROLL
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      float* const vector = Advanced(target, at + lane, Number::kF32);
      Store(vector, apply(Load(vector), lane, at + lane));
    }
  }
}

JB_INLINE void Apply(const PostOp op, const Epilogue& epilogue, const PixelsOfBlock& pixels,
                     float* target) {
  if (op.kind == PostOp::kActivate) {
    const auto activate = [&](auto function) JB_INLINE_LAMBDA {
      Replace(pixels, target, [=](Floats x, int, int64_t) JB_INLINE_LAMBDA { return function(x); });
    };
    if (!IsClamp(op.activation.function)) return WithActivation(op.activation, activate);
    const float high = op.activation.function == Function::kRelu6 ? 6 : kInfinity;
    return activate([=](Floats x) JB_INLINE_LAMBDA { return Limited(x, 0, high); });
  }
  const auto combined = [kind = op.kind](Floats x, Floats other) JB_INLINE_LAMBDA {
    return kind == PostOp::kAdd        ? x + other
           : kind == PostOp::kMultiply ? x * other
           : kind == PostOp::kSubtract ? x - other
                                       : x / other;
  };
  if (op.operand == PostOp::kPerPixel) {
    return Replace(pixels, target,
                   [=, values = op.values + epilogue.pixel](Floats x, int, uint64_t offset)
                       JB_INLINE_LAMBDA { return combined(x, Splat(values[offset / kLanes])); });
  }
  const bool by_image = op.operand == PostOp::kImage;
  WithFloatType(
      by_image ? ImageTypeFor(epilogue.type) : Number::kF32, [&](auto type) JB_INLINE_LAMBDA {
        const float* const operand = Advanced(
            op.values, by_image ? epilogue.offset : epilogue.lane + pixels.lane, type.value);
        Replace(pixels, target, [=](Floats x, int lane, int64_t offset) JB_INLINE_LAMBDA {
          return combined(x, LoadFloats<decltype(type)::value>(operand, by_image ? offset : lane));
        });
      });
}

}  // namespace

void ApplyRest(const Epilogue& epilogue, const PixelsOfBlock& pixels, float* target) {
  for (const PostOp* op = epilogue.rest; op != epilogue.rest_end; ++op)
    Apply(*op, epilogue, pixels, target);
  if (pixels.lanes == kLanes) return;
  Replace(pixels, target, [lanes = pixels.lanes](Floats x, int lane, int64_t) JB_INLINE_LAMBDA {
    return Keep(FirstFloats(lanes - lane), x);
  });
}

void FinishBlocks(const Product& p, Range lanes) {
  const auto offset_of = [&](int64_t i) { return p.targets ? p.targets[i] : i * kLanes; };
  const bool pads = p.pads && lanes.end >= p.lanes.end;
  for (int64_t lane = CeilDiv(p.lanes.end, kVectorFloats) * kVectorFloats;
       pads && lane % kLanes != 0; lane += kVectorFloats) {
    const int64_t plane = OffsetOfLane(p.target_plane, lane);
    WithF32OrBf16(p.epilogue ? p.epilogue->type : Number::kF32, [&](auto type) JB_INLINE_LAMBDA {
      for (int64_t pixel = 0; pixel < p.pixels; ++pixel)
        StoreFloats<type.value>(p.target, plane + offset_of(pixel), Floats{}, false);
    });
  }
  if (!p.epilogue || !HasRest(*p.epilogue)) return;
  const int64_t blocks = pads ? Blocks(p.lanes.end) : Min(lanes.end, p.lanes.end) / kLanes;
  for (int64_t first = 0, end; first < p.pixels; first = end) {
    end = p.targets ? first + 1 : p.pixels;
    while (end < p.pixels && p.targets[end] == p.targets[end - 1] + p.target_step) ++end;
    for (int64_t block = lanes.begin / kLanes; block < blocks; ++block) {
      const int64_t offset = block * p.target_plane + offset_of(first);
      const int64_t channels = LanesOf(block, p.lanes.end), step = p.target_step;
      ApplyRest(*p.epilogue, {block * kLanes, offset, end - first, channels, step}, p.target);
    }
  }
}

void CompleteDense(const Product& p, Range pixels, int64_t first, int64_t vectors, Range lanes,
                   float* sums) {
  const int64_t end = Min(lanes.end, first + vectors * kVectorFloats);
  for (int64_t lane = Max(lanes.begin, first); lane < end; ++lane) {
    const uint64_t index = lane - first;
    const float* from =
        sums + index / kVectorFloats * pixels.size() * kVectorFloats + index % kVectorFloats;
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel, from += kVectorFloats) {
      float& to = p.target[p.targets[pixel] + lane];
      to = p.accumulates ? to + *from : *from;
    }
  }
}

}  // namespace jb::JB_ISA
