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

// A panel of the weights, whose tiles share out the prefetches of the next one. More would only
// take the place of loads.
struct Panel {
  int64_t lane;
  uintptr_t next;
  uint32_t tile, rows_per_tile;
};

inline constexpr uint32_t kPanelPlanes = kRegisters > 16 ? kPanelVectors / kBlockVectors : 1;

template <int kPixels, int kVectors>
[[gnu::noinline]] void MultiplyTiles(const Product& p, Range pixels, Panel& panel) {
  const int64_t lane = panel.lane;
  const bool leads = p.lead_bytes != 0 && lane <= p.lanes.begin;
  // Most tiles store whole vectors, and then need none of Complete's choices.
  const bool is_plain = !p.dense && !p.accumulates && p.epilogue && !p.epilogue->residual &&
                        IsClamp(p.epilogue->activation.function) && lane >= p.lanes.begin &&
                        lane + kVectors * kVectorFloats <= p.lanes.end;
  Finisher finishers[kVectors] = {};
  const float* weights[kVectors];
  float* planes[kVectors];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int64_t own = lane + v * kVectorFloats;
    if (is_plain) finishers[v] = Finisher(*p.epilogue, own);
    weights[v] = p.weights + OffsetOfLane(p.weights_plane, own);
    planes[v] = p.target + OffsetOfLane(p.target_plane, own);
  }
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += kPixels, ++panel.tile) {
    // Narrow tiles write slowly enough for the hardware's prefetcher.
    if constexpr (kVectorFloats == kLanes) PrefetchTargets<kPixels>(p, pixel, lane, kVectors);
    const int64_t first_row = panel.tile / kPanelPlanes * panel.rows_per_tile;
    const int64_t ahead_bytes = Min(panel.rows_per_tile, kLanes - first_row) * kLineBytes;
    const uintptr_t ahead = panel.next + first_row * kLineBytes +
                            panel.tile % kPanelPlanes * p.weights_plane * sizeof(float);
    Floats sums[kPixels][kVectors] = {};
    for (const Terms *terms = p.terms, *end = terms + p.terms_count; terms != end; ++terms) {
      uintptr_t sources[kPixels], at = terms->offset;
      const int64_t row = terms->weights;
      for (int64_t i = 0; i < ahead_bytes; i = Opaque(i + kLineBytes))
        Prefetch<kSecondLevel>(ahead + row * sizeof(float) + i);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) sources[i] = terms->sources[pixel + i];
      if (leads) {
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) Prefetch<kSecondLevel>(sources[i] + (at + p.lead_bytes));
      }
      const uintptr_t last = at + terms->count * sizeof(float);
      uintptr_t first = Address(weights[0] + row);
      do {
        Floats vectors[kVectors];
        JB_UNROLL
        for (int v = 0; v < kVectors; ++v)
          vectors[v] = Load(FloatsAt(first + (Address(weights[v]) - Address(weights[0]))));
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) {
          const Floats scalar = Splat(*FloatsAt(sources[i] + at));
          JB_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[i][v] += scalar * vectors[v];
        }
        first = Opaque(first + kLanes * sizeof(float));
        at = Opaque(at + sizeof(float));
      } while (at != last);
    }
    if (!is_plain) {
      Complete(p, pixel, lane, p.lanes, sums);
      continue;
    }
    const int64_t* const targets = p.targets + pixel;
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Finisher finish = finishers[v];
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i)
        Store(planes[v] + targets[i], finish.WithoutResidual(sums[i][v]));
    }
  }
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
      constexpr int kMost = TileScalars(kVectors);
      const int64_t end = lane + kVectors * kVectorFloats;
      const int64_t next = end < p.lanes.end ? end / kLanes * p.weights_plane : p.next_weights;
      // Tiles have even sizes: a small last one would wait on the latency of its few sums.
      const uint32_t pixels = p.pixels, tiles = CeilDiv(pixels, kMost), size = pixels / tiles;
      const uint32_t sharing = Max(tiles / kPanelPlanes, 1), cut = size * (tiles - pixels % tiles);
      Panel own = {lane, Address(p.weights) + next * sizeof(float), 0,
                   (uint32_t{kLanes} + sharing - 1) / sharing};
      for (Range part = {0, cut}; part.size() > 0; part = {part.end, pixels}) {
        WithConstant<kMost>(size + (part.begin > 0), [&](auto tile) {
          MultiplyTiles<decltype(tile)::value, kVectors>(p, part, own);
        });
      }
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
