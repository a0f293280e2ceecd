// Walks the windows over one block of channels in register tiles.
#pragma once

#include "nn/kernels/block.h"

namespace jb::JB_ISA {

// Columns in a tile. Image networks' widths are mostly multiples of 7.
inline constexpr int kTile = 7;

// One vector of each of up to kTile columns of the target. kAdvance is the columns' advance, or 0.
template <int kAdvance>
struct Tile {
  const Stencil& stencil;
  const float* source;
  Taps rows, cols;
  int64_t row, col, count, lane;  // `col` is the first column's.

  JB_INLINE int64_t Offset(int i) const {
    return (row * stencil.cols.extent + col + i * stencil.cols.step) * kLanes + lane;
  }

  // For each tap calls visit(tap, each), where each(f) calls f(i, address) for the columns whose
  // tap lies within the source.
  template <class Visit>
  JB_INLINE void ForTaps(Visit visit) const {
    const StencilAxis &down = stencil.rows, &across = stencil.cols;
    const int64_t step = kAdvance ? kAdvance : across.advance, width = across.source_extent;
    if (cols.count == 0) return;
    const int64_t end = cols.source + cols.count * across.source_step;
    int64_t line_start = rows.source * width * kLanes + lane;
    int64_t first_tap = rows.first * across.taps + cols.first;
    for (int64_t left = rows.count; left > 0; --left) {
      const float* line = source + line_start;
      int64_t tap = first_tap, at = cols.source;
      do {
        visit(tap, [&](auto f) JB_INLINE_LAMBDA {
          // Most tiles overhang the source by their first or last column at most.
          if (count == kTile && at + step >= 0 && at + (kTile - 2) * step < width) {
            const float* second = line + (at + step) * kLanes;
            if (at >= 0) f(0, second - step * kLanes);
            JB_UNROLL
            for (int i = 1; i < kTile - 1; ++i) f(i, second + (i - 1) * step * kLanes);
            if (at + (kTile - 1) * step < width) f(kTile - 1, second + (kTile - 2) * step * kLanes);
          } else {
            JB_UNROLL
            for (int i = 0; i < kTile; ++i) {
              if (i < count && Within(at + i * step, width)) f(i, line + (at + i * step) * kLanes);
            }
          }
        });
        tap += across.tap_step;
      } while ((at += across.source_step) != end);
      line_start += down.source_step * width * kLanes;
      first_tap += down.tap_step * across.taps;
    }
  }
};

template <int kAdvance, class Body>
[[gnu::noinline]] void WalkTiles(const Stencil& stencil, const Band& band, const float* target,
                                 Body body) {
  const Stencil s = stencil;
  const int64_t width = s.cols.extent, source_width = s.cols.source_extent;
  const int64_t row_lines = CeilDiv(s.rows.source_extent * source_width, s.rows.extent);
  const int64_t lines = Min(CeilDiv(row_lines * kTile, width), 4 * kTile);
  // Between columns that lie further apart than the source is wide, taps would meet nothing.
  const int64_t widest = kAdvance == 0 && s.cols.advance > source_width ? 1 : kTile;
  for (int64_t row = band.rows.begin; row < band.rows.end; ++row) {
    int64_t source_ahead =
        (row * row_lines + (s.rows.taps - 1) * source_width) * kLanes + kLeadFloats;
    int64_t target_ahead = row * width * kLanes + kLeadFloats;
    const Taps rows = s.row_taps[row];
    for (int64_t which = 0; which < s.phase_count; ++which) {
      const Phase phase = s.phases[which];
      for (int64_t j = 0; j < phase.count; j += widest) {
        for (int64_t i = 0; i < lines; ++i, source_ahead += kLanes) {
          Prefetch<kSecondLevel>(band.source, source_ahead);
        }
        for (int i = 0; i < kTile; ++i, target_ahead += kLanes) Prefetch(target, target_ahead);
        const int64_t count = Min(widest, phase.count - j), col = phase.first + j * s.cols.step;
        const Taps cols = TapsAt(s.cols, phase, j, count);
        for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
          body(Tile<kAdvance>{s, band.source, rows, cols, row, col, count, lane});
        }
      }
    }
  }
}

// Calls body(tile) across the band, and prefetches the source and `target` as it goes.
template <class Body>
JB_INLINE void ForTiles(const Stencil& stencil, const Band& band, const float* target, Body body) {
  if (stencil.cols.advance == 1) return WalkTiles<1>(stencil, band, target, body);
  if (stencil.cols.advance == 2) return WalkTiles<2>(stencil, band, target, body);
  WalkTiles<0>(stencil, band, target, body);
}

}  // namespace jb::JB_ISA
