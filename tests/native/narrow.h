// bf16 and f16 by their definitions, apart from the kernels' conversions.
#pragma once

#include <cmath>
#include <cstdint>

#include "ffi/call.h"

namespace jb::testing {

struct Narrow {
  explicit Narrow(ElementType type)
      : digits(type == kBf16 ? 7 : 10), bias(type == kBf16 ? 127 : 15) {}

  // The distance between the numbers around x.
  double Spacing(double x) const { return std::ldexp(1, Max(std::ilogb(x), 1 - bias) - digits); }

  double Rounded(double x) const {
    if (!std::isfinite(x) || x == 0) return x;
    x = std::nearbyint(x / Spacing(x)) * Spacing(x);
    return std::abs(x) < std::ldexp(2, bias) ? x : x * INFINITY;
  }

  // Of a number that it holds.
  uint16_t Bits(double x) const {
    const int sign = std::signbit(x) << 15;
    if (!std::isfinite(x)) return sign | (2 * bias + 1) << digits | std::isnan(x) << (digits - 1);
    if (x == 0) return sign;
    const int exponent = Max(std::ilogb(x), 1 - bias) + bias - 1;
    return sign | ((exponent << digits) + int(std::abs(x) / Spacing(x)));
  }

  double Value(uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
    const double size = exponent > 2 * bias ? (fraction ? NAN : INFINITY)
                                            : std::ldexp(fraction + (exponent ? 1 << digits : 0),
                                                         Max(exponent, 1) - bias - digits);
    return bits >> 15 ? -size : size;
  }

  int digits, bias;
};

}  // namespace jb::testing
