// A block of channels in registers, and its epilogue.
#pragma once

#include "nn/kernels/arguments.h"
#include "simd/floats.h"

namespace jb::JB_ISA {

using namespace ::jb::nn;

inline constexpr int kBlockVectors = kLanes / kVectorFloats;

JB_INLINE int64_t OffsetOfLane(int64_t plane, uint64_t lane) {
  return lane / kLanes * plane + lane % kLanes;
}

// activation.cc. These replace whole vectors with a function of them that is no clamp, or with its
// derivative.
void Activate(const Activation& activation, float* values, int64_t floats);
void Differentiate(const Activation& activation, float* values, int64_t floats);

// Where a clamp passes its gradient on: strictly within its range, or at +inf if it has no upper
// end. NaN passes nothing.
struct Gate {
  JB_INLINE explicit Gate(Function function)
      : limit(Splat(function == Function::kRelu6 ? 6.f : __builtin_nanf(""))) {}

  JB_INLINE Mask operator()(Floats value) const { return (value > 0) & ~(value >= limit); }

  Floats limit;  // Nothing reaches NaN.
};

// The epilogue of one vector of lanes. An activation that is no clamp is left to Activate.
class Finisher {
 public:
  Finisher() = default;
  JB_INLINE Finisher(const Epilogue& epilogue, int64_t lane)
      : scale_(Load(epilogue.scale + lane)),
        bias_(Load(epilogue.bias + lane)),
        residual_(epilogue.residual) {
    const Function function = epilogue.activation.function;
    low_ = Splat(function != Function::kNone && IsClamp(function) ? 0.f : -kInfinity);
    high_ = Splat(function == Function::kRelu6 ? 6.f : kInfinity);
  }

  JB_INLINE Floats Affine(Floats sum) const { return sum * scale_ + bias_; }
  JB_INLINE Floats Raised(Floats value) const { return AtLeast(value, low_); }
  JB_INLINE Floats Lowered(Floats value) const { return AtMost(value, high_); }

  // What the activation gets for the sum at `offset` in the target.
  JB_INLINE Floats Argument(Floats sum, int64_t offset) const {
    return residual_ ? Affine(sum) + Load(residual_ + offset) : Affine(sum);
  }

  JB_INLINE Floats operator()(Floats sum, int64_t offset) const {
    return Lowered(Raised(Argument(sum, offset)));
  }

 private:
  Floats scale_, bias_, low_, high_;
  const float* residual_;
};

// Completes the epilogue of consecutive pixels that Finishers have just written.
JB_INLINE void ActivatePixels(const Activation& activation, float* pixels, int64_t count,
                              int64_t lanes) {
  if (IsClamp(activation.function)) return;
  Activate(activation, pixels, count * kLanes);
  if (lanes == kLanes) return;
  for (int64_t at = 0; at < count * kLanes; at += kVectorFloats) {
    Store(pixels + at, Keep(FirstFloats(lanes - at % kLanes), Load(pixels + at)));
  }
}

}  // namespace jb::JB_ISA
