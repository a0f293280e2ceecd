// A block of channels in registers, and its epilogue.
#pragma once

#include "nn/kernels/arguments.h"
#include "nn/kernels/typed.h"

namespace jb::JB_ISA {

using namespace ::jb::nn;

inline constexpr int kBlockVectors = kLanes / kVectorFloats;

JB_INLINE int64_t OffsetOfLane(int64_t plane, uint64_t lane) {
  return lane / kLanes * plane + lane % kLanes;
}

// The start of an epilogue, for one vector of lanes.
class Finisher {
 public:
  Finisher() = default;
  JB_INLINE Finisher(const Epilogue& epilogue, int64_t lane)
      : shift_(Load(epilogue.shift + lane)),
        scale_(Load(epilogue.scale + lane)),
        bias_(Load(epilogue.bias + lane)),
        low_(Splat(epilogue.clamp == Function::kNone ? -kInfinity : 0.f)),
        high_(Splat(epilogue.clamp == Function::kRelu6 ? 6.f : kInfinity)),
        lead_(epilogue.lead ? epilogue.lead + lane : nullptr),
        residual_(epilogue.residual) {}

  JB_INLINE Floats Shifted(Floats sum) const {
    if (__builtin_expect(lead_ != nullptr, false)) sum += Load(lead_);
    return sum + shift_;
  }
  JB_INLINE Floats Affine(Floats sum) const { return sum * scale_ + bias_; }
  JB_INLINE Floats Raised(Floats value) const { return Floored(value, low_); }
  JB_INLINE Floats Lowered(Floats value) const { return Capped(value, high_); }

  // For the sum at `offset` in the target.
  JB_INLINE Floats operator()(Floats sum, int64_t offset) const {
    sum = Affine(Shifted(sum));
    return Lowered(Raised(residual_ ? sum + LoadFloats<Number::kF32>(residual_, offset) : sum));
  }

 private:
  Floats shift_, scale_, bias_, low_, high_;
  const float *lead_, *residual_;
};

JB_INLINE bool HasRest(const Epilogue& epilogue) { return epilogue.rest != epilogue.rest_end; }

// Evenly spaced pixels of the target, in the block that starts at `lane` and has `lanes` channels.
struct PixelsOfBlock {
  int64_t lane, offset, count, lanes, step = kLanes;
};

// post_ops.cc. Completes the epilogue of what Finishers have given.
void ApplyRest(const Epilogue& epilogue, const PixelsOfBlock& pixels, float* target);

// normalize.cc. All of an epilogue, for consecutive pixels of a block.
void ApplyEpilogue(const Epilogue& epilogue, int64_t lanes, int64_t pixels, const float* x,
                   Number x_type, float* y);

JB_INLINE void FinishPixels(const Epilogue& epilogue, const PixelsOfBlock& pixels, float* target) {
  if (HasRest(epilogue)) ApplyRest(epilogue, pixels, target);
}

}  // namespace jb::JB_ISA
