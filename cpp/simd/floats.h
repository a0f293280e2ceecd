// Vectors of floats, and masks over them.
#pragma once

#include <cstdint>
#include <utility>

#include "simd/memory.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jb::JB_ISA {

using Floats = Vector<float>;
using Mask = Vector<int32_t>;
inline constexpr int kVectorFloats = kVectorBytes / sizeof(float);
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kRegisters = 16;
#else
inline constexpr int kRegisters = 15;  // One more holds each product.
#endif
inline constexpr float kInfinity = __builtin_inff();

JB_INLINE Floats Splat(float value) { return value - Floats{}; }

JB_INLINE const float* FloatsAt(uintptr_t address) {
  return reinterpret_cast<const float*>(address);
}

// Compilers would load a value again for each of its uses.
JB_INLINE Floats InRegister(Floats value) {
#if defined(__x86_64__)
  value = x86::InRegister(value);
#endif
  return value;
}

// In a long unrolled sequence, GCC would move the sums from register to register.
JB_INLINE void AddProduct(Floats& sum, Floats a, Floats b) {
#if defined(__FMA__)
  sum = x86::AddFloats(sum, a, b);
#elif defined(__aarch64__)
  sum = vfmaq_f32(sum, a, b);
#else
  sum += a * b;
#endif
}

JB_INLINE Mask Indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load(kIndices);
}

// Selects the first `count` floats: none if it is negative, all if it is large.
JB_INLINE Mask FirstFloats(int64_t count) { return Indices() < int32_t(count); }

JB_INLINE Floats Keep(Mask mask, Floats value) { return Floats(Mask(value) & mask); }

JB_INLINE bool Any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(mask)) != 0;
#elif defined(__aarch64__)
  return vmaxvq_u32(uint32x4_t(mask)) != 0;
#else
  const auto words = Vector<uint64_t>(mask);
  uint64_t any = 0;
  JB_UNROLL
  for (int i = 0; i < kVectorBytes / 8; ++i) any |= words[i];
  return any != 0;
#endif
}

JB_INLINE Mask EitherIsNan(Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Mask(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
#else
  return (a != a) | (b != b);
#endif
}

// In these, a `value` of NaN stays, and a bound of NaN does nothing. Compilers would compare and
// blend.
JB_INLINE Floats AtLeast(Floats value, Floats low) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, low, value);
#elif defined(__AVX2__)
  return _mm256_max_ps(low, value);
#else
  return low > value ? low : value;
#endif
}

JB_INLINE Floats AtMost(Floats value, Floats high) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, high, value);
#elif defined(__AVX2__)
  return _mm256_min_ps(high, value);
#else
  return high < value ? high : value;
#endif
}

// The same for bounds that are no NaN.
JB_INLINE Floats Floored(Floats value, Floats low) {
#if defined(__aarch64__)
  return vmaxq_f32(value, low);
#else
  return AtLeast(value, low);
#endif
}

JB_INLINE Floats Capped(Floats value, Floats high) {
#if defined(__aarch64__)
  return vminq_f32(value, high);
#else
  return AtMost(value, high);
#endif
}

JB_INLINE Floats Clamped(Floats value, Floats low, Floats high) {
  return Capped(Floored(value, low), high);
}

JB_INLINE Floats Magnitude(Floats value) { return Floats(Mask(value) & INT32_MAX); }

// a * b + c, where the product must not be rounded.
JB_INLINE Floats FusedMultiplyAdd(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  const auto wide = [](Floats narrow) JB_INLINE_LAMBDA {
    return __builtin_convertvector(narrow, Vector<double, 2 * kVectorBytes>);
  };
  return __builtin_convertvector(wide(a) * wide(b) + wide(c), Floats);
#endif
}

// The constant coefficient comes first.
template <class... Rest>
JB_INLINE Floats Polynomial([[maybe_unused]] Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(first);
  } else {
    return Polynomial(x, rest...) * x + first;
  }
}

// Each float becomes the one at its index, taken modulo their number.
JB_INLINE Floats Permuted(Floats value, Mask indices) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)indices, value);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(value, (__m256i)indices);
#elif defined(__aarch64__)
  return Floats(vqtbl1q_u8(uint8x16_t(value), uint8x16_t((indices & 3) * 0x04040404 + 0x03020100)));
#else
  const Mask at = indices & 3;
  return Floats{value[at[0]], value[at[1]], value[at[2]], value[at[3]]};
#endif
}

template <int kDistance, int... kIndex>
JB_INLINE Floats Exchanged(Floats value, std::integer_sequence<int, kIndex...>) {
  return __builtin_shufflevector(value, value, (kIndex ^ kDistance)...);
}

// Gives each float the sum of all that are a multiple of kDistance from it.
template <int kDistance = 1>
JB_INLINE Floats SumAcross(Floats value) {
  if constexpr (kDistance < kVectorFloats) {
    value += Exchanged<kDistance>(value, std::make_integer_sequence<int, kVectorFloats>());
    return SumAcross<2 * kDistance>(value);
  }
  return value;
}

JB_INLINE void AddTo(float* sums, Floats value) { Store(sums, Load(sums) + value); }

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
