// The f32 microkernel: patches or adjacent pixels times packed weights, in register tiles.
#include "nn/kernels/completer.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

template <int kPixels>
JB_INLINE void PrefetchTargets(const Product& p, int64_t pixel, int64_t lane, int vectors) {
  JB_UNROLL
  for (int v = 0; v < vectors; v += kBlockVectors) {
    const int64_t plane = OffsetOfLane(p.target_plane, lane + v * kVectorFloats);
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i)
      Prefetch(p.target + plane, p.targets[pixel + i] + kPixels * kLanes);
    if (!p.epilogue || !p.epilogue->residual) continue;
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i)
      Prefetch<kSecondLevel>(p.epilogue->residual + plane, p.targets[pixel + i]);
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
[[gnu::noinline]] void MultiplyTiles(const PatchProduct& p, Range pixels, Panel& panel) {
  const int64_t lane = panel.lane;
  const bool leads = p.lead_bytes != 0 && lane <= p.lanes.begin;
  const Completer<kVectors> complete(p, lane, p.lanes);
  const PanelOffsets<kVectors> offsets(p.weights_plane, lane);
  const float* const weights = p.weights + offsets.first;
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
      const uintptr_t* const table = Opaque(terms->sources + pixel);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) sources[i] = table[i];
      if (leads) {
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) Prefetch<kSecondLevel>(sources[i] + (at + p.lead_bytes));
      }
      uintptr_t first = Address(weights + row);
      // Adds the k-th term from `first` and `at` on.
      const auto add = [&](int k) JB_INLINE_LAMBDA {
        AddOuterProduct(sums, JB_AT(i, FloatsAt(sources[i] + at)[k]),
                        JB_AT(v, FloatsAt(first) + offsets.apart[v] + k * kLanes));
      };
      int64_t left = terms->count;
      // With AVX2, counting is an eighth of the instructions, which a shared core is short of.
      if constexpr (kVectorFloats == 8 && kPixels * kVectors >= 8) {
        constexpr int kRun = 8;
        for (; left >= kRun; left -= kRun) {
          JB_UNROLL
          for (int k = 0; k < kRun; ++k) {
            first = Opaque(first), at = Opaque(at);
            add(k);
          }
          first += kRun * kLanes * sizeof(float), at += kRun * sizeof(float);
        }
      }
      for (const uintptr_t last = at + left * sizeof(float); at != last;
           at = Opaque(at + sizeof(float))) {
        add(0);
        first = Opaque(first + kLanes * sizeof(float));
      }
    }
    Opaque(&complete)->template Complete<true>(pixel,
                                               sums);  // GCC would give it the loop's registers.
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

void MultiplyVectors(const PatchProduct& p) {
  ForPanels(p.lanes, [&](int64_t lane, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    const int64_t end = lane + kVectors * kVectorFloats;
    const int64_t next = end < p.lanes.end ? end / kLanes * p.weights_plane : p.next_weights;
    const uint32_t sharing = Max(CeilDiv(p.pixels, TileScalars(kVectors)) / kPanelPlanes, 1);
    Panel panel = {lane, Address(p.weights) + next * sizeof(float), 0,
                   (uint32_t{kLanes} + sharing - 1) / sharing};
    ForTileRuns<kVectors>(p.pixels, [&](Range pixels, auto tile) {
      MultiplyTiles<decltype(tile)::value, kVectors>(p, pixels, panel);
    });
    FinishBlocks(p, {lane, end});
  });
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

// ---- Adjacent pixels. One address serves a whole tile, and one loop all its terms.

template <int kPixels>
JB_INLINE void PrefetchPixels(const float* plane, int64_t first) {
  JB_UNROLL
  for (int i = 0; i < kPixels; ++i) Prefetch(plane, (first + i) * kLanes);
}

template <int kPixels, int kVectors>
[[gnu::noinline]] void MultiplyRun(const PixelProduct& p, Range pixels, int64_t lane,
                                   const Completer<kVectors>& complete) {
  // With narrower vectors, GCC would spill the sums.
  constexpr int kUnrolled = kVectorFloats < 8 ? 1 : 4;
  PanelOffsets<kVectors> panel(p.weights_plane, lane);
  const bool leads = p.leads && lane <= p.lanes.begin;
  const float* const residual = p.leads ? p.epilogue->residual : nullptr;
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += kPixels) {
    const uintptr_t source = Opaque(Address(p.source + pixel * kLanes));
    for (int64_t term = 0; leads && term < p.terms; term += kLanes)
      PrefetchPixels<kPixels>(FloatsAt(source + p.offsets[term]), 2 * kPixels);
    // Narrow tiles write slowly enough for the hardware's prefetcher.
    if constexpr (kVectorFloats == kLanes) {
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t plane = (lane / kLanes + v) * p.target_plane;
        PrefetchPixels<kPixels>(p.target + plane, pixel + kPixels);
        if (residual) PrefetchPixels<kPixels>(residual + plane, pixel);
      }
    }
    Floats sums[kPixels][kVectors] = {};
    const float* weights = p.weights + panel.first;
    const uintptr_t *offset = p.offsets, *const end = offset + p.terms;
    // Adds the k-th term from `weights` and `offset` on.
    const auto add = [&](int k) JB_INLINE_LAMBDA {
      weights = Opaque(weights);
      const uintptr_t at = Opaque(offset[k]);
      AddOuterProduct(sums, JB_AT(i, FloatsAt(source + at)[i * kLanes]),
                      JB_AT(v, weights + panel.Apart(v) + k * kLanes));
    };
    for (const uintptr_t* const last = offset + (p.terms & -kUnrolled); offset != last;
         offset = Opaque(offset + kUnrolled), weights += kUnrolled * kLanes) {
      JB_UNROLL
      for (int k = 0; k < kUnrolled; ++k) add(k);
    }
    for (; offset != end; offset = Opaque(offset + 1), weights += kLanes) add(0);
    Opaque(&complete)->template Complete<false>(pixel,
                                                sums);  // GCC would give it the loop's registers.
  }
}

}  // namespace

void Multiply(const PatchProduct& p) { p.dots ? MultiplyDots(p) : MultiplyVectors(p); }

void MultiplyAdjacent(const PixelProduct& p) {
  ForPanels(p.lanes, [&](int64_t lane, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    const Completer<kVectors> complete(p, lane, p.lanes);
    ForTileRuns<kVectors>(p.pixels, [&](Range pixels, auto tile) {
      MultiplyRun<decltype(tile)::value>(p, pixels, lane, complete);
    });
    FinishBlocks(p, {lane, lane + kVectors * kVectorFloats});
  });
}

}  // namespace jb::JB_ISA
