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

  template <class Read>
  JB_INLINE static void Interleave(const Read& read_row, Bytes<> (&out)[kRows]) {
    Bytes<> granules[kGranuleGroups][kGranuleGroup];
    JB_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      Bytes<> v[kRowGroup];
      JB_UNROLL
      for (int i = 0; i < kRowGroup; ++i) v[i] = read_row(group * kRowGroup + i);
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

  template <class Read>
  JB_INLINE static void Deinterleave(const Read& read_vector, Bytes<> (&rows)[kRows]) {
    Bytes<> granules[kGranuleGroups][kGranuleGroup];
    JB_UNROLL
    for (int group = 0; group < kGranuleGroups; ++group) {
      JB_UNROLL
      for (int i = 0; i < kGranuleGroup; ++i)
        granules[group][i] = read_vector(i * kGranuleGroups + group);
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

// Granule i comes from src + offsets[i * step].
template <int kBytes>
JB_INLINE Bytes<kBytes> LoadGranules(uintptr_t src, const int64_t* offsets, int step) {
  const auto load = [&](int i) JB_INLINE_LAMBDA {
    return Load<kGranuleBytes>(reinterpret_cast<const char*>(src + offsets[i * step]));
  };
  if constexpr (kBytes == kGranuleBytes) {
    return load(0);
  } else {
#if defined(__AVX2__)
    const auto granule = [&](int i) JB_INLINE_LAMBDA { return (__m128i)load(i); };
    if constexpr (kBytes == 32) {
      return (Bytes<32>)_mm256_inserti128_si256(_mm256_castsi128_si256(granule(0)), granule(1), 1);
    } else {
#if defined(__AVX512F__)
      __m512i v = _mm512_inserti32x4(_mm512_castsi128_si512(granule(0)), granule(1), 1);
      return (Bytes<64>)_mm512_inserti32x4(_mm512_inserti32x4(v, granule(2), 2), granule(3), 3);
#endif
    }
#endif
  }
}

// Granule i goes to dst + offsets[i * step].
template <int kGranule = 0>
JB_INLINE void StoreGranules(char* dst, const int64_t* offsets, int step, Bytes<> value) {
  if constexpr (kGranule * kGranuleBytes < kVectorBytes) {
    const auto words = (Vector<uint64_t>)value;
    Store(dst + offsets[kGranule * step],
          __builtin_shufflevector(words, words, 2 * kGranule, 2 * kGranule + 1));
    StoreGranules<kGranule + 1>(dst, offsets, step, value);
  }
}

}  // namespace jb::JB_ISA
