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
      const Floats value = Load(address);
      maxima[i] = value != value ? value : AtLeast(maxima[i], value);
    });
  });
}

// Adds the gradient of one window at the element that lax chooses: in row-major order, with padding
// as -inf, the next element takes over unless the chosen one is at least as large.
template <class Sum>
[[gnu::noinline]] void RouteByScan(const Stencil& s, const Band& band, int64_t row, int64_t col,
                                   int64_t lane, Floats gradient, Sum* dx) {
  const Taps rows = s.row_taps[row], cols = TapsAt(s.cols, *s.phases, col, 1);
  // Anything takes over from NaN. An offset of -1 is padding.
  Floats chosen = Splat(__builtin_nanf(""));
  Vector<int64_t, 2 * kVectorBytes> offsets = {};
  const auto offer = [&](Floats next, int64_t offset) JB_INLINE_LAMBDA {
    const Mask stays = chosen >= next;
    const auto wide = __builtin_convertvector(stays, decltype(offsets));
    chosen = stays ? chosen : next;
    offsets = (offsets & wide) | (offset & ~wide);
  };
  // Any number of padding elements in a row do what one does.
  int64_t next_tap = 0;
  if (cols.count == 0) return;
  Tile<0>{s, band, {0, band.slab_count}, rows, cols, row, col, 1, lane}.ForLines(
      [&](int64_t line, int64_t tap) {
        if (tap > next_tap) offer(Splat(-kInfinity), -1);
        for (int64_t k = 0; k < cols.count; ++k) {
          const int64_t offset = line + (cols.source + k * s.cols.source_step) * kLanes;
          offer(Load(band.source + offset), offset);
        }
        next_tap = tap + cols.count;
      });
  if (next_tap < s.taps) offer(Splat(-kInfinity), -1);
  for (int i = 0; i < kVectorFloats; ++i) {
    if (offsets[i] >= 0) dx[offsets[i] + i] += gradient[i];
  }
}

JB_INLINE void Add(Floats value, float* sums) { AddTo(sums, value); }
JB_INLINE void Add(Floats value, double* totals) { Drain(value, totals); }

template <class Tile, class Sum>
JB_INLINE void RouteTile(const Tile& tile, const float* dy, Sum* dx) {
  Floats maxima[kTile], unclaimed[kTile];
  FindMaxima(tile, maxima);
  const Mask channels = FirstFloats(tile.band.lanes - tile.lane);
  // Where a window's maximum is above -inf, and not NaN, the scan ends at its first one.
  Mask ordinary = ~Mask{};
  JB_UNROLL
  for (int i = 0; i < kTile; ++i) {
    if (i < tile.count) ordinary &= maxima[i] > -kInfinity;
  }
  const auto gradient = [&](int i)
                            JB_INLINE_LAMBDA { return Keep(channels, Load(dy + tile.Offset(i))); };
  if (__builtin_expect(Any(channels & ~ordinary), false)) {
    for (int i = 0; i < tile.count; ++i)
      RouteByScan(tile.stencil, tile.band, tile.row, tile.col + i, tile.lane, gradient(i), dx);
    return;
  }
  JB_UNROLL
  for (int i = 0; i < kTile; ++i) unclaimed[i] = i < tile.count ? gradient(i) : Floats{};
  tile.ForTaps([&](int64_t, auto each) JB_INLINE_LAMBDA {
    each([&](int i, const float* address) JB_INLINE_LAMBDA {
      const Mask smaller = Load(address) != maxima[i];
      Add(Keep(~smaller, unclaimed[i]), dx + (address - tile.band.source));
      unclaimed[i] = Keep(smaller, unclaimed[i]);
    });
  });
}

}  // namespace

void MaximizeBand(const Stencil& stencil, const Band& band, const Epilogue& epilogue,
                  float* target) {
  ForTiles(stencil, band, target, [=](const auto& tile) JB_INLINE_LAMBDA {
    Floats maxima[kTile];
    FindMaxima(tile, maxima);
    FinishTile(tile, epilogue, maxima, target);
  });
}

void RouteBand(const Stencil& stencil, const Band& band, const float* dy, float* dx) {
  ForTiles(stencil, band, dy, [=](const auto& tile) JB_INLINE_LAMBDA { RouteTile(tile, dy, dx); });
}

void RouteBandToTotals(const Stencil& stencil, const Band& band, const float* dy, double* dx) {
  WalkTiles<0>(stencil, band, dy,
               [=](const auto& tile) JB_INLINE_LAMBDA { RouteTile(tile, dy, dx); });
}

}  // namespace jb::JB_ISA
