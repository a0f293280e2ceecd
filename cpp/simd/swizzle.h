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

// Swizzles one load within granules. Bytes whose control is all ones become zeros.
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

// Makes a vector from kLoads loads. control(i) has each unit's index in the i-th load, or all ones
// if it is not there, and address(i) is where that load lies. Units that none has are zeros.
template <Swizzle kSwizzle, int kLoads,
          bool kWithinGranules = kSwizzle <= Swizzle::kBytesInGranules>
class Swizzler {
 public:
  template <class ControlOf>
  JB_INLINE void Take(ControlOf control) {
    JB_UNROLL
    for (int i = 0; i < kLoads; ++i) controls_[i] = control(i);
  }

  template <class AddressOf>
  JB_INLINE Bytes<> operator()(AddressOf address) const {
    Bytes<> out = {};
    JB_UNROLL
    for (int i = 0; i < kLoads; ++i)
      out |= SwizzleGranules<kSwizzle>(reinterpret_cast<const char*>(address(i)), controls_[i]);
    return out;
  }

 private:
  Bytes<> controls_[kLoads + !kLoads];
};

#if defined(__AVX512F__)
// One permute takes two loads. Those of bytes are written out, since only some CPUs that run this
// code have them.
template <Swizzle kSwizzle, int kLoads>
class Swizzler<kSwizzle, kLoads, false> {
 public:
  template <class ControlOf>
  JB_INLINE void Take(ControlOf control) {
    JB_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const auto first = Units(control(2 * i));
      const auto second = 2 * i + 1 < kLoads
                              ? Units(control(2 * i + 1)) | Unit{kVectorBytes / sizeof(Unit)}
                              : first;
      const auto index = indices_[i] = __m512i(first < 0 ? second : first);
      masks_[i] = sizeof(Unit) == 4   ? _mm512_cmpge_epi32_mask(index, __m512i{})
                  : sizeof(Unit) == 2 ? _mm512_cmpge_epi16_mask(index, __m512i{})
                                      : _mm512_cmpge_epi8_mask(index, __m512i{});
    }
  }

  template <class AddressOf>
  JB_INLINE Bytes<> operator()(AddressOf address) const {
    const auto load = [&](int i) JB_INLINE_LAMBDA {
      return __m512i(Load(reinterpret_cast<const char*>(address(i))));
    };
    __m512i out = {};
    JB_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const __m512i index = indices_[i];
      const auto mask = masks_[i];
      __m512i a = load(2 * i);
      if (2 * i + 1 == kLoads) {
        if constexpr (sizeof(Unit) == 4) out = _mm512_mask_permutexvar_epi32(out, mask, index, a);
        if constexpr (sizeof(Unit) == 2) out = _mm512_mask_permutexvar_epi16(out, mask, index, a);
        if constexpr (sizeof(Unit) == 1)
          asm("vpermb %3, %2, %0%{%1%}" : "+v"(out) : "Yk"(mask), "v"(index), "v"(a));
        continue;
      }
      const __m512i b = load(2 * i + 1);
      if constexpr (sizeof(Unit) == 4) out |= _mm512_maskz_permutex2var_epi32(mask, a, index, b);
      if constexpr (sizeof(Unit) == 2) out |= _mm512_maskz_permutex2var_epi16(mask, a, index, b);
      if constexpr (sizeof(Unit) == 1) {
        asm("vpermt2b %3, %2, %0%{%1%}%{z%}" : "+v"(a) : "Yk"(mask), "v"(index), "v"(b));
        out |= a;
      }
    }
    return Bytes<>(out);
  }

 private:
  using Unit =
      std::conditional_t<kSwizzle == Swizzle::kWords32, int32_t,
                         std::conditional_t<kSwizzle == Swizzle::kWords16, int16_t, int8_t>>;
  using Units = Vector<Unit>;
  static constexpr int kPairs = (kLoads + 1) / 2;

  __m512i indices_[kPairs + !kPairs];
  std::conditional_t<sizeof(Unit) == 1, __mmask64, __mmask32> masks_[kPairs + !kPairs];
};
#endif

}  // namespace jb::JB_ISA
