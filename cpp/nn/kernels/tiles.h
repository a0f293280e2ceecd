// Patches or adjacent pixels times packed weights, in register tiles, for any kind of term.
#pragma once

#include "nn/kernels/completer.h"

namespace jb::JB_ISA {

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

template <class Kind, Number kType, int kPixels, int kVectors>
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
        AddOuterProduct<Kind>(sums, JB_AT(i, FloatsAt(sources[i] + at) + k),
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
      if constexpr (kLaneTerms > 0) {
        for (; left >= kLaneTerms; left -= kLaneTerms) {
          AddLaneTerms<Kind>(sums, JB_AT(i, FloatsAt(sources[i] + at)),
                             JB_AT(v, FloatsAt(first) + offsets.apart[v]));
          first = Opaque(first + kLaneTerms * kLanes * sizeof(float)),
          at = Opaque(at + kLaneTerms * sizeof(float));
        }
      }
      for (const uintptr_t last = at + left * sizeof(float); at != last;
           at = Opaque(at + sizeof(float))) {
        add(0);
        first = Opaque(first + kLanes * sizeof(float));
      }
    }
    // GCC would give it the loop's registers.
    Opaque(&complete)->template Complete<true, kType>(pixel, sums);
  }
}

template <class Kind, Number kType = Number::kF32>
void MultiplyVectors(const PatchProduct& p) {
  ForPanels(p.lanes, [&](int64_t lane, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    const int64_t end = lane + kVectors * kVectorFloats;
    const int64_t next = end < p.lanes.end ? end / kLanes * p.weights_plane : p.next_weights;
    const uint32_t sharing = Max(CeilDiv(p.pixels, TileScalars(kVectors)) / kPanelPlanes, 1);
    Panel panel = {lane, Address(p.weights) + next * sizeof(float), 0,
                   (uint32_t{kLanes} + sharing - 1) / sharing};
    ForTileRuns<kVectors>(p.pixels, [&](Range pixels, auto tile) {
      MultiplyTiles<Kind, kType, decltype(tile)::value, kVectors>(p, pixels, panel);
    });
    FinishBlocks(p, {lane, end});
  });
}

// ---- Adjacent pixels. One address serves a whole tile, and one loop all its terms.

template <int kPixels, Number kType = Number::kF32>
JB_INLINE void PrefetchPixels(const float* image, int64_t plane, int64_t first) {
  const float* const start = Advanced(image, plane + first * kLanes, kType);
  constexpr int kLines = CeilDiv(kPixels * WidthOf(kType), sizeof(float));
  JB_UNROLL
  for (int i = 0; i < kLines; ++i) Prefetch(start, i * kLanes);
}

// With narrower vectors, GCC would spill the sums.
inline constexpr int kUnrolled = kVectorFloats < 8 ? 1 : 4;

// The weights that a panel's tiles prefetch between them, so many bytes with each few terms.
struct NextPanel {
  uintptr_t next, step;
};

template <class Kind, Number kType, int kPixels, int kVectors>
[[gnu::noinline]] void MultiplyRun(const PixelProduct& p, Range pixels, int64_t lane,
                                   const Completer<kVectors>& complete, NextPanel& upcoming) {
  constexpr int kLines = CeilDiv(kPixels * Kind::kOfBlock, kLanes);
  PanelOffsets<kVectors> panel(p.weights_plane, lane);
  const uintptr_t step = upcoming.step;
  const bool leads = p.leads && !step && lane <= p.lanes.begin;
  const float* const residual = p.leads && p.epilogue ? p.epilogue->residual : nullptr;
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += kPixels) {
    const uintptr_t source = Opaque(Address(p.source + pixel * Kind::kOfBlock));
    for (int64_t term = 0; leads && term < p.terms; term += Kind::kOfBlock)
      PrefetchPixels<kLines>(FloatsAt(source + p.offsets[term]), 0, 2 * kLines);
    // Narrow tiles write slowly enough for the hardware's prefetcher.
    if constexpr (kVectorFloats == kLanes) {
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t plane = (lane / kLanes + v) * p.target_plane;
        PrefetchPixels<kPixels, kType>(p.target, plane, pixel + kPixels);
        if (residual) PrefetchPixels<kPixels, kType>(residual, plane, pixel);
      }
    }
    Floats sums[kPixels][kVectors] = {};
    const float* weights = p.weights + panel.first;
    const uintptr_t *offset = p.offsets, *const end = offset + p.terms;
    // Adds the k-th term from `weights` and `offset` on.
    const auto add = [&](int k) JB_INLINE_LAMBDA {
      weights = Opaque(weights);
      const uintptr_t at = Opaque(offset[k]);
      AddOuterProduct<Kind>(sums, JB_AT(i, FloatsAt(source + at) + i * Kind::kOfBlock),
                            JB_AT(v, weights + panel.Apart(v) + k * kLanes));
    };
    uintptr_t next = upcoming.next;
    if constexpr (kLaneTerms > 0) {
      for (const uintptr_t* const last = offset + (p.are_in_order ? p.terms & -kLaneTerms : 0);
           offset != last; offset += kLaneTerms, weights = Opaque(weights + kLaneTerms * kLanes)) {
        Prefetch<kSecondLevel>(next), next += kLaneTerms * step;
        const float* const first = Opaque(FloatsAt(source + *offset));
        AddLaneTerms<Kind>(sums, JB_AT(i, first + i * Kind::kOfBlock),
                           JB_AT(v, weights + panel.apart[v]));
      }
    }
    for (const uintptr_t* const last = offset + ((end - offset) & -kUnrolled); offset != last;
         offset = Opaque(offset + kUnrolled), weights += kUnrolled * kLanes) {
      if (step) {
        JB_UNROLL
        for (int v = 0; v < kVectors; v += kBlockVectors)
          Prefetch<kSecondLevel>(FloatsAt(next), panel.Apart(v));
        next += step;
        // Each four terms of a block take two of its lines for the next tiles.
        const uintptr_t ahead =
            source + *offset + (*offset & (Kind::kOfBlock - 4) * sizeof(float)) * 7;
        Prefetch<kSecondLevel>(ahead + 2 * kLines * kLineBytes);
        Prefetch<kSecondLevel>(ahead + (2 * kLines + 1) * kLineBytes);
      }
      JB_UNROLL
      for (int k = 0; k < kUnrolled; ++k) add(k);
    }
    upcoming.next = next;
    for (; offset != end; offset = Opaque(offset + 1), weights += kLanes) add(0);
    // GCC would give it the loop's registers.
    Opaque(&complete)->template Complete<false, kType>(pixel, sums);
  }
}

template <class Kind, Number kType = Number::kF32>
void MultiplyPixels(const PixelProduct& p) {
  ForPanels(p.lanes, [&](int64_t lane, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    const Completer<kVectors> complete(p, lane, p.lanes);
    NextPanel upcoming = {Address(p.weights), 0};
    if (p.next_weights) {
      const int64_t end = lane + kVectors * kVectorFloats;
      const uint32_t tiles = CeilDiv(p.pixels, TileScalars(kVectors));
      const int64_t next = end < p.lanes.end ? Blocks(end) * p.weights_plane : p.next_weights;
      upcoming = {Address(p.weights) + next * sizeof(float),
                  uintptr_t(Min((kUnrolled * kLineBytes + tiles - 1) / tiles, kLineBytes))};
    }
    ForTileRuns<kVectors>(p.pixels, [&](Range pixels, auto tile) {
      MultiplyRun<Kind, kType, decltype(tile)::value>(p, pixels, lane, complete, upcoming);
    });
    FinishBlocks(p, {lane, lane + kVectors * kVectorFloats});
  });
}

}  // namespace jb::JB_ISA
