// The bf16 microkernel. Each term is a pair of inputs, and each weight a pair to match.
#include "nn/kernels/rows.h"
#include "nn/kernels/tiles.h"

#if defined(__AVX512F__) || defined(__aarch64__)
namespace jb::JB_ISA {
namespace {

struct PairTerms : FloatTerms {
  static constexpr int kOfBlock = kLanes / 2;

#if defined(__aarch64__)
  template <int kLane = 0, class Factors>
  JB_INLINE static void Add(Floats& sum, Factors factor, Floats weights) {
    sum = arm::AddBf16PairsByLane<kLane>(sum, weights, factor);
  }
#else
  JB_INLINE static Floats Factor(const float* term) {
    int32_t bits;
    __builtin_memcpy(&bits, term, sizeof bits);
    return Floats(bits + Mask{});
  }

  JB_INLINE static void Add(Floats& sum, Floats factor, Floats weights) {
    sum = x86::AddBf16Pairs(sum, factor, weights);
  }
#endif
};

}  // namespace

void MultiplyPairs(const PatchProduct& p) { MultiplyVectors<PairTerms>(p); }

void MultiplyAdjacentPairs(const PixelProduct& p) {
  if constexpr (kVectorFloats == kLanes) {
    if (p.epilogue && p.epilogue->type == Number::kBf16)
      return MultiplyPixels<PairTerms, Number::kBf16>(p);
  }
  MultiplyPixels<PairTerms>(p);
}

void MultiplyFewPairRows(const FewRows& p) { MultiplyFewRowsOf<PairTerms, Number::kF32>(p); }

void MultiplyPairRows(const RowProduct& p) { MultiplyRowsOf<PairTerms>(p); }

}  // namespace jb::JB_ISA
#endif
