// x86 instructions that are written out, on whole vectors of any type. Either only some of the CPUs
// that run an instruction set's code have them, or compilers would use them badly. The native tests
// have a file of this name that emulates them.
#pragma once

#include <cstdint>

#define JB_INSTRUCTION \
  template <class V>   \
  [[gnu::always_inline]] inline V

namespace jb::JB_ISA::x86 {
#if !defined(__x86_64__)

// Templates name these. Clang would refuse their constraints even where nothing calls them.
template <class V>
V AddByteQuads(V sum, V positive, V any);
template <class V>
V AddSaturatedQuads(V sum, V positive, V any);
template <class V>
V AddDotInt16Pairs(V sum, V a, V b);

#else

JB_INSTRUCTION InRegister(V value) {
  asm("" : "+v"(value));
  return value;
}

JB_INSTRUCTION AddFloats(V sum, V a, V b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

JB_INSTRUCTION AddBf16Pairs(V sum, V a, V b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

JB_INSTRUCTION AddByteQuads(V sum, V positive, V any) {
  if constexpr (sizeof(V) == 64) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(positive), "v"(any));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(positive), "x"(any));
  }
  return sum;
}

JB_INSTRUCTION AddDotInt16Pairs(V sum, V a, V b) {
  if constexpr (sizeof(V) == 64) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
  return sum;
}

// Apart, GCC would multiply far ahead, and spill the sums.
JB_INSTRUCTION AddInt16Pairs(V sum, V a, V b) {
  V product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
  return sum;
}

// The sum of each two products saturates to int16.
JB_INSTRUCTION AddSaturatedQuads(V sum, V positive, V any) {
  static constexpr V kOnes = V{} + 0x00010001;
  V product;
  asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(product)
      : "v"(positive), "v"(any), "m"(kOnes));
  return sum;
}

// Subnormals become zeros.
template <class Half, class V>
[[gnu::always_inline]] inline Half NearestBf16(V floats) {
  Half rounded;
  asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(floats));
  return rounded;
}

// Bytes that the mask lacks become zeros.
JB_INSTRUCTION PickBytes(uint64_t mask, V first, V index, V second) {
  asm("vpermt2b %3, %2, %0%{%1%}%{z%}" : "+v"(first) : "Yk"(mask), "v"(index), "v"(second));
  return first;
}

#endif
}  // namespace jb::JB_ISA::x86

#undef JB_INSTRUCTION
