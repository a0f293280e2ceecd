// Loads and stores of narrower types as vectors of floats.
#pragma once

#include "cpu/kernels.h"
#include "simd/floats.h"

namespace jb::JB_ISA {

using Words = Vector<uint32_t>;

// For values that are not NaN. Compilers would compare and blend.
JB_INLINE Floats Clamped(Floats value, Floats low, Floats high) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, _mm512_maskz_max_ps(0xffff, value, low), high);
#elif defined(__AVX2__)
  return _mm256_min_ps(_mm256_max_ps(value, low), high);
#else
  value = value > low ? value : low;
  return value < high ? value : high;
#endif
}

// Narrow is an integer type. Storing keeps each word's low bits.
template <class Narrow>
JB_INLINE Words LoadWidened(const char* src) {
  constexpr int kBytes = kVectorFloats * sizeof(Narrow);
  Vector<Narrow, kBytes> narrow;
  __builtin_memcpy(&narrow, src, kBytes);
  // Compilers widen in two steps, or one element at a time.
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == 2) {
    return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)narrow);
  } else {
    return (Words)(std::is_signed_v<Narrow> ? _mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)narrow)
                                            : _mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)narrow));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Narrow) == 2) {
    return (Words)_mm256_cvtepu16_epi32((__m128i)narrow);
  } else {
    const __m128i bytes = _mm_cvtsi64_si128((int64_t)narrow);
    return (Words)(std::is_signed_v<Narrow> ? _mm256_cvtepi8_epi32(bytes)
                                            : _mm256_cvtepu8_epi32(bytes));
  }
#else
  using Half = std::conditional_t<std::is_signed_v<Narrow>, int16_t, uint16_t>;
  const auto halves = __builtin_convertvector(narrow, Vector<Half, kVectorBytes / 2>);
  return (Words) __builtin_convertvector(halves, Mask);
#endif
}

template <class Narrow>
JB_INLINE void StoreNarrowed(char* dst, Words words) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == 2) {
    Store(dst, _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)words));
  } else {
    Store(dst, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)words));
  }
#elif defined(__AVX2__)
  const __m256i low = _mm256_shuffle_epi8(
      (__m256i)words, _mm256_set1_epi64x(sizeof(Narrow) == 2 ? 0x0d0c090805040100 : 0x0c080400));
  // The low words of both granules.
  const __m256i order = sizeof(Narrow) == 2 ? _mm256_setr_epi32(0, 1, 4, 5, 0, 0, 0, 0)
                                            : _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0);
  const __m256i packed = _mm256_permutevar8x32_epi32(low, order);
  if constexpr (sizeof(Narrow) == 2) {
    Store(dst, _mm256_castsi256_si128(packed));
  } else {
    Store(dst, _mm_cvtsi128_si64(_mm256_castsi256_si128(packed)));
  }
#else
  const auto halves = __builtin_convertvector(words, Vector<uint16_t, kVectorBytes / 2>);
  Store(dst, __builtin_convertvector(halves, Vector<Narrow, kVectorFloats * sizeof(Narrow)>));
#endif
}

JB_INLINE Floats LoadHalves(const char* src) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)Load<32>(src));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)Load<16>(src));
#else
  const Words half = LoadWidened<uint16_t>(src), size = half & 0x7fff;
  const auto subnormal = (Words)(__builtin_convertvector((Mask)size, Floats) * 0x1p-24f);
  const Words special = size << 13 | 0x7f800000 | (Words(size > 0x7c00) & 0x400000);
  const Words bits = size < 0x400    ? subnormal
                     : size < 0x7c00 ? (size << 13) + (112 << 23)
                                     : special;
  return (Floats)(bits | (half & 0x8000) << 16);
#endif
}

JB_INLINE void StoreHalves(char* dst, Floats value) {
#if defined(__AVX512F__)
  Store(dst, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  Store(dst, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words size = (Words)value & 0x7fffffff;
  // Adding a half rounds to the last bit of a subnormal.
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
  const Words normal = (size + 0xfff + (size >> 13 & 1) - (112 << 23)) >> 13;
  const Words special = 0x7c00 | (Words(size > 0x7f800000) & (0x200 | size >> 13) & 0x3ff);
  const Words bits = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : special;
  StoreNarrowed<uint16_t>(dst, bits | ((Words)value >> 16 & 0x8000));
#endif
}

template <Number kType>
JB_INLINE Floats LoadNumbers(const char* src) {
  if constexpr (kType == Number::kF32) {
    return (Floats)Load(src);
  } else if constexpr (kType == Number::kBf16) {
    return (Floats)(LoadWidened<uint16_t>(src) << 16);
  } else if constexpr (kType == Number::kF16) {
    return LoadHalves(src);
  } else {
    using Narrow = std::conditional_t<kType == Number::kS8, int8_t, uint8_t>;
    return __builtin_convertvector((Mask)LoadWidened<Narrow>(src), Floats);
  }
}

// Floats round to even. Integers are truncated, and must fit 32 bits.
template <Number kType>
JB_INLINE void StoreNumbers(char* dst, Floats value) {
  if constexpr (kType == Number::kF32) {
    Store(dst, value);
  } else if constexpr (kType == Number::kBf16) {
    const Words bits = (Words)value, rounded = bits + 0x7fff + (bits >> 16 & 1);
    StoreNarrowed<uint16_t>(dst, (value == value ? rounded : bits | 0x400000) >> 16);
  } else if constexpr (kType == Number::kF16) {
    StoreHalves(dst, value);
  } else {
    StoreNarrowed<uint8_t>(dst, (Words) __builtin_convertvector(value, Mask));
  }
}

}  // namespace jb::JB_ISA
