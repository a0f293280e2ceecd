// The bf16 microkernel. Each term is a pair of inputs, and each weight a pair to match.
#include "nn/kernels/pairs.h"

#include "nn/kernels/rows.h"
#include "nn/kernels/tiles.h"

namespace jb::JB_ISA {
namespace {

struct PairTerms {
  static constexpr int kOfBlock = kLanes / 2;

  JB_INLINE static Floats Factor(const float* term) {
    int32_t bits;
    __builtin_memcpy(&bits, term, sizeof bits);
    return Floats(bits + Mask{});
  }

  JB_INLINE static void Add(Floats& sum, Floats factor, Floats weights) {
    sum = AddPairs(sum, factor, weights);
  }
};

#if defined(__aarch64__)
struct DotPairTerms : FloatTerms {
  static constexpr int kOfBlock = kLanes / 2;

  JB_INLINE static void Add(Floats& sum, float factor, Floats weights) {
    sum = arm::AddBf16PairsByLane(sum, weights, factor);
  }
};
#endif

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

#if defined(__AVX512F__)
void MultiplyPairRows(const RowProduct& p) { MultiplyRowsOf<PairTerms>(p); }
#elif defined(__aarch64__)
void MultiplyDotPairs(const PatchProduct& p) { MultiplyVectors<DotPairTerms>(p); }
void MultiplyAdjacentDotPairs(const PixelProduct& p) { MultiplyPixels<DotPairTerms>(p); }
void MultiplyFewDotPairRows(const FewRows& p) { MultiplyFewRowsOf<DotPairTerms, Number::kF32>(p); }
void MultiplyDotPairRows(const RowProduct& p) { MultiplyRowsOf<DotPairTerms>(p); }
#endif

}  // namespace jb::JB_ISA
