// Depthwise convolution and its kernel gradient, on one block of channels.
#include "nn/kernels/stencil.h"

namespace jb::JB_ISA {
namespace {

JB_INLINE bool IsLong(const Stencil& stencil) { return stencil.taps > stencil.float_sum_terms; }

template <class Tile>
JB_INLINE void AddProducts(const Tile& tile, const float* weights, Floats (&sums)[kTile]) {
  weights += tile.lane;
  if constexpr (Tile::kMayGroup) {
    if (tile.HasGroups()) {
      const int64_t step = tile.stencil.cols.tap_step;
      return tile.ForTapGroups([&](int64_t tap, auto group, auto each) JB_INLINE_LAMBDA {
        Floats own[decltype(group)::value];
        JB_UNROLL
        for (int k = 0; k < group.value; ++k) own[k] = Load(weights + (tap + k * step) * kLanes);
        each([&](int i, int k, Floats value) JB_INLINE_LAMBDA { sums[i] += own[k] * value; });
      });
    }
  }
  tile.ForTaps([&](int64_t tap, auto each) JB_INLINE_LAMBDA {
    const Floats weight = Load(weights + tap * kLanes);
    each([&](int i, const float* value) JB_INLINE_LAMBDA { sums[i] += weight * Load(value); });
  });
}

JB_INLINE Taps PartOf(Taps taps, const Steps& steps, int64_t first, int64_t most) {
  return {taps.first + first * steps.tap_step, taps.source + first * steps.source_step,
          Min(most, taps.count - first)};
}

// Sums a long window in parts, and totals those in f64.
template <class Tile>
JB_INLINE void AddLongProducts(const Tile& tile, const float* weights, Floats (&sums)[kTile]) {
  if (tile.rows.count == 0 || tile.cols.count == 0) return;
  const Stencil& s = tile.stencil;
  const int64_t cols = Min(tile.cols.count, s.float_sum_terms);
  const int64_t rows = Min(tile.rows.count, s.float_sum_terms / cols),
                slabs = s.float_sum_terms / cols / rows;
  double totals[kTile][kVectorFloats] = {};
  Tile part = tile;
  for (int64_t slab = 0; slab < tile.slabs.end; slab += slabs) {
    part.slabs = {slab, Min(slab + slabs, tile.slabs.end)};
    for (int64_t row = 0; row < tile.rows.count; row += rows) {
      part.rows = PartOf(tile.rows, s.rows, row, rows);
      for (int64_t col = 0; col < tile.cols.count; col += cols) {
        part.cols = PartOf(tile.cols, s.cols, col, cols);
        AddProducts(part, weights, sums);
        JB_UNROLL
        for (int i = 0; i < kTile; ++i) Drain(sums[i], totals[i]);
      }
    }
  }
  JB_UNROLL
  for (int i = 0; i < kTile; ++i) sums[i] = Rounded(totals[i]);
}

template <bool kLong>
void ConvolveTiles(const Stencil& stencil, const Band& band, const float* weights,
                   const Epilogue& epilogue, float* target) {
  const auto convolve = [=](const auto& tile) JB_INLINE_LAMBDA {
    Floats sums[kTile] = {};
    if constexpr (kLong) {
      AddLongProducts(tile, weights, sums);
    } else {
      AddProducts(tile, weights, sums);
    }
    FinishTile(tile, epilogue, sums, target);
  };
  if constexpr (kLong) {
    (stencil.cols.advance == 1 ? WalkTiles<1, decltype(convolve)>
                               : WalkTiles<0, decltype(convolve)>)(stencil, band, target, convolve);
  } else {
    ForTiles(stencil, band, target, convolve);
  }
}

// A row of the target under a window that is three adjacent columns wide.
struct SlidingRow {
  int64_t lines[3];         // Offsets of the window's rows that lie within the source.
  const float* weights[3];  // Theirs.
  int64_t target;
};

// Keeps the weights in registers and loads each source column once, adding it to all the sums that
// it is a term of.
template <int kRows, int kAdvance>
JB_INLINE void Slide(const Stencil& stencil, const Band& band, const SlidingRow& row, int lane,
                     const Epilogue& epilogue, float* target) {
  const Taps taps = stencil.phases->taps;
  const int64_t width = stencil.cols.source_extent * kLanes;
  const Finisher finish(epilogue, lane);
  const Mask own = FirstFloats(band.lanes - lane);
  Floats weights[3][kRows], column[kRows];
  uintptr_t lines[kRows];
  JB_UNROLL
  for (int r = 0; r < kRows; ++r) {
    lines[r] = Address(band.source) + (row.lines[r] + lane) * sizeof(float);
    JB_UNROLL
    for (int t = 0; t < 3; ++t) {
      weights[t][r] =
          Load(row.weights[r] + (taps.first + t * stencil.cols.tap_step) * kLanes + lane);
    }
  }
  int64_t at = (taps.source + band.cols.begin * kAdvance) * kLanes;
  const auto advance = [&]() JB_INLINE_LAMBDA {
    if (__builtin_expect(Within(at, width), true)) {
      JB_UNROLL
      for (int r = 0; r < kRows; ++r) column[r] = Load(FloatsAt(lines[r] + at * sizeof(float)));
    } else {
      JB_UNROLL
      for (int r = 0; r < kRows; ++r) column[r] = Floats{};
    }
    at += kLanes;
  };
  const auto add = [&](Floats sum, int tap) JB_INLINE_LAMBDA {
    JB_UNROLL
    for (int r = 0; r < kRows; ++r) sum += column[r] * weights[tap][r];
    return sum;
  };
  const auto start = [&]() JB_INLINE_LAMBDA { return add(-Floats{}, 0); };

  advance();
  Floats newer = start(), older = {};
  if (kAdvance == 1) {
    advance();
    older = add(newer, 1);
    newer = start();
  }
  uintptr_t ahead =
      lines[kRows - 1] + ((kAdvance - 1) * band.line_floats + at + kLeadFloats) * sizeof(float);
  const int64_t end = row.target + lane + band.cols.size() * kLanes;
  for (int64_t to = row.target + lane; to != end; to += kLanes) {
    JB_UNROLL
    for (int i = 0; i < kAdvance * kAdvance; ++i, ahead += kLineBytes)
      Prefetch<kSecondLevel>(ahead);
    Prefetch(target, to + kLeadFloats);
    if (kAdvance == 2) {
      advance();
      older = add(newer, 1);
    }
    advance();
    Store(target + to, Keep(own, finish(add(older, 2), to)));
    if (kAdvance == 1) older = add(newer, 1);
    newer = start();
  }
}

template <int kAdvance>
void ConvolveSliding(const Stencil& stencil, const Band& given, const float* weights,
                     const Epilogue& epilogue, float* target) {
  const Stencil s = stencil;
  const Slab slab = *given.slabs;
  Band band = given;
  for (int64_t row = given.rows.begin; row < given.rows.end; ++row) {
    const Taps taps = s.row_taps[row];
    if (taps.count < 2) {
      band.rows = {row, row + 1};
      ConvolveTiles<false>(stencil, Band(band), weights, epilogue, target);
      continue;
    }
    SlidingRow sliding{};
    sliding.target = (row * s.cols.extent + band.cols.begin) * kLanes;
    for (int k = 0; k < 3 && k < taps.count; ++k) {
      sliding.lines[k] = slab.source + (taps.source + k * s.rows.source_step) * band.line_floats;
      sliding.weights[k] =
          weights + (slab.tap + (taps.first + k * s.rows.tap_step) * s.cols.taps) * kLanes;
    }
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      if (taps.count == 3) {
        Slide<3, kAdvance>(s, band, sliding, lane, epilogue, target);
      } else {
        Slide<2, kAdvance>(s, band, sliding, lane, epilogue, target);
      }
    }
    ActivatePixels(epilogue.activation, target + sliding.target, band.cols.size(), band.lanes);
  }
}

[[gnu::noinline]] void DrainTaps(TapSums& taps) {
  for (int64_t at = taps.touched.begin * kLanes; at < taps.touched.end * kLanes;
       at += kVectorFloats) {
    Floats sum = Load(taps.sums + at);
    Drain(sum, taps.totals + at);
    Store(taps.sums + at, sum);
  }
  taps.additions = 0;
}

// A long window may lie mostly in padding, so that draining all its taps would take longer than
// summing the few that meet the source.
template <class Tile>
JB_INLINE void Touch(TapSums& taps, const Tile& tile) {
  const Steps &down = tile.stencil.rows, &across = tile.stencil.cols;
  const int64_t first = tile.rows.first * across.taps + tile.cols.first;
  const int64_t last = first + (tile.rows.count - 1) * down.tap_step * across.taps +
                       (tile.cols.count - 1) * across.tap_step;
  const Range own = {tile.band.slabs[0].tap + first,
                     tile.band.slabs[tile.slabs.end - 1].tap + last + 1};
  if (taps.additions == 0) taps.touched = own;
  taps.touched = {Min(taps.touched.begin, own.begin), Max(taps.touched.end, own.end)};
}

template <class Tile>
JB_INLINE void CorrelateTile(const Tile& tile, const float* dy, float* sums) {
  Floats factors[kTile];
  JB_UNROLL
  for (int i = 0; i < kTile; ++i) {
    factors[i] = i < tile.count ? Load(dy + tile.Offset(i)) : Floats{};
  }
  const auto add = [&](int64_t tap, Floats sum) JB_INLINE_LAMBDA {
    float* total = sums + tap * kLanes + tile.lane;
    Store(total, Load(total) + sum);
  };
  if constexpr (Tile::kMayGroup) {
    // A missing column's zero could meet an infinity.
    if (tile.HasGroups() && tile.count == kTile) {
      const int64_t step = tile.stencil.cols.tap_step;
      return tile.ForTapGroups([&](int64_t tap, auto group, auto each) JB_INLINE_LAMBDA {
        Floats own[decltype(group)::value] = {};
        each([&](int i, int k, Floats value) JB_INLINE_LAMBDA { own[k] += factors[i] * value; });
        JB_UNROLL
        for (int k = 0; k < group.value; ++k) add(tap + k * step, own[k]);
      });
    }
  }
  tile.ForTaps([&](int64_t tap, auto each) JB_INLINE_LAMBDA {
    Floats sum = {};
    each([&](int i, const float* value) JB_INLINE_LAMBDA { sum += factors[i] * Load(value); });
    add(tap, sum);
  });
}

}  // namespace

void ConvolveBand(const Stencil& stencil, const Band& band, const float* weights,
                  const Epilogue& epilogue, float* target) {
  const Steps& cols = stencil.cols;
  const bool slides = band.slab_count == 1 && stencil.rows.taps <= 3 && cols.step == 1 &&
                      stencil.phases->taps.count == 3 && cols.advance <= 2 && cols.source_step == 1;
  const auto convolve = !slides ? (IsLong(stencil) ? ConvolveTiles<true> : ConvolveTiles<false>)
                        : cols.advance == 1 ? ConvolveSliding<1>
                                            : ConvolveSliding<2>;
  convolve(stencil, band, weights, epilogue, target);
}

void CorrelateBand(const Stencil& stencil, const Band& band, const float* dy, TapSums& taps) {
  if (band.slab_count == 0) return;
  float* const sums = taps.sums;
  const int64_t most = stencil.float_sum_terms;
  const bool is_long = IsLong(stencil);
  ForTiles(stencil, band, dy, [=, &taps](const auto& tile) JB_INLINE_LAMBDA {
    if (tile.rows.count == 0 || tile.cols.count == 0) return;
    if (tile.lane == 0) {
      if (taps.additions == most) DrainTaps(taps);
      if (is_long) Touch(taps, tile);
      ++taps.additions;
    }
    CorrelateTile(tile, dy, sums);
  });
}

}  // namespace jb::JB_ISA
