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

// Each granule has those of word(0) to word(3), in that order.
template <class Read>
JB_INLINE SignedBytes SaturatedInGranules(const Read& word) {
#if defined(__aarch64__)
  return SignedBytes(vqmovn_high_s16(vqmovn_s16(vqmovn_high_s32(vqmovn_s32(word(0)), word(1))),
                                     vqmovn_high_s32(vqmovn_s32(word(2)), word(3))));
#else
  using Packed = Vector<long long>;
#if defined(__AVX512F__)
#define JB_PACK(kind, a, b) _mm512_packs_##kind(Packed(a), Packed(b))
#elif defined(__AVX2__)
#define JB_PACK(kind, a, b) _mm256_packs_##kind(Packed(a), Packed(b))
#else
#define JB_PACK(kind, a, b) _mm_packs_##kind(Packed(a), Packed(b))
#endif
  return SignedBytes(
      JB_PACK(epi16, JB_PACK(epi32, word(0), word(1)), JB_PACK(epi32, word(2), word(3))));
#undef JB_PACK
#endif
}

// The same with each whole vector after the one before.
template <class Read>
JB_INLINE SignedBytes Saturated(const Read& word) {
  constexpr auto kWords = std::make_integer_sequence<int, kVectorFloats>();
  return SignedBytes(JoinPieces<kUnitVectors>(Words(SaturatedInGranules(word)), kWords));
}

JB_INLINE SignedBytes Limited(SignedBytes bytes, SignedBytes low, SignedBytes high) {
  bytes = bytes < low ? low : bytes;
  return bytes > high ? high : bytes;
}

// Kernels compute a uint8 result as an int8 that is 128 lower. This gives its bits.
JB_INLINE Bytes<> AsResult(SignedBytes bytes, Number type) {
  return Bytes<>(Words(bytes) ^ (type == Number::kU8 ? 0x80808080 : 0));
}

// Stores the first `pixels` of a unit, or all, `step` bytes apart.
JB_INLINE void StoreUnit(char* target, Bytes<> bytes, int64_t pixels, int64_t step = kLanes) {
  if (kUnitPixels == 1 || __builtin_expect(pixels >= kUnitPixels && step == kLanes, true))
    return Store(target, bytes);
  JB_UNROLL
  for (int i = 0; i < kUnitPixels; ++i) {
    if (i < pixels)
      __builtin_memcpy(target + i * step, reinterpret_cast<char*>(&bytes) + i * kLanes, kLanes);
  }
}

// rounding.cc. Applies the end of an epilogue to consecutive pixels of a block, which lie `step`
// apart in `y`.
void RoundPixels(const Epilogue& epilogue, int64_t lanes, int64_t pixels, const float* x, char* y,
                 int64_t step = kLanes);

}  // namespace jb::JB_ISA
