#include "nn/conv/squares.h"

#include "base/even_cut.h"
#include "cpu/tuning.h"

namespace jb::nn {

bool SquareGrid::Fits(const Conv& conv) {
  const Window& window = conv.window;
  for (const WindowAxis& axis : {window[kHeight], window[kWidth]}) {
    if (axis.taps != 3 || axis.stride != 1 || axis.dilation != 1) return false;
  }
  return conv.may_transform && conv.groups == 1 && !conv.dense_input && !conv.dense_output &&
         window.AllOnes(&WindowAxis::spread);
}

SquareGrid::SquareGrid(const Conv& conv)
    : conv_(conv),
      rows_(CeilDiv(conv.window[kHeight].out, kWinogradSide)),
      cols_(CeilDiv(conv.window[kWidth].out, kWinogradSide)) {}

template <class Visit>
void SquareGrid::ForEach(Range squares, const Visit& visit) const {
  const int64_t depths = conv_.window[kDepth].out;
  int64_t i = 0;
  ForEachPart(squares, cols_, [&](int64_t line, Range cols) {
    const int64_t row = line % rows_, depth = line / rows_ % depths,
                  example = line / rows_ / depths;
    for (int64_t col = cols.begin; col < cols.end; ++col)
      visit(i++, example, depth, row * kWinogradSide, col * kWinogradSide);
  });
}

void SquareGrid::TransformInputs(Range squares, Range segments, const float* x,
                                 float* points) const {
  const int64_t plane = conv_.InputPlaneFloats(), blocks = Blocks(conv_.inputs);
  const auto stored = conv_.window.In().room;
  Square room[kMostSquares];
  const Squares all = {room, squares.size(), stored[kWidth] * kLanes,
                       PointFloats(segments.size() * squares.size()), plane};
  ForEachPart(segments, blocks, [&](int64_t tap, Range own) {
    ForEach(squares, [&](int64_t i, int64_t example, int64_t out, int64_t row, int64_t col) {
      const Window& window = conv_.window;
      const int64_t depth = InputAt(window[kDepth], out, tap), height = window[kHeight].in,
                    width = window[kWidth].in;
      row -= window[kHeight].pad, col -= window[kWidth].pad;
      room[i] = {example * blocks * plane +
                     ((depth * stored[kHeight] + row) * stored[kWidth] + col) * kLanes,
                 StepsWithin(row, 1, depth < 0 ? 0 : kWinogradSpan, height),
                 StepsWithin(col, 1, kWinogradSpan, width)};
    });
    for (int64_t block = own.begin; block < own.end; ++block, points += squares.size() * kLanes) {
      ActiveKernels().TransformInputs(all, x + block * plane, points);
    }
  });
}

Squares SquareGrid::Outputs(Range squares, int64_t blocks, Square* room) const {
  const int64_t height = conv_.window[kHeight].out, width = conv_.window[kWidth].out;
  const auto stored = conv_.window.Out().room;
  ForEach(squares, [&](int64_t i, int64_t example, int64_t depth, int64_t row, int64_t col) {
    room[i] = {example * conv_.OutputExampleFloats() +
                   ((depth * stored[kHeight] + row) * stored[kWidth] + col) * kLanes,
               {0, Min(kWinogradSide, height - row)},
               {0, Min(kWinogradSide, width - col)}};
  });
  return {room, squares.size(), stored[kWidth] * kLanes, PointFloats(blocks * squares.size()),
          2 * kWinogradSide * kLanes};
}

bool SquareGrid::IsBlank(const float* image, int64_t depth, int64_t row, int64_t col) const {
  const Window& window = conv_.window;
  if (!Within(row, window[kHeight].in) || !Within(col, window[kWidth].in)) return true;
  const auto stored = window.In().room;
  for (int64_t tap = 0; tap < window[kDepth].taps; ++tap) {
    const int64_t own = InputAt(window[kDepth], depth, tap);
    for (int64_t block = 0; own >= 0 && block < Blocks(conv_.inputs); ++block) {
      const float* const lanes = image + block * conv_.InputPlaneFloats() +
                                 ((own * stored[kHeight] + row) * stored[kWidth] + col) * kLanes;
      int any = 0;
      for (int64_t i = 0, count = LanesOf(block, conv_.inputs); i < count; ++i)
        any |= lanes[i] != 0;
      if (any) return false;
    }
  }
  return true;
}

void SquareGrid::FindBlanks(Range squares, const float* x, uint32_t* blanks) const {
  const WindowAxis &down = conv_.window[kHeight], &across = conv_.window[kWidth];
  const int64_t example_floats = Blocks(conv_.inputs) * conv_.InputPlaneFloats();
  ForEach(squares, [&](int64_t i, int64_t example, int64_t depth, int64_t row, int64_t col) {
    const auto is_blank = [&](int64_t r, int64_t c) {
      return IsBlank(x + example * example_floats, depth, row + r - down.pad, col + c - across.pad);
    };
    // Each window holds one of these, so most squares need no other look.
    const auto probes = [](int64_t outputs) {
      return Range{Min(outputs, 2), outputs >= kWinogradSide ? 4 : Min(outputs, 2) + 1};
    };
    const Range rows = probes(down.out - row), cols = probes(across.out - col);
    bool may_have_one = false;
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      for (int64_t c = cols.begin; c < cols.end; ++c) may_have_one |= is_blank(r, c);
    }
    blanks[i] = may_have_one ? 0xffff : 0;
    for (int point = 0; point < kWinogradPoints && blanks[i]; ++point) {
      const int r = point / kWinogradSpan, c = point % kWinogradSpan;
      // The outputs that read it: three rows and three columns, which end at its own.
      const uint32_t readers = (0x111u << 4 * r >> 8) * (7u << c >> 2 & 0xf);
      if ((blanks[i] & readers) && !is_blank(r, c)) blanks[i] &= ~readers;
    }
  });
}

}  // namespace jb::nn
