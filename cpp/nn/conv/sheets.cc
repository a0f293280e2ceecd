#include "nn/conv/sheets.h"

#include <numeric>

namespace jb::nn {

Sheets::Axis::Axis(const Steps& steps, int64_t count, bool shares) : count(count) {
  const int64_t taps = CeilDiv(steps.taps, steps.tap_step);
  const int64_t common = std::gcd(steps.advance, steps.source_step);
  shift = steps.source_step / common;
  // Taps that lie further apart than the chunk is long have no position in common.
  sheets = shares && shift < count ? Min(steps.advance / common, taps) : taps;
  extent = count + (CeilDiv(taps, sheets) - 1) * shift;
}

Sheets::Sheets(const Conv& conv, const PhasedWindow& window, int64_t cells, int64_t most_pixels,
               int64_t side)
    : conv_(conv), window_(window), cells_(cells) {
  const int64_t height = window[kHeight].phases[0].count, width = window[kWidth].phases[0].count;
  // Much of a thin chunk's sheets would be the rows around it.
  const int64_t least_rows = Min(window[kHeight].steps.taps > 1 ? 4 : 1, height);
  for (int64_t pixels = most_pixels;; pixels = pixels * 3 / 4) {
    const int64_t cols =
        EvenCut::AtMost(width, Max(pixels / least_rows, kSheetColumns), 16)[0].size();
    Cut(EvenCut::AtMost(height, pixels / cols + side - 1, side)[0].size(), cols, side);
    // The points of squares are larger than their sheets, and have set the size.
    if (side > 1 || half_ <= ActiveTuning().sheet_bytes || pixels <= kSheetColumns) return;
  }
}

void Sheets::Cut(int64_t rows, int64_t cols, int64_t side) {
  // With a sheet for each column of taps, the rows adjoin. Tiles can then run on from one to the
  // next, which pays where short rows would leave much of them empty.
  const bool joins_rows =
      side == 1 && !conv_.IsByteStencil() && cols % 4 != 0 && cols < kSheetColumns / 2;
  axes_[kDepth] = Axis(window_[kDepth].steps, 1, false);
  axes_[kHeight] = Axis(window_[kHeight].steps, CeilDiv(rows, side) * side, true);
  axes_[kWidth] = Axis(window_[kWidth].steps, CeilDiv(cols, side) * side, !joins_rows);
  // Copies and tiles run up to a line too far. An odd number of lines keeps the blocks out of each
  // other's sets in the cache.
  plane_ = ((CeilDiv(axes_[kHeight].extent * row_bytes(), kLineBytes) + 1) | 1) * kLineBytes;
  half_ = axes_[kDepth].sheets * axes_[kHeight].sheets * axes_[kWidth].sheets * cells_ * plane_;
}

std::array<Phase, kAxes> Sheets::PhasesOf(int64_t phase) const {
  std::array<Phase, kAxes> phases;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const std::vector<Phase>& all = window_[axis].phases;
    phases[axis] = all[phase ? phase % all.size() : 0];
    if (phase) phase /= all.size();
  }
  return phases;
}

int64_t Sheets::OffsetOf(const Position& taps) const {
  int64_t sheet = 0, cell = 0;
  for (int i = 0; i < kAxes; ++i) {
    sheet = sheet * axes_[i].sheets + taps[i] % axes_[i].sheets;
    cell = cell * axes_[i].extent + taps[i] / axes_[i].sheets * axes_[i].shift;
  }
  return sheet * cells_ * plane_ + cell * kLanes;
}

bool Sheets::HasRowsOfTaps() const {
  return conv_.groups == 1 && conv_.window.AllOnes(&WindowAxis::spread) &&
         conv_.window[kWidth].taps == 3 && OffsetOf({0, 0, 1}) == kLanes;
}

bool Sheets::Copy(const SheetChunk& chunk, int64_t example, Range cells, const float* x,
                  const SheetCoding& coding, char* target) const {
  const std::array<Phase, kAxes> phases = PhasesOf(chunk.phase);
  const Steps &down = window_[kHeight].steps, &across = window_[kWidth].steps;
  const int64_t width = WidthOf(conv_.input_type), bytes = conv_.inputs * width;
  const int64_t pixel = conv_.dense_input ? bytes : kLanes * width,
                line = across.source_room * pixel;
  const uintptr_t image = reinterpret_cast<uintptr_t>(x) + conv_.InputAt(example, 0) * width;
  const Position first = {chunk.depth, chunk.rows.begin, chunk.cols.begin};
  const int64_t rows = axes_[kHeight].extent - axes_[kHeight].count + chunk.rows.size();
  const int64_t cols = axes_[kWidth].extent;
  bool is_large = false;
  Area sheets;
  for (int i = 0; i < kAxes; ++i)
    sheets.size[i] = Min(sheets.room[i] = axes_[i].sheets, phases[i].taps.count);
  sheets.AllPositions([&](const Position& taps, int64_t sheet) {
    Position at;
    for (int i = 0; i < kAxes; ++i) {
      const Steps& steps = window_[i].steps;
      at[i] = phases[i].taps.source + first[i] * steps.advance + taps[i] * steps.source_step;
    }
    // Only a sheet with the first tap of its axis has all the rows that the last tap reads. A chain
    // keeps no others.
    const int64_t later = (phases[kHeight].taps.count - 1 - taps[kHeight]) / axes_[kHeight].sheets;
    const int64_t read = chunk.rows.size() + later * axes_[kHeight].shift;
    SheetCopy copy = {rows, cols, StepsWithin(at[kHeight], down.advance, read, down.source_extent),
                      StepsWithin(at[kWidth], across.advance, cols, across.source_extent)};
    if (!Within(at[kDepth], window_[kDepth].steps.source_extent) || copy.present_cols.size() == 0)
      copy.present_rows = {};
    const int64_t row = at[kDepth] * down.source_room + at[kHeight];
    copy.source_plane = conv_.InputPlaneSize() * width;
    copy.source_row = down.advance * line, copy.source_step = across.advance * pixel;
    copy.source = image + uintptr_t(row) * line + uintptr_t(at[kWidth]) * pixel +
                  copy.present_rows.begin * copy.source_row +
                  copy.present_cols.begin * copy.source_step;
    if (conv_.dense_input) copy.source_end = image + conv_.InputExampleSize() * width;
    copy.cells = cells, copy.cells_of_block = width;
    // An integer that is no channel meets a weight of 0, but a float could be NaN.
    if (conv_.paired) copy.last_bytes = Min(bytes - (cells.end - 1) * kLanes, kLanes);
    copy.padding = coding.zero_point, copy.flip = coding.flip;
    copy.target = target + sheet * cells_ * plane_;
    copy.target_plane = plane_, copy.odd_bytes = coding.splits ? half_ : 0;
    if (copy.present_rows.size() == rows && copy.present_cols.size() == cols &&
        copy.source_row == cols * copy.source_step) {
      copy.present_rows = {0, copy.rows = 1}, copy.present_cols = {0, copy.cols = rows * cols};
    }
    is_large |= conv_.kernels->CopySheet(copy);
    return true;
  });
  return is_large;
}

}  // namespace jb::nn
