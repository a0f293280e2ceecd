// A block of channels in registers, and its epilogue.
#pragma once

#include "nn/kernels/arguments.h"
#include "simd/floats.h"

namespace jb::JB_ISA {

using namespace ::jb::nn;

inline constexpr int kBlockVectors = kLanes / kVectorFloats;

// The range that an activation lets through. NaN passes, as in JAX.
struct Clamp {
  JB_INLINE explicit Clamp(Activation activation)
      : low(Splat(activation == Activation::kNone ? -kInfinity : 0.f)),
        high(Splat(activation == Activation::kRelu6 ? 6.f : kInfinity)) {}

  JB_INLINE Floats operator()(Floats value) const {
    value = low > value ? low : value;
    return high < value ? high : value;
  }

  Floats low, high;
};

// Where a clamping activation passes its gradient on: strictly within its range, or at +inf if it
// has no upper end. NaN passes nothing.
struct Gate {
  JB_INLINE explicit Gate(Activation activation)
      : limit(Splat(activation == Activation::kRelu6 ? 6.f : __builtin_nanf(""))) {}

  JB_INLINE Mask operator()(Floats value) const { return (value > 0) & ~(value >= limit); }

  Floats limit;  // Nothing reaches NaN.
};

}  // namespace jb::JB_ISA
