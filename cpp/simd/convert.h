// Loads and stores of narrower types as vectors of floats.
#pragma once

#include <utility>

#include "cpu/kernels.h"
#include "simd/floats.h"

namespace jb::JB_ISA {

using Words = Vector<uint32_t>;

// Narrow is an integer type.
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

// Packing leaves a piece of each of kCount vectors in every granule. This joins each one's pieces.
template <int kCount, int... kIndex>
JB_INLINE Words JoinPieces(Words packed, std::integer_sequence<int, kIndex...>) {
  constexpr int kPiece = 4 / kCount, kEach = kVectorFloats / kCount;
  return __builtin_shufflevector(
      packed, packed, kIndex % kEach / kPiece * 4 + kIndex / kEach * kPiece + kIndex % kPiece...);
}

// Stores one vector from those that word(0), word(1)... give, whose values must fit Narrow.
template <class Narrow, class Read>
JB_INLINE void StoreNarrowed(char* dst, const Read& word) {
  constexpr int kCount = 4 / sizeof(Narrow);
#if defined(__AVX2__)
#if defined(__AVX512F__)
  using Packed = __m512i;
#define JB_PACK(kind, a, b) _mm512_##kind((Packed)(a), (Packed)(b))
#else
  using Packed = __m256i;
#define JB_PACK(kind, a, b) _mm256_##kind((Packed)(a), (Packed)(b))
#endif
  Packed packed;
  if constexpr (kCount == 2) {
    packed = JB_PACK(packus_epi32, word(0), word(1));
  } else {
    const Packed low = JB_PACK(packs_epi32, word(0), word(1)),
                 high = JB_PACK(packs_epi32, word(2), word(3));
    packed = std::is_signed_v<Narrow> ? JB_PACK(packs_epi16, low, high)
                                      : JB_PACK(packus_epi16, low, high);
  }
#undef JB_PACK
  Store(dst, JoinPieces<kCount>((Words)packed, std::make_integer_sequence<int, kVectorFloats>()));
#else
  JB_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const auto halves = __builtin_convertvector(word(i), Vector<uint16_t, kVectorBytes / 2>);
    Store(dst + i * kVectorBytes / kCount,
          __builtin_convertvector(halves, Vector<Narrow, kVectorBytes / kCount>));
  }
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

template <class Read>
JB_INLINE void StoreHalves(char* dst, const Read& value) {
#if defined(__AVX512F__)
  JB_UNROLL
  for (int i = 0; i < 2; ++i)
    Store(dst + 32 * i, _mm512_maskz_cvtps_ph(0xffff, value(i), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  JB_UNROLL
  for (int i = 0; i < 2; ++i)
    Store(dst + 16 * i, _mm256_cvtps_ph(value(i), _MM_FROUND_TO_NEAREST_INT));
#else
  StoreNarrowed<uint16_t>(dst, [&](int i) JB_INLINE_LAMBDA {
    const Words whole = (Words)value(i), size = whole & 0x7fffffff;
    // Adding a half rounds to the last bit of a subnormal.
    const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
    const Words normal = (size + 0xfff + (size >> 13 & 1) - (112 << 23)) >> 13;
    const Words special = 0x7c00 | (Words(size > 0x7f800000) & (0x200 | size >> 13) & 0x3ff);
    const Words bits = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : special;
    return bits | (whole >> 16 & 0x8000);
  });
#endif
}

template <Number kType>
using Integer = std::conditional_t<kType == Number::kS8, int8_t, uint8_t>;

template <Number kType>
JB_INLINE Floats LoadNumbers(const char* src) {
  if constexpr (kType == Number::kF32) {
    return (Floats)Load(src);
  } else if constexpr (kType == Number::kBf16) {
    return (Floats)(LoadWidened<uint16_t>(src) << 16);
  } else if constexpr (kType == Number::kF16) {
    return LoadHalves(src);
  } else {
    return __builtin_convertvector((Mask)LoadWidened<Integer<kType>>(src), Floats);
  }
}

// Rounding could carry a NaN's low bits into its sign.
template <int kCount, class Numbers>
JB_INLINE void ShortenNans(const Numbers& number) {
  Mask is_nan = {};
  JB_UNROLL
  for (int k = 0; k < kCount; k += 2)
    is_nan |= EitherIsNan(number(k), number(Min(k + 1, kCount - 1)));
  if (__builtin_expect(!Any(is_nan), true)) return;
  JB_UNROLL
  for (int k = 0; k < kCount; ++k) {
    Floats& x = number(k);
    x = x == x ? x : Floats((Words(x) | 0x400000) & 0xffff0000);
  }
}

// After ShortenNans.
JB_INLINE Words RoundedToBf16(Floats x) { return (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16; }

// Stores an even number of vectors in a 16-bit type. One test for NaN serves all.
template <Number kType, int kCount>
JB_INLINE void StoreVectors(char* dst, Floats (&numbers)[kCount]) {
  if constexpr (kType == Number::kBf16)
    ShortenNans<kCount>([&](int k) JB_INLINE_LAMBDA -> Floats& { return numbers[k]; });
  JB_UNROLL
  for (int k = 0; k < kCount; k += 2, dst += kVectorBytes) {
    if constexpr (kType == Number::kBf16) {
      StoreNarrowed<uint16_t>(
          dst, [&](int i) JB_INLINE_LAMBDA { return RoundedToBf16(numbers[k + i]); });
    } else {
      StoreHalves(dst, [&](int i) JB_INLINE_LAMBDA { return numbers[k + i]; });
    }
  }
}

// Stores one vector from those that value(0), value(1)... give. Floats round to even. Integers are
// truncated, and must fit.
template <Number kType, class Read>
JB_INLINE void StoreNumbers(char* dst, const Read& value) {
  if constexpr (kType == Number::kF32) {
    Store(dst, value(0));
  } else if constexpr (!IsInteger(kType)) {
    Floats numbers[] = {value(0), value(1)};
    StoreVectors<kType>(dst, numbers);
  } else {
    StoreNarrowed<Integer<kType>>(dst, [&](int i) JB_INLINE_LAMBDA {
      return (Words) __builtin_convertvector(value(i), Mask);
    });
  }
}

}  // namespace jb::JB_ISA
