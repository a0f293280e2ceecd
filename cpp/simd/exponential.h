// Exponentials, to about an ulp.
#pragma once

#include "simd/floats.h"

namespace jb::JB_ISA {

// A constant as the nearest float, and what that lacks.
struct Split {
  float high, low;
};

inline constexpr Split kLog2E = {1.44269502f, 1.92596299e-8f};

// An exponential as a fraction, which takes few operations where its user divides anyway. Powers of
// 2 below -126.5 are 0, those above 127.5 infinite, and NaN stays. None may be beyond those by 1.
struct Exponential {
  // e^-x.
  JB_INLINE static Exponential Decay(Floats x) {
    const Floats rounded = x * -kLog2E.high + kRounder;
    return Of(rounded, FusedMultiplyAdd(kRounder - rounded, Splat(kLn2), -x), 1);
  }

  // 2^(a * b + small). The product is never rounded, since that would cost an ulp for each unit of
  // its size.
  JB_INLINE static Exponential PowerOfTwo(Floats a, Floats b, Floats small) {
    const Floats rounded = a * b + kRounder;
    return Of(rounded, FusedMultiplyAdd(a, b, kRounder - rounded) + small, kLn2);
  }

  Floats above, below;

 private:
  // Adding it leaves a whole number, with an exponent's bias, in the lowest bits.
  static constexpr float kRounder = 0x1.8p23f + 127;
  static constexpr float kLn2 = 0.693147181f;

  // 2^whole * e^(rest * unit). For any r, e^r = (even + r) / (even - r) with even = r coth(r / 2).
  JB_INLINE static Exponential Of(Floats rounded, Floats rest, float unit) {
    const Floats even =
        Polynomial(rest * rest, 2 / unit, 0.16666623f * unit, -0.00276659f * unit * unit * unit);
    return {(even + rest) * Floats(Vector<uint32_t>(rounded) << 23), even - rest};
  }
};

}  // namespace jb::JB_ISA
