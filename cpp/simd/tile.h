// Transposes in registers, built from one interleave.
#pragma once

#include <type_traits>
#include <utility>

#include "simd/memory.h"

namespace jb::JB_ISA {

template <int kWidth>
using Word = std::conditional_t<
    kWidth == 1, uint8_t,
    std::conditional_t<kWidth == 2, uint16_t, std::conditional_t<kWidth == 4, uint32_t, uint64_t>>>;

// Where word i of an interleave comes from. Elements are `element` words long, and interleave
// within scopes of `scope` words.
constexpr int ZipIndex(int i, int words, int scope, int element, int half) {
  const int position = i % scope / element;
  return position % 2 * words + i / scope * scope + half * scope / 2 + position / 2 * element +
         i % element;
}

template <int kWidth, int kScope, int kHalf, class V, int... kIndex>
JB_INLINE V Zip(V a, V b, std::integer_sequence<int, kIndex...>) {
  constexpr int kWord = sizeof(Word<kWidth>);
  using Words = Vector<Word<kWidth>, sizeof(V)>;
  return (V)__builtin_shufflevector(
      (Words)a, (Words)b,
      ZipIndex(kIndex, sizeof...(kIndex), kScope / kWord, kWidth / kWord, kHalf)...);
}

// Reads each kScope bytes of the kCount vectors, taken together, as a matrix of kRows rows, and
// transposes it. Each round of interleaves rotates the elements' index by one bit.
template <int kWidth, int kScope, int kRows, int kCount, class V>
JB_INLINE void Transpose(V (&v)[kCount]) {
  if constexpr (kRows > 1) {
    constexpr auto kWords = std::make_integer_sequence<int, sizeof(V) / sizeof(Word<kWidth>)>();
    V zipped[kCount];
    JB_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = Zip<kWidth, kScope, 0>(v[i], v[i + kCount / 2], kWords);
      zipped[2 * i + 1] = Zip<kWidth, kScope, 1>(v[i], v[i + kCount / 2], kWords);
    }
    JB_UNROLL
    for (int i = 0; i < kCount; ++i) v[i] = zipped[i];
    Transpose<kWidth, kScope, kRows / 2>(v);
  }
}

// Interleaves kRows vectors, or undoes that. Work within granules is the cheapest on every
// instruction set, so whole granules move in one or two rounds of their own.
template <int kWidth, int kRows>
struct Interleaver {
  static constexpr int kGranules = kVectorBytes / kGranuleBytes;
  static constexpr int kPerGranule = kGranuleBytes / kWidth;
  static constexpr int kRowGroup = Min(kRows, kPerGranule), kRowGroups = kRows / kRowGroup;
  static constexpr int kGranuleGroup = Min(kRows, kGranules),
                       kGranuleGroups = kRows / kGranuleGroup;

  // Loads each row from `rows.Next()`.
  template <class Addresses>
  JB_INLINE static void Interleave(Addresses& rows, Bytes<> (&out)[kRows]) {
    Bytes<> granules[kGranuleGroups][kGranuleGroup];
    JB_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      Bytes<> v[kRowGroup];
      JB_UNROLL
      for (int i = 0; i < kRowGroup; ++i) v[i] = Load(rows.Next());
      Transpose<kWidth, kGranuleBytes, kRowGroup>(v);
      JB_UNROLL
      for (int i = 0; i < kRowGroup; ++i) {
        const int slot = i * kRowGroups + group;
        granules[slot / kGranuleGroup][slot % kGranuleGroup] = v[i];
      }
    }
    JB_UNROLL
    for (int group = 0; group < kGranuleGroups; ++group) {
      Transpose<kGranuleBytes, kVectorBytes, kGranuleGroup>(granules[group]);
      JB_UNROLL
      for (int i = 0; i < kGranuleGroup; ++i) out[i * kGranuleGroups + group] = granules[group][i];
    }
  }

  JB_INLINE static void Deinterleave(const char* src, Bytes<> (&rows)[kRows]) {
    Bytes<> granules[kGranuleGroups][kGranuleGroup];
    JB_UNROLL
    for (int group = 0; group < kGranuleGroups; ++group) {
      JB_UNROLL
      for (int i = 0; i < kGranuleGroup; ++i)
        granules[group][i] = Load(src + (i * kGranuleGroups + group) * kVectorBytes);
      Transpose<kGranuleBytes, kVectorBytes, kGranules>(granules[group]);
    }
    JB_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      Bytes<> v[kRowGroup];
      JB_UNROLL
      for (int i = 0; i < kRowGroup; ++i) {
        const int slot = i * kRowGroups + group;
        v[i] = granules[slot / kGranuleGroup][slot % kGranuleGroup];
      }
      Transpose<kWidth, kGranuleBytes, kPerGranule>(v);
      JB_UNROLL
      for (int i = 0; i < kRowGroup; ++i) rows[group * kRowGroup + i] = v[i];
    }
  }
};

// Loads granule kGranule of `value`. The first leaves the others undefined.
template <int kGranule, class V>
JB_INLINE void LoadGranule(V& value, const char* src) {
  const auto granule = Load<kGranuleBytes>(src);
  if constexpr (sizeof(V) == kGranuleBytes) {
    value = granule;
#if defined(__AVX2__)
  } else if constexpr (sizeof(V) == 32) {
    value = (V)(kGranule ? _mm256_inserti128_si256((__m256i)value, (__m128i)granule, kGranule)
                         : _mm256_castsi128_si256((__m128i)granule));
#endif
#if defined(__AVX512F__)
  } else {
    value = (V)(kGranule ? _mm512_inserti32x4((__m512i)value, (__m128i)granule, kGranule)
                         : _mm512_castsi128_si512((__m128i)granule));
#endif
  }
}

// Fills the first granule of every vector, then the second, and so on, each from `from.Next()`.
template <int kGranule = 0, class V, int kCount, class Addresses>
JB_INLINE void LoadGranules(V (&v)[kCount], Addresses& from) {
  if constexpr (kGranule * kGranuleBytes < sizeof(V)) {
    JB_UNROLL
    for (int i = 0; i < kCount; ++i) LoadGranule<kGranule>(v[i], from.Next());
    LoadGranules<kGranule + 1>(v, from);
  }
}

// Stores them in the same order.
template <int kGranule = 0, int kCount, class Addresses>
JB_INLINE void StoreGranules(const Bytes<> (&v)[kCount], Addresses to) {
  if constexpr (kGranule * kGranuleBytes < kVectorBytes) {
    JB_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto words = (Vector<uint64_t>)v[i];
      Store(to.Next(), __builtin_shufflevector(words, words, 2 * kGranule, 2 * kGranule + 1));
    }
    StoreGranules<kGranule + 1>(v, to);
  }
}

}  // namespace jb::JB_ISA
