// Loads, stores and prefetches.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "simd/vector.h"

namespace jb::JB_ISA {

JB_INLINE uintptr_t Address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

// Addresses may lie beyond their buffer, so they are not formed as pointers into it.
template <Cache kInto = kFirstLevel>
JB_INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kInto);
}

template <Cache kInto = kFirstLevel, class T>
JB_INLINE void Prefetch(const T* base, int64_t offset) {
  Prefetch<kInto>(Address(base) + offset * sizeof(T));
}

// Gives a vector of what `src` points to, or of bytes for `char`.
template <int kBytes = kVectorBytes, class T>
JB_INLINE auto Load(const T* src) {
  Vector<std::conditional_t<sizeof(T) == 1, uint8_t, T>, kBytes> value;
  __builtin_memcpy(&value, src, kBytes);
  return value;
}

template <class V>
JB_INLINE void Store(void* dst, V value) {
  __builtin_memcpy(dst, &value, sizeof(V));
}

// A streaming store needs `dst` aligned to the vector.
JB_INLINE void Store(char* dst, Bytes<> value, [[maybe_unused]] bool streaming) {
#if defined(__AVX512F__)
  if (streaming) return _mm512_stream_si512(reinterpret_cast<__m512i*>(dst), (__m512i)value);
#elif defined(__AVX2__)
  if (streaming) return _mm256_stream_si256(reinterpret_cast<__m256i*>(dst), (__m256i)value);
#elif defined(__SSE2__)
  if (streaming) return _mm_stream_si128(reinterpret_cast<__m128i*>(dst), (__m128i)value);
#endif
  Store(dst, value);
}

// Through a vector, since compilers may otherwise split the copy.
template <int kBytes>
JB_INLINE void CopyExactly(char* dst, const char* src) {
  if constexpr (kBytes > kVectorBytes) {
    CopyExactly<kBytes / 2>(dst, src);
    CopyExactly<kBytes / 2>(dst + kBytes / 2, src + kBytes / 2);
  } else if constexpr (kBytes >= kGranuleBytes) {
    Store(dst, Load<kBytes>(src));
  } else {
    __builtin_memcpy(dst, src, kBytes);
  }
}

// Copies kBytes to 2 * kBytes bytes as two copies that may overlap.
template <int kBytes>
JB_INLINE void CopyEnds(char* dst, const char* src, int64_t bytes) {
  CopyExactly<kBytes>(dst, src);
  CopyExactly<kBytes>(dst + bytes - kBytes, src + bytes - kBytes);
}

// Copies 1 to 2 * kMost bytes.
template <int kMost>
JB_INLINE void CopyShort(char* dst, const char* src, int64_t bytes) {
  if constexpr (kMost == 0) {
    *dst = *src;
  } else if (bytes > kMost) {
    CopyEnds<kMost>(dst, src, bytes);
  } else {
    CopyShort<kMost / 2>(dst, src, bytes);
  }
}

// Stores 1 to kVectorBytes bytes. AddressSanitizer does not see masked stores.
#if defined(__AVX512F__) && !defined(JB_SANITIZED)
JB_INLINE void StoreFirst(char* dst, Bytes<> value, int64_t bytes) {
  _mm512_mask_storeu_epi8(dst, ~uint64_t{0} >> (64 - bytes), (__m512i)value);
}
#else
[[gnu::noinline]] inline void StoreFirst(char* dst, Bytes<> value, int64_t bytes) {
  CopyShort<kVectorBytes / 2>(dst, reinterpret_cast<const char*>(&value), bytes);
}
#endif

}  // namespace jb::JB_ISA
