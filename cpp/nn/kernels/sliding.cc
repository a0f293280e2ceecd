// Depthwise windows of up to three rows by three adjacent columns, with the weights in registers.
#include "nn/kernels/stencil.h"
#include "nn/kernels/typed.h"

namespace jb::JB_ISA {
namespace {

struct SlidingRow {
  int64_t lines[3];         // Offsets of the window's rows that lie within the source.
  const float* weights[3];  // Theirs.
  int64_t target;
};

// Loads each source column once, adding it to all the sums that it is a term of.
template <int kRows, int kAdvance, Number kFrom, Number kTo>
JB_INLINE void Slide(const Stencil& stencil, const Band& band, const SlidingRow& row, int lane,
                     const Epilogue& epilogue, float* target) {
  constexpr int kWidth = WidthOf(kFrom);
  const bool has_bf16 = epilogue.has_bf16;
  const Finisher finish(epilogue, lane);
  const Taps taps = stencil.phases->taps;
  const int64_t width = stencil.cols.source_extent * kLanes;
  const Mask channels = FirstFloats(band.lanes - lane);
  Floats weights[3][kRows], column[kRows];
  uintptr_t lines[kRows];
  JB_UNROLL
  for (int r = 0; r < kRows; ++r) {
    lines[r] = Address(band.source) + (row.lines[r] + lane) * kWidth;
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
      for (int r = 0; r < kRows; ++r) column[r] = LoadFloats<kFrom>(FloatsAt(lines[r]), at);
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
      lines[kRows - 1] + ((kAdvance - 1) * band.line_floats + at + kLeadFloats) * kWidth;
  const int64_t end = row.target + lane + band.cols.size() * kLanes;
  for (int64_t to = row.target + lane; to != end; to += kLanes) {
    JB_UNROLL
    for (int i = 0; i < kAdvance * kAdvance; ++i, ahead += kLanes * kWidth)
      Prefetch<kSecondLevel>(ahead);
    Prefetch(Advanced(target, to, kTo), kLeadFloats);
    if (kAdvance == 2) {
      advance();
      older = add(newer, 1);
    }
    advance();
    StoreFloats<kTo>(target, to, Keep(channels, finish(add(older, 2), to)), has_bf16);
    if (kAdvance == 1) older = add(newer, 1);
    newer = start();
  }
}

template <int kAdvance, Number kFrom, Number kTo>
[[gnu::noinline]] void SlideRows(const Stencil& stencil, const Band& given_band,
                                 const float* weights, const Epilogue& epilogue, float* target) {
  const Stencil s = stencil;
  const Band band = given_band;
  const Slab slab = *band.slabs;
  for (int64_t row = band.rows.begin; row < band.rows.end; ++row) {
    const Taps taps = s.row_taps[row];
    if (taps.count < 2) {  // Narrow images have no such rows.
      Band one = band;
      one.rows = {row, row + 1};
      ConvolveTiles(stencil, one, weights, epilogue, target);
      continue;
    }
    SlidingRow sliding{};
    sliding.target = (row * s.cols.room + band.cols.begin) * kLanes;
    for (int k = 0; k < 3 && k < taps.count; ++k) {
      sliding.lines[k] = slab.source + (taps.source + k * s.rows.source_step) * band.line_floats;
      sliding.weights[k] =
          weights + (slab.tap + (taps.first + k * s.rows.tap_step) * s.cols.taps) * kLanes;
    }
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      if (taps.count == 3) Slide<3, kAdvance, kFrom, kTo>(s, band, sliding, lane, epilogue, target);
      if (taps.count == 2) Slide<2, kAdvance, kFrom, kTo>(s, band, sliding, lane, epilogue, target);
    }
    FinishPixels(epilogue, {0, sliding.target, band.cols.size(), band.lanes}, target);
  }
}

}  // namespace

void ConvolveBand(const Stencil& stencil, const Band& band, const float* weights,
                  const Epilogue& epilogue, float* target) {
  const Steps& cols = stencil.cols;
  const bool slides = band.slab_count == 1 && stencil.rows.taps <= 3 && cols.step == 1 &&
                      stencil.phases->taps.count == 3 && cols.advance <= 2 && cols.source_step == 1;
  if (!slides) return ConvolveTiles(stencil, band, weights, epilogue, target);
  const auto slide = [&](auto from, auto to) {
    (cols.advance == 1
         ? SlideRows<1, from.value, to.value>
         : SlideRows<2, from.value, to.value>)(stencil, band, weights, epilogue, target);
  };
  WithF32OrBf16(stencil.source_type, [&](auto from) {
    WithF32OrBf16(epilogue.type, [&](auto to) { slide(from, to); });
  });
}

}  // namespace jb::JB_ISA
