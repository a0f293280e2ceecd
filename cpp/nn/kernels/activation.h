// Activations and their derivatives. At infinities and NaN they give what JAX's formulas do.
#pragma once

#include "nn/kernels/rounding.h"
#include "simd/exponential.h"

namespace jb::JB_ISA {

// Where a clamp passes its gradient on: strictly within its range, or at +inf if it has no upper
// end. NaN passes nothing.
struct Gate {
  JB_INLINE explicit Gate(Function function)
      : limit(Splat(function == Function::kRelu6 ? 6.f : __builtin_nanf(""))) {}

  JB_INLINE Mask operator()(Floats value) const { return (value > 0) & ~(value >= limit); }

  Floats limit;  // Nothing reaches NaN.
};

JB_INLINE Floats Limited(Floats x, float low, float high) {
  return Clamped(x, Splat(low), Splat(high));
}

JB_INLINE Exponential Decay(Floats x) { return Exponential::Decay(Limited(x, -88.8f, 88.f)); }

// The tanh form of gelu is x * sigmoid(u), with u = sqrt(8 / pi) * (x + 0.044715 * x^3). This gives
// e^-u, as 2^(factor * x * (x^2 + shift)).
JB_INLINE Exponential GeluDecay(Floats x) {
  constexpr Split kFactor = {-0.102943242f, 2.01619843e-9f};
  // The high part is short, so that taking the sum from it is exact.
  constexpr Split kShift = {22.3642578125f, -0.000397810264f};
  x = Limited(x, -10.065f, 10.04f);
  const Floats linear = x * kFactor.high, square = x * x + kShift.high;
  const Floats linear_low = FusedMultiplyAdd(x, Splat(kFactor.high), -linear) + x * kFactor.low;
  const Floats square_low = FusedMultiplyAdd(x, x, kShift.high - square) + kShift.low;
  return Exponential::PowerOfTwo(linear, square, linear * square_low + linear_low * square);
}

JB_INLINE Floats Sigmoid(Exponential decay) { return decay.below / (decay.above + decay.below); }

// sigmoid(x) and its derivative, from the decay at |x|.
struct Logistic {
  JB_INLINE Logistic(Floats x, Exponential decay) {
    const Floats share = 1 / (decay.above + decay.below);
    const Floats larger = decay.below * share, smaller = decay.above * share;
    value = x > 0 ? larger : smaller;
    slope = larger * smaller;
  }

  Floats value, slope;
};

// The standard normal distribution at x.
struct Normal {
  JB_INLINE explicit Normal(Floats x) {
    const Floats size = Limited(Magnitude(x), 0, 13.28f);
    const Floats half = size * (-kLog2E.high / 2);
    const Floats half_low =
        FusedMultiplyAdd(size, Splat(-kLog2E.high / 2), -half) + size * (-kLog2E.low / 2);
    const auto [above, below] = Exponential::PowerOfTwo(half, size, half_low * size);
    // These are the tail over the bell, with the least relative error up to that size.
    const Floats tail =
        above * Polynomial(size, 0.5f, 0.435001284f, 0.180777401f, 0.0397993512f, 0.00399085227f) /
        (below * Polynomial(size, 1.f, 1.66788733f, 1.19233298f, 0.462977111f, 0.099769704f,
                            0.0100034373f));
    cumulative = x > 0 ? 1 - tail : tail;
    density = above / below * 0.39894228f;
  }

  Floats cumulative, density;
};

JB_INLINE Floats HardSigmoid(Floats x) { return Limited(x + 3, 0, 6) * (1.f / 6); }

// These two take the activations that are no clamps.
JB_INLINE Floats Derivative(const Activation& activation, Floats x) {
  switch (activation.function) {
    case Function::kLeakyRelu:
      return x >= 0 ? Splat(1) : Splat(activation.slope);
    case Function::kHardSwish:
      return HardSigmoid(x) + Keep(Gate(Function::kRelu6)(x + 3), x * (1.f / 6));
    case Function::kSigmoid:
      return Logistic(x, Decay(Magnitude(x))).slope;
    case Function::kSilu: {
      const Logistic sigmoid(x, Decay(Magnitude(x)));
      return sigmoid.value + x * sigmoid.slope;
    }
    case Function::kGelu: {
      const Floats size = Limited(Magnitude(x), 0, 11);
      const Logistic sigmoid(x, GeluDecay(size));
      return sigmoid.value + x * (sigmoid.slope * (1.59576912f + 0.214064449f * size * size));
    }
    case Function::kRound:
    case Function::kRint:
      return Floats{};
    default:
      const Normal normal(x);
      return normal.cumulative + x * normal.density;
  }
}

// Calls body(function), where function(x) is the activation of a vector.
template <class Body>
JB_INLINE void WithActivation(const Activation& activation, Body body) {
#define JB_WITH(result) body([=](Floats x) JB_INLINE_LAMBDA { return result; })
  const float slope = activation.slope;
  switch (activation.function) {
    case Function::kLeakyRelu:
      return JB_WITH(x >= 0 ? x : slope * x);
    case Function::kHardSwish:
      return JB_WITH(x * HardSigmoid(x));
    case Function::kSigmoid:
      return JB_WITH(Sigmoid(Decay(x)));
    case Function::kSilu:
      return JB_WITH(x * Sigmoid(Decay(x)));
    case Function::kGelu:
      return JB_WITH(x * Sigmoid(GeluDecay(x)));
    case Function::kRint:
      return JB_WITH(NearestInteger(x));
    case Function::kRound:
      return JB_WITH(Keep(x == x, NearestInteger(x)));
    default:
      return JB_WITH(x * Normal(x).cumulative);
  }
#undef JB_WITH
}

}  // namespace jb::JB_ISA
