// Products of bf16, two in each lane.
#pragma once

#include "nn/kernels/block.h"

namespace jb::JB_ISA {

// V is any vector. GCC would move sums that a cast comes between.
template <class V>
JB_INLINE V AddPairs(V sum, V inputs, V weights) {
#if defined(__AVX512F__)
  return x86::AddBf16Pairs(sum, inputs, weights);
#else
  const Vector<uint32_t> a = Vector<uint32_t>(inputs), b = Vector<uint32_t>(weights);
  return V(Floats(sum) + Floats(a >> 16 << 16) * Floats(b >> 16 << 16) +
           Floats(a << 16) * Floats(b << 16));
#endif
}

}  // namespace jb::JB_ISA
