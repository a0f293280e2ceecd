// The f32 microkernel, which can also hold terms in its vectors.
#include "nn/kernels/tiles.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// Lane j of every granule gets the sum of all floats of dots[j].
template <int kCount>
JB_INLINE Floats SumDots(const Floats (&dots)[kCount]) {
  Floats square[kDotLanes] = {};
  JB_UNROLL
  for (int j = 0; j < kCount; ++j) square[j] = dots[j];
  Transpose<sizeof(float), kGranuleBytes, kDotLanes>(square);
  return SumAcross<kDotLanes>((square[0] + square[1]) + (square[2] + square[3]));
}

template <int kPixels, int kCount>
[[gnu::noinline]] void DotTile(const PatchProduct& p, int64_t pixel, int64_t lane,
                               const float* weights) {
  PrefetchTargets<kPixels>(p, pixel, lane, 1);
  Floats dots[kPixels][kCount] = {};
  for (const Terms *terms = p.terms, *end = terms + p.terms_count; terms != end; ++terms) {
    const uintptr_t* const sources = terms->sources + pixel;
    const uintptr_t block = terms->offset - terms->lane * sizeof(float);
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) Prefetch<kSecondLevel>(sources[i] + (block + p.lead_bytes));
    const auto add = [&](auto select) JB_INLINE_LAMBDA {
      // Four steps unrolled would have their loads hoisted, and the sums spilled.
      for (int first = kBlockVectors > 2 ? Opaque(0) : 0; first < kLanes; first += kVectorFloats) {
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) {
          const Floats values = select(first, Load(FloatsAt(sources[i] + block) + first));
          JB_UNROLL
          for (int j = 0; j < kCount; ++j) dots[i][j] += values * Load(weights + j * kVectorFloats);
        }
        weights += kCount * kVectorFloats;
      }
    };
    if (const Range lanes = {terms->lane, terms->lane + terms->count}; lanes.size() == kLanes) {
      add([](int, Floats values) JB_INLINE_LAMBDA { return values; });
    } else {
      add([=](int first, Floats values)
              JB_INLINE_LAMBDA { return Keep(LanesWithin(lanes, first), values); });
    }
  }
  Floats sums[kPixels][1];
  JB_UNROLL
  for (int i = 0; i < kPixels; ++i) sums[i][0] = SumDots(dots[i]);
  const Range lanes = {Max(lane, p.lanes.begin), lane + kCount};
  Completer<1>(p, lane / kVectorFloats * kVectorFloats, lanes).template Complete<true>(pixel, sums);
}

void MultiplyDots(const PatchProduct& p) {
  const float* weights = p.weights;
  ForDotPanels(p.lanes, [&](int64_t lane, int64_t count) {
    WithConstant<kDotLanes>(count, [&](auto panel) {
      constexpr int kCount = decltype(panel)::value, kPixels = TileScalars(kCount);
      int64_t pixel = 0;
      for (; pixel + kPixels <= p.pixels; pixel += kPixels)
        DotTile<kPixels, kCount>(p, pixel, lane, weights);
      for (; pixel < p.pixels; ++pixel) DotTile<1, kCount>(p, pixel, lane, weights);
    });
    weights += p.terms_count * count * kLanes;
  });
  FinishBlocks(p, p.lanes);
}

// Rounding in registers doubles the code, so it is kept to where it was measured to gain.
template <class Body>
JB_INLINE void WithTargetType(const Product& p, Body body) {
  if constexpr (kVectorFloats == 8) {
    WithF32OrBf16(p.epilogue ? p.epilogue->type : Number::kF32, body);
  } else {
    body(std::integral_constant<Number, Number::kF32>());
  }
}

}  // namespace

void Multiply(const PatchProduct& p) {
  if (p.dots) return MultiplyDots(p);
  WithTargetType(p, [&](auto type) { MultiplyVectors<FloatTerms, type.value>(p); });
}

void MultiplyAdjacent(const PixelProduct& p) {
  WithTargetType(p, [&](auto type) { MultiplyPixels<FloatTerms, type.value>(p); });
}

}  // namespace jb::JB_ISA
