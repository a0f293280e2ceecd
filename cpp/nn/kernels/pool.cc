// Max pooling and its gradient, on one block of channels.
#include "nn/kernels/stencil.h"

namespace jb::JB_ISA {
namespace {

// NaN wins, as in lax.max.
template <class Tile>
JB_INLINE void FindMaxima(const Tile& tile, Floats (&maxima)[kTile]) {
  JB_UNROLL
  for (int i = 0; i < kTile; ++i) maxima[i] = Splat(-kInfinity);
  tile.ForTaps([&](int64_t, auto each) JB_INLINE_LAMBDA {
    each([&](int i, const float* address) JB_INLINE_LAMBDA {
      const Floats value = Load(address), larger = value > maxima[i] ? value : maxima[i];
      maxima[i] = value != value ? value : larger;
    });
  });
}

// Adds the gradient of one window at the element that lax chooses: in row-major order, with padding
// as -inf, the next element takes over unless the chosen one is at least as large.
template <class Sum>
[[gnu::noinline]] void RouteByScan(const Stencil& s, const float* source, int64_t row, int64_t col,
                                   int64_t lane, Floats gradient, Sum* dx) {
  const Taps rows = s.row_taps[row], cols = TapsAt(s.cols, *s.phases, col, 1);
  if (cols.count == 0) return;
  const auto offset = [&](int64_t r, int64_t c) JB_INLINE_LAMBDA {
    const int64_t line = (rows.source + r * s.rows.source_step) * s.cols.source_extent;
    return (line + cols.source + c * s.cols.source_step) * kLanes + lane;
  };
  // Anything takes over from NaN. A row of -1 is padding.
  Floats chosen = Splat(__builtin_nanf(""));
  Mask chosen_row = Mask{} - 1, chosen_col = {};
  const auto offer = [&](Floats next, int32_t r, int32_t c) JB_INLINE_LAMBDA {
    const Mask stays = chosen >= next;
    chosen = stays ? chosen : next;
    chosen_row = stays ? chosen_row : Mask{} + r;
    chosen_col = stays ? chosen_col : Mask{} + c;
  };
  // Any number of padding elements in a row do what one does.
  const auto pad_if = [&](bool padded) JB_INLINE_LAMBDA {
    if (padded) offer(Splat(-kInfinity), -1, 0);
  };
  pad_if(rows.first > 0);
  for (int64_t r = 0; r < rows.count; ++r) {
    pad_if(cols.first > 0);
    for (int64_t c = 0; c < cols.count; ++c) offer(Load(source + offset(r, c)), r, c);
    pad_if(cols.first + cols.count < s.cols.taps);
  }
  pad_if(rows.first + rows.count < s.rows.taps);
  for (int i = 0; i < kVectorFloats; ++i) {
    if (chosen_row[i] >= 0) dx[offset(chosen_row[i], chosen_col[i]) + i] += gradient[i];
  }
}

template <class Tile, class Sum>
JB_INLINE void RouteTileByScan(const Tile& tile, Mask own, const float* dy, Sum* dx) {
  for (int i = 0; i < tile.count; ++i) {
    RouteByScan(tile.stencil, tile.source, tile.row, tile.col + i, tile.lane,
                Keep(own, Load(dy + tile.Offset(i))), dx);
  }
}

}  // namespace

void MaximizeBand(const Stencil& stencil, const Band& band, float* target) {
  const int64_t lanes = band.lanes;
  ForTiles(stencil, band, target, [=](const auto& tile) JB_INLINE_LAMBDA {
    Floats maxima[kTile];
    FindMaxima(tile, maxima);
    const Mask own = FirstFloats(lanes - tile.lane);
    JB_UNROLL
    for (int i = 0; i < kTile; ++i) {
      if (i < tile.count) Store(target + tile.Offset(i), Keep(own, maxima[i]));
    }
  });
}

void RouteBand(const Stencil& stencil, const Band& band, const float* dy, float* dx) {
  const int64_t lanes = band.lanes;
  ForTiles(stencil, band, dy, [=](const auto& tile) JB_INLINE_LAMBDA {
    Floats maxima[kTile], unclaimed[kTile];
    FindMaxima(tile, maxima);
    const Mask own = FirstFloats(lanes - tile.lane);
    // Where a window's maximum is above -inf, and not NaN, the scan ends at its first one.
    Mask ordinary = ~Mask{};
    JB_UNROLL
    for (int i = 0; i < kTile; ++i) {
      if (i < tile.count) ordinary &= maxima[i] > -kInfinity;
    }
    if (__builtin_expect(Any(own & ~ordinary), false)) return RouteTileByScan(tile, own, dy, dx);
    JB_UNROLL
    for (int i = 0; i < kTile; ++i) {
      unclaimed[i] = i < tile.count ? Keep(own, Load(dy + tile.Offset(i))) : Floats{};
    }
    tile.ForTaps([&](int64_t, auto each) JB_INLINE_LAMBDA {
      each([&](int i, const float* address) JB_INLINE_LAMBDA {
        const Mask smaller = Load(address) != maxima[i];
        float* to = dx + (address - tile.source);
        Store(to, Load(to) + Keep(~smaller, unclaimed[i]));
        unclaimed[i] = Keep(smaller, unclaimed[i]);
      });
    });
  });
}

void RouteBandToTotals(const Stencil& stencil, const Band& band, const float* dy, double* dx) {
  WalkTiles<0>(stencil, band, dy, [&](const auto& tile) JB_INLINE_LAMBDA {
    RouteTileByScan(tile, FirstFloats(band.lanes - tile.lane), dy, dx);
  });
}

}  // namespace jb::JB_ISA
