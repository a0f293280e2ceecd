// Vectors of floats, and masks over them.
#pragma once

#include <cstdint>

#include "simd/memory.h"

namespace jb::JB_ISA {

using Floats = Vector<float>;
using Mask = Vector<int32_t>;
inline constexpr int kVectorFloats = kVectorBytes / sizeof(float);
inline constexpr float kInfinity = __builtin_inff();

JB_INLINE Floats Splat(float value) { return value - Floats{}; }

// Selects the first `count` floats: none if it is negative, all if it is large.
JB_INLINE Mask FirstFloats(int64_t count) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load(kIndices) < int32_t(count);
}

JB_INLINE Floats Keep(Mask mask, Floats value) { return Floats(Mask(value) & mask); }

JB_INLINE bool Any(Mask mask) {
  const auto words = Vector<uint64_t>(mask);
  uint64_t any = 0;
  JB_UNROLL
  for (int i = 0; i < kVectorBytes / 8; ++i) any |= words[i];
  return any != 0;
}

// Adds an f32 sum to its totals in f64, which do not drift, and starts it again.
JB_INLINE void Drain(Floats& sum, double* totals) {
  using Doubles = Vector<double, 2 * kVectorBytes>;
  Doubles wide;
  __builtin_memcpy(&wide, totals, sizeof wide);
  wide += __builtin_convertvector(sum, Doubles);
  __builtin_memcpy(totals, &wide, sizeof wide);
  sum = Floats{};
}

JB_INLINE Floats Rounded(const double* totals) {
  Floats sum = {};
  for (int i = 0; i < kVectorFloats; ++i) sum[i] = totals[i];
  return sum;
}

}  // namespace jb::JB_ISA
