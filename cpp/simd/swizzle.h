// Swizzles whose control is known only at run time.
#pragma once

#include "cpu/kernels.h"
#include "simd/memory.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jb::JB_ISA {

// Insert(into, src) loads from `src`, and puts the units that the control takes into `into`, which
// must be zero there. The control has each unit's index in the load, or all ones.
template <Swizzle kSwizzle>
class Swizzler;

#if defined(__AVX512F__)
inline constexpr SwizzleSupport kSwizzleSupport = {kVectorBytes, 4};

template <Swizzle kSwizzle>
class Swizzler {
 public:
  JB_INLINE void Take(Bytes<> control) {
    index_ = (__m512i)control;
    const __m512i zero = _mm512_setzero_si512();
    mine_ = kSwizzle == Swizzle::kWords32   ? _mm512_cmpge_epi32_mask(index_, zero)
            : kSwizzle == Swizzle::kWords16 ? _mm512_cmpge_epi16_mask(index_, zero)
                                            : 0;
  }

  JB_INLINE Bytes<> Insert(Bytes<> into, const char* src) const {
    const auto base = (__m512i)into;
    if constexpr (kSwizzle == Swizzle::kWords32) {
      return (Bytes<>)_mm512_mask_permutexvar_epi32(base, mine_, index_, (__m512i)Load(src));
    } else if constexpr (kSwizzle == Swizzle::kWords16) {
      return (Bytes<>)_mm512_mask_permutexvar_epi16(base, mine_, index_, (__m512i)Load(src));
    } else if constexpr (kSwizzle == Swizzle::kBytesInGranules) {
      return into | (Bytes<>)_mm512_shuffle_epi8((__m512i)Load(src), index_);
    } else {
      const auto granules = _mm512_maskz_broadcast_i32x4(0xffff, (__m128i)Load<kGranuleBytes>(src));
      return into | (Bytes<>)_mm512_shuffle_epi8(granules, index_);
    }
  }

 private:
  __m512i index_;
  uint32_t mine_;
};
#else
#if defined(__AVX2__)
// Its swizzle of words across granules is slow on AMD's CPUs, and would seldom save a load.
inline constexpr SwizzleSupport kSwizzleSupport = {kVectorBytes, 2};
#elif defined(__aarch64__)
inline constexpr SwizzleSupport kSwizzleSupport = {kVectorBytes, 1};
#else
inline constexpr SwizzleSupport kSwizzleSupport = {kVectorBytes, 0};  // SSE2 cannot swizzle bytes.
#endif

template <Swizzle kSwizzle>
class Swizzler {
 public:
  JB_INLINE void Take(Bytes<> control) { control_ = control; }

  JB_INLINE Bytes<> Insert(Bytes<> into, [[maybe_unused]] const char* src) const {
#if defined(__AVX2__)
    const auto loaded = kSwizzle == Swizzle::kBytesInGranules
                            ? (__m256i)Load(src)
                            : _mm256_broadcastsi128_si256((__m128i)Load<kGranuleBytes>(src));
    into |= (Bytes<>)_mm256_shuffle_epi8(loaded, (__m256i)control_);
#elif defined(__aarch64__)
    into = (Bytes<>)vqtbx1q_u8((uint8x16_t)into, (uint8x16_t)Load(src), (uint8x16_t)control_);
#endif
    return into;
  }

 private:
  Bytes<> control_;
};
#endif

}  // namespace jb::JB_ISA
