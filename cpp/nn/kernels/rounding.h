// Rounds vectors of floats to 8-bit integers. Four of them give one vector of bytes: a unit.
#pragma once

#include "nn/kernels/block.h"
#include "simd/convert.h"

namespace jb::JB_ISA {

using SignedBytes = Vector<int8_t>;
inline constexpr int kUnitPixels = kVectorBytes / kLanes, kUnitVectors = 4;

// Ties go to the even one.
JB_INLINE Floats NearestInteger(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__aarch64__)
  return vrndnq_f32(x);
#else
  const Floats large = Floats((Mask(x) & INT32_MIN) | Mask(Splat(0x1p23f)));
  return Magnitude(x) < 0x1p23f ? x + large - large : x;
#endif
}

// The same as an int32, for a value below 2^31. Any that is far lower gives a low one.
JB_INLINE Mask NearestWord(Floats x) {
#if defined(__AVX512F__)
  return Mask(_mm512_maskz_cvtps_epi32(0xffff, x));
#elif defined(__AVX2__)
  return Mask(_mm256_cvtps_epi32(x));
#elif defined(__aarch64__)
  return Mask(vcvtnq_s32_f32(x));
#else
  return Mask(_mm_cvtps_epi32(x));
#endif
}

// Of the vectors that word(0) to word(3) give, in that order.
template <class Read>
JB_INLINE SignedBytes Saturated(const Read& word) {
#if defined(__AVX2__)
  SignedBytes bytes;
  StoreNarrowed<int8_t>(reinterpret_cast<char*>(&bytes), word);
  return bytes;
#elif defined(__aarch64__)
  return SignedBytes(vqmovn_high_s16(vqmovn_s16(vqmovn_high_s32(vqmovn_s32(word(0)), word(1))),
                                     vqmovn_high_s32(vqmovn_s32(word(2)), word(3))));
#else
  return SignedBytes(_mm_packs_epi16(_mm_packs_epi32(__m128i(word(0)), __m128i(word(1))),
                                     _mm_packs_epi32(__m128i(word(2)), __m128i(word(3)))));
#endif
}

// Kernels compute a uint8 result as an int8 that is 128 lower. This gives its bits.
JB_INLINE Bytes<> AsResult(SignedBytes bytes, Number type) {
  return Bytes<>(Words(bytes) ^ (type == Number::kU8 ? 0x80808080 : 0));
}

// Stores the first `pixels` of a unit, or all.
JB_INLINE void StoreUnit(char* target, Bytes<> bytes, int64_t pixels) {
  if (kUnitPixels == 1 || __builtin_expect(pixels >= kUnitPixels, true))
    return Store(target, bytes);
  StoreFirst(target, bytes, pixels * kLanes);
}

// rounding.cc. Applies the end of an epilogue to consecutive pixels of a block.
void RoundPixels(const Epilogue& epilogue, int64_t lanes, int64_t pixels, const float* x, char* y);

}  // namespace jb::JB_ISA
