// Depthwise convolution and its kernel gradient, on one block of channels.
#include "nn/kernels/stencil.h"

namespace jb::JB_ISA {
namespace {

JB_INLINE bool IsLong(const Stencil& stencil) {
  return stencil.rows.taps * stencil.cols.taps > stencil.float_sum_terms;
}

template <bool kLong>
void ConvolveTiles(const Stencil& stencil, const Band& band, const float* weights,
                   const Epilogue& epilogue, float* target) {
  const int64_t lanes = band.lanes;
  const float* bias = epilogue.bias;
  const Activation activation = epilogue.activation;
  ForTiles(stencil, band, target, [=](const auto& tile) JB_INLINE_LAMBDA {
    Floats sums[kTile];
    JB_UNROLL
    for (int i = 0; i < kTile; ++i) sums[i] = Load(bias + tile.lane);
    double totals[kLong ? kTile : 1][kVectorFloats] = {};
    const auto drain = [&]() JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int i = 0; i < kTile; ++i) Drain(sums[i], totals[kLong ? i : 0]);
    };
    int64_t terms = 0;
    tile.ForTaps([&](int64_t tap, auto each) JB_INLINE_LAMBDA {
      if (kLong && terms++ == tile.stencil.float_sum_terms) drain(), terms = 1;
      const Floats weight = Load(weights + tap * kLanes + tile.lane);
      each([&](int i, const float* value) JB_INLINE_LAMBDA { sums[i] += weight * Load(value); });
    });
    if constexpr (kLong) {
      drain();
      JB_UNROLL
      for (int i = 0; i < kTile; ++i) sums[i] = Rounded(totals[i]);
    }
    const Clamp clamp(activation);
    const Mask own = FirstFloats(lanes - tile.lane);
    JB_UNROLL
    for (int i = 0; i < kTile; ++i) {
      if (i < tile.count) Store(target + tile.Offset(i), Keep(own, clamp(sums[i])));
    }
  });
}

// One vector of a row of the target under a window that is three adjacent columns wide.
struct SlidingRow {
  const float *lines[3], *weights[3];  // Of the window's rows that lie within the source.
  float* target;
  int64_t source_ahead;  // From the last line.
};

// Keeps the weights in registers and loads each source column once, adding it to all the sums that
// it is a term of.
template <int kRows, int kAdvance>
JB_INLINE void Slide(const Stencil& stencil, const SlidingRow& row, int lane, Floats bias,
                     Clamp clamp, Mask own) {
  const Taps taps = stencil.phases->taps;
  const int64_t width = stencil.cols.source_extent * kLanes;
  Floats weights[3][kRows], column[kRows];
  const float* lines[kRows];
  JB_UNROLL
  for (int r = 0; r < kRows; ++r) {
    lines[r] = row.lines[r] + lane;
    JB_UNROLL
    for (int t = 0; t < 3; ++t) {
      weights[t][r] =
          Load(row.weights[r] + (taps.first + t * stencil.cols.tap_step) * kLanes + lane);
    }
  }
  int64_t at = taps.source * kLanes;
  const auto advance = [&]() JB_INLINE_LAMBDA {
    if (__builtin_expect(Within(at, width), true)) {
      JB_UNROLL
      for (int r = 0; r < kRows; ++r) column[r] = Load(lines[r] + at);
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

  advance();
  Floats newer = add(bias, 0), older = {};
  if (kAdvance == 1) {
    advance();
    older = add(newer, 1);
    newer = add(bias, 0);
  }
  int64_t ahead = row.source_ahead;
  float* const end = row.target + stencil.cols.extent * kLanes;
  for (float* to = row.target; to != end; to += kLanes) {
    JB_UNROLL
    for (int i = 0; i < kAdvance * kAdvance; ++i, ahead += kLanes) {
      Prefetch<kSecondLevel>(lines[kRows - 1], ahead);
    }
    Prefetch(to, kLeadFloats);
    if (kAdvance == 2) {
      advance();
      older = add(newer, 1);
    }
    advance();
    Store(to + lane, Keep(own, clamp(add(older, 2))));
    if (kAdvance == 1) older = add(newer, 1);
    newer = add(bias, 0);
  }
}

template <int kAdvance>
void ConvolveSliding(const Stencil& stencil, const Band& band, const float* weights,
                     const Epilogue& epilogue, float* target) {
  const Stencil s = stencil;
  const Clamp clamp(epilogue.activation);
  const int64_t line_floats = s.cols.source_extent * kLanes;
  for (int64_t row = band.rows.begin; row < band.rows.end; ++row) {
    const Taps taps = s.row_taps[row];
    if (taps.count < 2) {
      ConvolveTiles<false>(stencil, {band.source, {row, row + 1}, band.lanes}, weights, epilogue,
                           target);
      continue;
    }
    SlidingRow sliding{};
    sliding.target = target + row * s.cols.extent * kLanes;
    sliding.source_ahead = (kAdvance - 1) * line_floats + kLeadFloats;
    for (int k = 0; k < 3 && k < taps.count; ++k) {
      sliding.lines[k] = band.source + (taps.source + k * s.rows.source_step) * line_floats;
      sliding.weights[k] = weights + (taps.first + k * s.rows.tap_step) * s.cols.taps * kLanes;
    }
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      const Mask own = FirstFloats(band.lanes - lane);
      if (taps.count == 3) {
        Slide<3, kAdvance>(s, sliding, lane, Load(epilogue.bias + lane), clamp, own);
      } else {
        Slide<2, kAdvance>(s, sliding, lane, Load(epilogue.bias + lane), clamp, own);
      }
    }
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
  taps.drained = true;
}

// A long window may lie mostly in padding, so that draining all its taps would take longer than
// summing the few that meet the source.
JB_INLINE void Touch(TapSums& taps, int64_t row_length, Taps rows, Taps cols) {
  const int64_t begin = rows.first * row_length + cols.first;
  const int64_t end = begin + (rows.count - 1) * row_length + cols.count;
  if (taps.additions == 0) taps.touched = {begin, end};
  taps.touched = {Min(taps.touched.begin, begin), Max(taps.touched.end, end)};
}

template <class Tile>
JB_INLINE void CorrelateTile(const Tile& tile, const float* dy, float* sums) {
  Floats factors[kTile];
  JB_UNROLL
  for (int i = 0; i < kTile; ++i) {
    factors[i] = i < tile.count ? Load(dy + tile.Offset(i)) : Floats{};
  }
  tile.ForTaps([&](int64_t tap, auto each) JB_INLINE_LAMBDA {
    Floats sum = {};
    each([&](int i, const float* value) JB_INLINE_LAMBDA { sum += factors[i] * Load(value); });
    float* total = sums + tap * kLanes + tile.lane;
    Store(total, Load(total) + sum);
  });
}

}  // namespace

void ConvolveBand(const Stencil& stencil, const Band& band, const float* weights,
                  const Epilogue& epilogue, float* target) {
  const StencilAxis& cols = stencil.cols;
  const bool slides = stencil.rows.taps <= 3 && cols.taps == 3 && cols.step == 1 &&
                      cols.advance <= 2 && cols.source_step == 1;
  const auto convolve = !slides ? (IsLong(stencil) ? ConvolveTiles<true> : ConvolveTiles<false>)
                        : cols.advance == 1 ? ConvolveSliding<1>
                                            : ConvolveSliding<2>;
  convolve(stencil, band, weights, epilogue, target);
}

void CorrelateBand(const Stencil& stencil, const Band& band, const float* dy, TapSums& taps) {
  float* const sums = taps.sums;
  const int64_t row_tiles = CeilDiv(stencil.cols.extent, kTile), most = stencil.float_sum_terms;
  const bool is_long = IsLong(stencil);
  if (is_long || row_tiles > most || stencil.cols.advance > stencil.cols.source_extent) {
    return ForTiles(stencil, band, dy, [=, &taps](const auto& tile) JB_INLINE_LAMBDA {
      if (tile.rows.count == 0 || tile.cols.count == 0) return;
      if (tile.lane == 0) {
        if (taps.additions == most) DrainTaps(taps);
        if (is_long) Touch(taps, tile.stencil.cols.taps, tile.rows, tile.cols);
        ++taps.additions;
      }
      CorrelateTile(tile, dy, sums);
    });
  }
  // Counting whole rows keeps that bookkeeping out of the usual layers' inner loop.
  for (int64_t row = band.rows.begin, rows; row < band.rows.end; row += rows) {
    if (taps.additions + row_tiles > most) DrainTaps(taps);
    rows = Min(band.rows.end - row, (most - taps.additions) / row_tiles);
    taps.additions += rows * row_tiles;
    ForTiles(stencil, {band.source, {row, row + rows}, band.lanes}, dy,
             [=](const auto& tile) JB_INLINE_LAMBDA { CorrelateTile(tile, dy, sums); });
  }
}

}  // namespace jb::JB_ISA
