// The activations that are no clamps, and their derivatives. At infinities and NaN they give what
// JAX's formulas do.
#include "nn/kernels/block.h"
#include "simd/exponential.h"

namespace jb::JB_ISA {
namespace {

constexpr Split kLog2E = {1.44269502f, 1.92596299e-8f};

JB_INLINE Floats Limited(Floats x, float low, float high) {
  return Clamped(x, Splat(low), Splat(high));
}

// e^-x.
JB_INLINE Floats Decay(Floats x) {
  x = Limited(x, -88.8f, 88.f);
  return PowerOfTwo(x, Splat(-kLog2E.high)).Plus(x, Splat(-kLog2E.low)).Value();
}

// The tanh form of gelu is x * sigmoid(u), with u = sqrt(8 / pi) * (x + 0.044715 * x^3). This gives
// e^-u, as 2^(factor * x * (x^2 + shift)).
JB_INLINE Floats GeluDecay(Floats x) {
  constexpr Split kFactor = {-0.102943242f, 2.01619843e-9f};
  // The high part is short, so that taking the sum from it is exact.
  constexpr Split kShift = {22.3642578125f, -0.000397810264f};
  x = Limited(x, -10.065f, 10.04f);
  const Floats linear = x * kFactor.high, square = x * x + kShift.high;
  const Floats linear_low = FusedMultiplyAdd(x, Splat(kFactor.high), -linear) + x * kFactor.low;
  const Floats square_low = FusedMultiplyAdd(x, x, kShift.high - square) + kShift.low;
  return PowerOfTwo(linear, square).Plus(linear, square_low).Plus(linear_low, square).Value();
}

// sigmoid(x) and its derivative, from the decay at |x|.
struct Logistic {
  JB_INLINE Logistic(Floats x, Floats decay) {
    const Floats larger = 1 / (1 + decay), smaller = decay * larger;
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
    const Floats bell = PowerOfTwo(half, size).Plus(half_low, size).Value();
    // The tail over the bell, with the least relative error up to that size.
    const Floats ratio =
        Polynomial(size, 0.5f, 0.435001284f, 0.180777401f, 0.0397993512f, 0.00399085227f) /
        Polynomial(size, 1.f, 1.66788733f, 1.19233298f, 0.462977111f, 0.099769704f, 0.0100034373f);
    cumulative = x > 0 ? 1 - ratio * bell : ratio * bell;
    density = bell * 0.39894228f;
  }

  Floats cumulative, density;
};

JB_INLINE Floats HardSigmoid(Floats x) { return Limited(x + 3, 0, 6) * (1.f / 6); }

template <class Apply>
JB_INLINE void Replace(float* values, int64_t floats, Apply apply) {
  for (int64_t at = 0; at < floats; at += kVectorFloats)
    Store(values + at, apply(Load(values + at)));
}

}  // namespace

#define JB_REPLACE(result) \
  Replace(values, floats, [=](Floats x) JB_INLINE_LAMBDA { return result; })

void Activate(const Activation& activation, float* values, int64_t floats) {
  const float slope = activation.slope;
  switch (activation.function) {
    case Function::kLeakyRelu:
      return JB_REPLACE(x >= 0 ? x : slope * x);
    case Function::kHardSwish:
      return JB_REPLACE(x * HardSigmoid(x));
    case Function::kSigmoid:
      return JB_REPLACE(1 / (1 + Decay(x)));
    case Function::kSilu:
      return JB_REPLACE(x / (1 + Decay(x)));
    case Function::kGelu:
      return JB_REPLACE(x / (1 + GeluDecay(x)));
    default:
      return JB_REPLACE(x * Normal(x).cumulative);
  }
}

void Differentiate(const Activation& activation, float* values, int64_t floats) {
  const float slope = activation.slope;
  switch (activation.function) {
    case Function::kLeakyRelu:
      return JB_REPLACE(x >= 0 ? Splat(1) : Splat(slope));
    case Function::kHardSwish:
      return JB_REPLACE(HardSigmoid(x) + Keep(Gate(Function::kRelu6)(x + 3), x * (1.f / 6)));
    case Function::kSigmoid:
      return JB_REPLACE(Logistic(x, Decay(Magnitude(x))).slope);
    case Function::kSilu:
      return Replace(values, floats, [](Floats x) JB_INLINE_LAMBDA {
        const Logistic sigmoid(x, Decay(Magnitude(x)));
        return sigmoid.value + x * sigmoid.slope;
      });
    case Function::kGelu:
      return Replace(values, floats, [](Floats x) JB_INLINE_LAMBDA {
        const Floats size = Limited(Magnitude(x), 0, 11);
        const Logistic sigmoid(x, GeluDecay(size));
        return sigmoid.value + x * (sigmoid.slope * (1.59576912f + 0.214064449f * size * size));
      });
    default:
      return Replace(values, floats, [](Floats x) JB_INLINE_LAMBDA {
        const Normal normal(x);
        return normal.cumulative + x * normal.density;
      });
  }
}

#undef JB_REPLACE

}  // namespace jb::JB_ISA
