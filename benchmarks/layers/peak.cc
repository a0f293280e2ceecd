// The layer benchmark's limit: multiply-adds that wait for nothing.
#include "simd/floats.h"

using namespace jb::JB_ISA;

// Returns how many floating-point operations it did.
extern "C" double MultiplyAdd(int64_t rounds) {
  constexpr int kSums = 12;
  Floats sums[kSums] = {};
  const Floats factor = Splat(0.5f);
  for (int64_t round = 0; round < rounds; ++round) {
    JB_UNROLL
    for (Floats& sum : sums) {
      sum = sum * factor + factor;
#if defined(__x86_64__)
      asm volatile("" : "+v"(sum));
#else
      asm volatile("" : "+w"(sum));
#endif
    }
  }
  return 2. * kSums * kVectorFloats * rounds;
}
