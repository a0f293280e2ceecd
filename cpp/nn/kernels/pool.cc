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

// Adds each gradient at its window's first maximum.
void RouteBand(const Stencil& stencil, const Band& band, const float* dy, float* dx) {
  const int64_t lanes = band.lanes;
  ForTiles(stencil, band, dy, [=](const auto& tile) JB_INLINE_LAMBDA {
    Floats maxima[kTile], unclaimed[kTile];
    FindMaxima(tile, maxima);
    const Mask own = FirstFloats(lanes - tile.lane);
    JB_UNROLL
    for (int i = 0; i < kTile; ++i) {
      unclaimed[i] = i < tile.count ? Keep(own, Load(dy + tile.Offset(i))) : Floats{};
    }
    tile.ForTaps([&](int64_t, auto each) JB_INLINE_LAMBDA {
      each([&](int i, const float* address) JB_INLINE_LAMBDA {
        const Mask smaller = (Load(address) != maxima[i]) & (Load(address) == Load(address));
        float* to = dx + (address - tile.source);
        Store(to, Load(to) + Keep(~smaller, unclaimed[i]));
        unclaimed[i] = Keep(smaller, unclaimed[i]);
      });
    });
  });
}

}  // namespace jb::JB_ISA
