// Powers of two, to about an ulp.
#pragma once

#include "simd/floats.h"

namespace jb::JB_ISA {

// A constant as the nearest float, and what that lacks.
struct Split {
  float high, low;
};

// 2^(a * b), for a product within [-127.5, 128.5]. Its ends give 0 and infinity, and NaN stays.
// The product is never rounded, since that would cost an ulp for each unit of its size.
class PowerOfTwo {
 public:
  JB_INLINE PowerOfTwo(Floats a, Floats b)
      : rounded_(a * b + kRounder), rest_(FusedMultiplyAdd(a, b, kRounder - rounded_)) {}

  // Adds a correction that is far below 1 to the exponent.
  JB_INLINE PowerOfTwo& Plus(Floats a, Floats b) { return rest_ += a * b, *this; }

  JB_INLINE Floats Value() const {
    // The least relative error on [-0.5, 0.5].
    const Floats fraction = Polynomial(rest_, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f,
                                       0.00967151299f, 0.00132647273f);
    return fraction * Floats(Vector<uint32_t>(rounded_) << 23);
  }

 private:
  // Adding it leaves a whole number, with an exponent's bias, in the lowest bits.
  static constexpr float kRounder = 0x1.8p23f + 127;

  Floats rounded_, rest_;
};

}  // namespace jb::JB_ISA
