// Swizzles whose control is known only at run time.
#pragma once

#include "cpu/kernels.h"
#include "simd/memory.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jb::JB_ISA {

#if defined(__AVX512F__)
inline constexpr int kSwizzles = 5;
#elif defined(__AVX2__)
// Its swizzle of words across granules is slow on AMD's CPUs, and would seldom save a load.
inline constexpr int kSwizzles = 2;
#elif defined(__aarch64__)
inline constexpr int kSwizzles = 1;
#else
inline constexpr int kSwizzles = 0;  // SSE2 cannot swizzle bytes.
#endif

// Swizzles one load within granules. Here and below, units whose control is all ones become zeros.
template <Swizzle kSwizzle>
JB_INLINE Bytes<> SwizzleGranules([[maybe_unused]] const char* src, Bytes<> control) {
  [[maybe_unused]] constexpr bool kWhole = kSwizzle == Swizzle::kBytesInGranules;
#if defined(__AVX512F__)
  return (Bytes<>)_mm512_shuffle_epi8(
      kWhole ? (__m512i)Load(src)
             : _mm512_maskz_broadcast_i32x4(0xffff, (__m128i)Load<kGranuleBytes>(src)),
      (__m512i)control);
#elif defined(__AVX2__)
  return (Bytes<>)_mm256_shuffle_epi8(
      kWhole ? (__m256i)Load(src) : _mm256_broadcastsi128_si256((__m128i)Load<kGranuleBytes>(src)),
      (__m256i)control);
#elif defined(__aarch64__)
  return (Bytes<>)vqtbl1q_u8((uint8x16_t)Load(src), (uint8x16_t)control);
#else
  return control;
#endif
}

// The union of two swizzled loads, which may be the same.
template <Swizzle kSwizzle>
JB_INLINE Bytes<> SwizzlePair(const char* first, Bytes<> first_control, const char* second,
                              Bytes<> second_control) {
#if defined(__AVX512F__)
  if constexpr (kSwizzle > Swizzle::kBytesInGranules) {
    using Unit =
        std::conditional_t<kSwizzle == Swizzle::kWords32, int32_t,
                           std::conditional_t<kSwizzle == Swizzle::kWords16, int16_t, int8_t>>;
    const auto both = Vector<Unit>(first_control) &
                      (Vector<Unit>(second_control) | Unit{kVectorBytes / sizeof(Unit)});
    __m512i a = __m512i(Load(first)), b = __m512i(Load(second)), index = __m512i(both);
    if constexpr (sizeof(Unit) == 4) {
      a = _mm512_maskz_permutex2var_epi32(_mm512_cmpge_epi32_mask(index, __m512i{}), a, index, b);
    } else if constexpr (sizeof(Unit) == 2) {
      a = _mm512_maskz_permutex2var_epi16(_mm512_cmpge_epi16_mask(index, __m512i{}), a, index, b);
    } else {
      a = x86::PickBytes(_mm512_cmpge_epi8_mask(index, __m512i{}), a, index, b);
    }
    return Bytes<>(a);
  }
#endif
  return SwizzleGranules<kSwizzle>(first, first_control) |
         SwizzleGranules<kSwizzle>(second, second_control);
}

}  // namespace jb::JB_ISA
