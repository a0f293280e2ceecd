// The AVX-512 intrinsics that the kernels use, for a CPU that has only AVX2. An intrinsic that is
// missing here does not compile. All masks of `maskz` but the permutes' are full.
#pragma once

#include <immintrin.h>

#include <cassert>

#include "lanes.h"

#define __AVX512F__ 1

namespace emulated {
namespace {

// Applies an instruction of AVX2 to each half.
template <class Result, class Half, class Apply, class... Vectors>
Result InHalves(const Apply& apply, const Vectors&... vectors) {
  const auto low = apply(Lane<Half>(vectors, 0)...), high = apply(Lane<Half>(vectors, 1)...);
  const decltype(low) both[] = {low, high};
  return Lane<Result>(both, 0);
}

template <class T, class V>
uint64_t NoLess(const V& a, const V& b) {
  uint64_t mask = 0;
  for (int i = 0; i < int(sizeof(V) / sizeof(T)); ++i)
    mask |= uint64_t{Lane<T>(a, i) >= Lane<T>(b, i)} << i;
  return mask;
}

template <class T, class V>
__m512i Widened(const V& narrow) {
  return Each<int32_t, __m512i>([&](int i) { return Lane<T>(narrow, i); });
}

[[maybe_unused]] __m512i Inserted(__m512i into, __m128i granule, int at) {
  return Each<int64_t, __m512i>([&](int i) { return i / 2 == at ? granule[i % 2] : into[i]; });
}

[[maybe_unused]] __m512i Repeated(__m128i granule) {
  return Each<int64_t, __m512i>([&](int i) { return granule[i % 2]; });
}

[[maybe_unused]] __m512 Permuted(__m512i indices, __m512 x) {
  return Each<float, __m512>([&](int i) { return x[Lane<uint32_t>(indices, i) % 16]; });
}

[[maybe_unused]] void Stream(__m512i* to, __m512i value) {
  assert(reinterpret_cast<uintptr_t>(to) % sizeof value == 0);
  std::memcpy(to, &value, sizeof value);
}

}  // namespace
}  // namespace emulated

#define JB_HALVES(Result, Half, name, ...) \
  emulated::InHalves<Result, Half>([](auto... half) { return _mm256_##name(half...); }, __VA_ARGS__)
#define JB_ROUNDED(Result, name, x, mode) \
  emulated::InHalves<Result, __m256>([](__m256 half) { return _mm256_##name(half, mode); }, x)

#undef _mm512_cmpge_epi8_mask
#undef _mm512_cmpge_epi16_mask
#undef _mm512_cmpge_epi32_mask
#undef _mm512_inserti32x4
#undef _mm512_maskz_cvtps_ph
#undef _mm512_maskz_roundscale_ps

#define _mm512_castsi128_si512 emulated::Repeated
#define _mm512_cmpge_epi8_mask emulated::NoLess<int8_t>
#define _mm512_cmpge_epi16_mask emulated::NoLess<int16_t>
#define _mm512_cmpge_epi32_mask emulated::NoLess<int32_t>
#define _mm512_fmadd_ps(...) JB_HALVES(__m512, __m256, fmadd_ps, __VA_ARGS__)
#define _mm512_inserti32x4 emulated::Inserted
#define _mm512_maskz_broadcast_i32x4(full, x) emulated::Repeated(x)
#define _mm512_maskz_cvtepi8_epi32(full, x) emulated::Widened<int8_t>(x)
#define _mm512_maskz_cvtepu8_epi32(full, x) emulated::Widened<uint8_t>(x)
#define _mm512_maskz_cvtepu16_epi32(full, x) emulated::Widened<uint16_t>(x)
#define _mm512_maskz_cvtph_ps(full, x) JB_HALVES(__m512, __m128i, cvtph_ps, x)
#define _mm512_maskz_cvtps_epi32(full, x) JB_HALVES(__m512i, __m256, cvtps_epi32, x)
#define _mm512_maskz_cvtps_ph(full, x, mode) JB_ROUNDED(__m256i, cvtps_ph, x, mode)
#define _mm512_maskz_max_ps(full, ...) JB_HALVES(__m512, __m256, max_ps, __VA_ARGS__)
#define _mm512_maskz_min_ps(full, ...) JB_HALVES(__m512, __m256, min_ps, __VA_ARGS__)
#define _mm512_maskz_permutex2var_epi16 emulated::Picked<uint16_t>
#define _mm512_maskz_permutex2var_epi32 emulated::Picked<uint32_t>
#define _mm512_maskz_permutexvar_ps(full, ...) emulated::Permuted(__VA_ARGS__)
#define _mm512_maskz_roundscale_ps(full, x, mode) JB_ROUNDED(__m512, round_ps, x, mode)
#define _mm512_movepi32_mask(x) uint16_t(~emulated::NoLess<int32_t>(x, __m512i{}))
#define _mm512_packs_epi16(...) JB_HALVES(__m512i, __m256i, packs_epi16, __VA_ARGS__)
#define _mm512_packs_epi32(...) JB_HALVES(__m512i, __m256i, packs_epi32, __VA_ARGS__)
#define _mm512_packus_epi16(...) JB_HALVES(__m512i, __m256i, packus_epi16, __VA_ARGS__)
#define _mm512_packus_epi32(...) JB_HALVES(__m512i, __m256i, packus_epi32, __VA_ARGS__)
#define _mm512_shuffle_epi8(...) JB_HALVES(__m512i, __m256i, shuffle_epi8, __VA_ARGS__)
#define _mm512_stream_si512 emulated::Stream
