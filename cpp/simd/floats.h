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

}  // namespace jb::JB_ISA
