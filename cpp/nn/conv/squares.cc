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

}  // namespace jb::nn
