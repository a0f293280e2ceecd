// Patches times packed weights, in register tiles.
#include "nn/kernels/panels.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// Of the vector at `lane`, keeps what others have written, and zeros what is no channel yet.
struct Merger {
  JB_INLINE Merger(const Product& p, Range own, int64_t lane)
      : written(LanesWithin(own, lane)),
        kept(FirstFloats(p.lanes.end - lane) & ~written),
        keeps(own.begin > lane || own.end < Min(p.lanes.end, lane + kVectorFloats)) {}

  JB_INLINE Floats operator()(Floats value, const float* target) const {
    return keeps ? (kept ? Load(target) : Keep(written, value)) : Keep(written, value);
  }

  Mask written, kept;
  bool keeps;
};

// What would make every tile's code long: an activation that is no clamp.
[[gnu::noinline]] void CompleteSpilled(const Product& p, Range pixels, int64_t lane,
                                       int64_t vectors, Range own, float* sums) {
  Activate(p.epilogue->activation, sums, vectors * pixels.size() * kVectorFloats);
  const int64_t* const targets = p.targets;
  for (; vectors > 0; --vectors, lane += kVectorFloats) {
    float* const plane = p.target + OffsetOfLane(p.target_plane, lane);
    const Merger merged(p, own, lane);
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel, sums += kVectorFloats) {
      float* const to = plane + targets[pixel];
      Store(to, merged(Load(sums), to));
    }
  }
}

[[gnu::noinline]] void CompleteDense(const Product& p, Range pixels, int64_t first, Range own,
                                     const float* sums) {
  for (int64_t lane = own.begin; lane < own.end; ++lane) {
    const uint64_t index = lane - first;
    const float* from =
        sums + index / kVectorFloats * pixels.size() * kVectorFloats + index % kVectorFloats;
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel, from += kVectorFloats) {
      float& to = p.target[p.targets[pixel] + lane];
      to = p.accumulates ? to + *from : *from;
    }
  }
}

// Stores the lanes `own` of the vectors from `lane` on.
template <int kPixels, int kVectors>
JB_INLINE void Complete(const Product& p, int64_t pixel, int64_t lane, Range own,
                        Floats (&sums)[kPixels][kVectors]) {
  float* const target = p.target;
  int64_t pixels[kPixels], vectors[kVectors];
  JB_UNROLL
  for (int i = 0; i < kPixels; ++i) pixels[i] = p.targets[pixel + i];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v)
    vectors[v] = OffsetOfLane(p.target_plane, lane + v * kVectorFloats);

  // Starting from the target's sums would round every term to their size.
  if (p.accumulates && !p.dense) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) sums[i][v] += Load(target + vectors[v] + pixels[i]);
    }
  }
  if (p.epilogue) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Finisher finish(*p.epilogue, lane + v * kVectorFloats);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) sums[i][v] = finish(sums[i][v], vectors[v] + pixels[i]);
    }
  }
  const bool activates = p.epilogue && !IsClamp(p.epilogue->activation.function);
  if (!activates && !p.dense) {
    JB_UNROLL
    for (int v = 0; v < kVectors; v += Max(kVectors - 1, 1)) {
      const int64_t first = lane + v * kVectorFloats;
      if (first >= own.begin && first + kVectorFloats <= own.end) continue;
      const Merger merged(p, own, first);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i)
        sums[i][v] = merged(sums[i][v], target + vectors[v] + pixels[i]);
    }
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) Store(target + vectors[v] + pixels[i], sums[i][v]);
    }
    return;
  }
  alignas(kVectorBytes) float spilled[kVectors * kPixels * kVectorFloats];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i)
      Store(spilled + (v * kPixels + i) * kVectorFloats, sums[i][v]);
  }
  if (p.dense) {
    const Range present = {Max(own.begin, lane), Min(own.end, lane + kVectors * kVectorFloats)};
    return CompleteDense(p, {pixel, pixel + kPixels}, lane, present, spilled);
  }
  CompleteSpilled(p, {pixel, pixel + kPixels}, lane, kVectors, own, spilled);
}

template <int kPixels>
JB_INLINE void PrefetchTargets(const Product& p, int64_t pixel, int64_t lane, int vectors) {
  JB_UNROLL
  for (int v = 0; v < vectors; v += kBlockVectors) {
    const float* plane = p.target + OffsetOfLane(p.target_plane, lane + v * kVectorFloats);
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) Prefetch(plane, p.targets[pixel + i] + kPixels * kLanes);
  }
}

template <int kPixels, int kVectors>
[[gnu::noinline]] void MultiplyTile(const Product& p, int64_t pixel, int64_t lane,
                                    uintptr_t ahead) {
  PrefetchTargets<kPixels>(p, pixel, lane, kVectors);
  const float* weights[kVectors];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v)
    weights[v] = p.weights + OffsetOfLane(p.weights_plane, lane + v * kVectorFloats);
  Floats sums[kPixels][kVectors] = {};
  for (const Terms *terms = p.terms, *end = terms + p.terms_count; terms != end; ++terms) {
    uintptr_t sources[kPixels], at = terms->offset;
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      sources[i] = terms->sources[pixel + i];
      Prefetch<kSecondLevel>(sources[i] + (at + p.lead_bytes));
    }
    int64_t row = terms->weights;
    const uintptr_t last = at + terms->count * sizeof(float);
    do {
      Floats vectors[kVectors];
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) vectors[v] = Load(weights[v] + row);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        const Floats scalar = Splat(*FloatsAt(sources[i] + at));
        JB_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] += scalar * vectors[v];
      }
      Prefetch<kSecondLevel>(ahead + row * sizeof(float));
      row = Opaque(row + kLanes);
      at = Opaque(at + sizeof(float));
    } while (at != last);
  }
  Complete(p, pixel, lane, p.lanes, sums);
}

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
[[gnu::noinline]] void DotTile(const Product& p, int64_t pixel, int64_t lane,
                               const float* weights) {
  PrefetchTargets<kPixels>(p, pixel, lane, 1);
  Floats dots[kPixels][kCount] = {};
  for (const Terms *terms = p.terms, *end = terms + p.terms_count; terms != end; ++terms) {
    const uintptr_t* const sources = terms->sources + pixel;
    const uintptr_t block = terms->offset - terms->lane * sizeof(float);
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) Prefetch<kSecondLevel>(sources[i] + (block + p.lead_bytes));
    const auto add = [&](auto select) JB_INLINE_LAMBDA {
      for (int first = 0; first < kLanes; first += kVectorFloats) {
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) {
          const Floats values = select(first, Load(FloatsAt(sources[i] + block) + first));
          JB_UNROLL
          for (int j = 0; j < kCount; ++j) dots[i][j] += values * Load(weights + j * kVectorFloats);
        }
        weights += kCount * kVectorFloats;
      }
    };
    if (const Range own = {terms->lane, terms->lane + terms->count}; own.size() == kLanes) {
      add([](int, Floats values) JB_INLINE_LAMBDA { return values; });
    } else {
      add([=](int first, Floats values)
              JB_INLINE_LAMBDA { return Keep(LanesWithin(own, first), values); });
    }
  }
  Floats sums[kPixels][1];
  JB_UNROLL
  for (int i = 0; i < kPixels; ++i) sums[i][0] = SumDots(dots[i]);
  Complete(p, pixel, lane / kVectorFloats * kVectorFloats,
           {Max(lane, p.lanes.begin), lane + kCount}, sums);
}

void MultiplyVectors(const Product& p) {
  ForPanels(p.lanes, [&](int64_t lane, int64_t vectors) {
    WithConstant<kPanelVectors>(vectors, [&](auto panel) {
      constexpr int kVectors = decltype(panel)::value;
      // Each of the first tiles prefetches a plane of the next panel.
      const int64_t end = lane + kVectors * kVectorFloats;
      int64_t ahead = end < p.lanes.end ? end / kLanes * p.weights_plane : p.next_weights,
              left = CeilDiv(kPanelVectors, kBlockVectors);
      ForTileSides<TileScalars(kVectors)>(p.pixels, [&](int64_t pixel, auto tile) {
        MultiplyTile<decltype(tile)::value, kVectors>(p, pixel, lane,
                                                      Address(p.weights) + ahead * sizeof(float));
        ahead += --left > 0 ? p.weights_plane : 0;
      });
    });
  });
}

void MultiplyDots(const Product& p) {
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
}

}  // namespace

void Multiply(const Product& p) {
  p.dots ? MultiplyDots(p) : MultiplyVectors(p);
  if (!p.epilogue) return;
  for (int64_t lane = CeilDiv(p.lanes.end, kVectorFloats) * kVectorFloats; lane % kLanes != 0;
       lane += kVectorFloats) {
    float* const plane = p.target + OffsetOfLane(p.target_plane, lane);
    for (int64_t pixel = 0; pixel < p.pixels; ++pixel) Store(plane + p.targets[pixel], Floats{});
  }
}

}  // namespace jb::JB_ISA
