// The vector types of the instruction set that is being compiled, and control of code generation.
#pragma once

#include <cstdint>

#include "base/integers.h"
#include "cpu/arm_instructions.h"
#include "cpu/instructions.h"
#include "cpu/tuning.h"

#if defined(JB_SANITIZED)
// Instrumenting the unrolled tiles would take minutes.
#define JB_INLINE inline
#define JB_INLINE_LAMBDA
#define JB_UNROLL
#else
#define JB_INLINE [[gnu::always_inline]] inline
#define JB_INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if every index is a constant.
#define JB_UNROLL _Pragma("GCC unroll 32")
#endif

namespace jb::JB_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::Type;
template <int kBytes = kVectorBytes>
using Bytes = Vector<uint8_t, kBytes>;

// Hides where a value came from. Compilers otherwise give every address that is derived from it a
// register of its own, and spill those.
template <class T>
JB_INLINE T Opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
  JB_INLINE constexpr operator int() const { return kValue; }
};

// Calls body(Constant<count>) for a count in 1..kMost.
template <int kMost, class Body>
JB_INLINE void WithConstant(int64_t count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

}  // namespace jb::JB_ISA
