#include "nn/conv/squares.h"

namespace jb::nn {
namespace {

struct Positions {
  uint32_t Bits() const { return (1u << present.end) - (1u << present.begin); }

  int64_t first;
  Range present;  // In steps of the dilation.
};

}  // namespace

int SquareGrid::HighestRank(const Conv& conv) {
  if (!conv.may_transform || conv.TermInputs() > 1 || conv.groups > 1 || conv.dense_input ||
      conv.dense_output || !conv.window.AllOnes(&WindowAxis::spread)) {
    return 0;
  }
  int rank = 0;
  for (int axis = kWidth; axis >= 0; --axis, ++rank) {
    const WindowAxis& along = conv.window[axis];
    // With a longer dilation, no square has two outputs.
    if (along.taps != kWinogradTaps || along.stride != 1 || along.dilation >= along.out) break;
  }
  return rank;
}

// A square's outputs lie a dilation apart, so that they share their inputs.
SquareGrid::SquareGrid(const Conv& conv, int rank) : conv_(conv), rank_(rank) {
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t out = conv.window[axis].out, step = conv.window[axis].dilation;
    counts_[axis] = Nests(axis) ? out / (2 * step) * step + Min(out % (2 * step), step) : out;
  }
}

template <class PositionsOf>
Squares SquareGrid::Find(Range squares, const Area& area, int64_t example_floats, Number type,
                         const PositionsOf& positions, SquareRun* room) const {
  const Window& window = conv_.window;
  const auto along = [&](int axis, int64_t index) {
    const int64_t step = window[axis].dilation;
    return positions(axis, Nests(axis) ? index + index / step * step : index, 1);
  };
  const int64_t line = area.room[kWidth] * kLanes, face = area.room[kHeight] * line;
  const int64_t step = window[kWidth].dilation;
  SquareRun* run = room;
  ForEachPart(squares, counts_[kWidth], [&](int64_t index, Range cols) {
    const int64_t outer = index / counts_[kHeight];
    const Positions row = along(kHeight, index % counts_[kHeight]),
                    depth = along(kDepth, outer % counts_[kDepth]);
    const int64_t offset =
        outer / counts_[kDepth] * example_floats + depth.first * face + row.first * line;
    uint32_t lines = 0;
    for (int64_t i = depth.present.begin; i < depth.present.end; ++i)
      lines |= row.Bits() << i * kWinogradReach;
    // A line has the squares whose first outputs are 2 dilations apart, and then the next such.
    const int64_t each = counts_[kWidth] / step, longer = counts_[kWidth] % step;
    while (cols.size() > 0) {
      const bool is_longer = cols.begin < longer * (each + 1);
      const int64_t size = each + is_longer, at = cols.begin - (is_longer ? 0 : longer);
      const int64_t count = Min(size - at % size, cols.size());
      const Positions col = positions(kWidth, at / size + at % size * kWinogradSide * step, count);
      *run++ = {offset + col.first * kLanes, count, col.present, lines};
      cols.begin += count;
    }
  });
  const int64_t depth_step = window[kDepth].dilation * face,
                row_step = window[kHeight].dilation * line;
  return {room, run - room, squares.size(), rank_, 0, depth_step, row_step, step * kLanes, type};
}

template <class Visit>
void SquareGrid::ForEachSegment(Range squares, Range segments, const float* x,
                                const Visit& visit) const {
  const Window& window = conv_.window;
  const int64_t plane = conv_.InputPlaneSize(), blocks = Blocks(conv_.inputs);
  SquareRun room[kMostSquares];
  ForEachPart(segments, blocks, [&](int64_t outer_tap, Range part) {
    const int64_t rows = Nests(kHeight) ? 1 : window[kHeight].taps;
    const int64_t taps[] = {outer_tap / rows, outer_tap % rows, 0};
    const auto positions = [&](int axis, int64_t out, int64_t count) -> Positions {
      const WindowAxis& along = window[axis];
      if (!Nests(axis)) {
        const int64_t in = InputAt(along, out, taps[axis]);
        return {in, {0, in >= 0}};
      }
      // Without a second output, the last input is in no window.
      const int64_t end = Min(along.in, along.out - along.pad + 2 * along.dilation);
      return {out - along.pad,
              StepsWithin(out - along.pad, along.dilation, kWinogradSide * (count + 1), end)};
    };
    Squares all =
        Find(squares, window.In(), conv_.InputExampleSize(), conv_.input_type, positions, room);
    all.sheet_floats = SheetFloats(segments.size() * squares.size());
    for (int64_t block = part.begin; block < part.end; ++block)
      visit(all, Advanced(x, block * plane, all.type));
  });
}

void SquareGrid::TransformInputs(Range squares, Range segments, const float* x,
                                 float* points) const {
  ForEachSegment(squares, segments, x, [&](const Squares& all, const float* block) {
    conv_.kernels->TransformInputs(all, block, points);
    points += SheetFloats(squares.size());
  });
}

void SquareGrid::AddDirectTerms(const Squares& outputs, Range squares, int64_t segment,
                                const float* channel, const float* taps, float* sums) const {
  ForEachSegment(squares, {segment, segment + 1}, channel, [&](Squares all, const float* first) {
    all.sheet_floats = outputs.sheet_floats;
    conv_.kernels->AddDirectTerms(all, first, taps, sums);
  });
}

void SquareGrid::AddInputs(Range squares, Range segments, const float* x,
                           std::vector<Range>& upcoming) const {
  ForEachSegment(squares, segments, x,
                 [&](const Squares& all, const float* block) { AddPixels(all, block, upcoming); });
}

void AddPixels(const Squares& squares, const float* block, std::vector<Range>& upcoming) {
  // A dilated run's pixels are too scattered.
  for (int64_t i = 0; i < squares.run_count && squares.col_step == kLanes; ++i) {
    ForEachPixels(squares, squares.runs[i], [&](int64_t offset, int64_t count) {
      const int64_t first = reinterpret_cast<intptr_t>(Advanced(block, offset, squares.type)),
                    end = first + count * kLanes * WidthOf(squares.type);
      // Short rows adjoin, and neighbouring runs share two.
      if (upcoming.empty() || first < upcoming.back().begin || first > upcoming.back().end)
        upcoming.push_back({first, end});
      upcoming.back().end = Max(upcoming.back().end, end);
    });
  }
}

Squares SquareGrid::Outputs(Range squares, int64_t blocks, SquareRun* room) const {
  const auto positions = [&](int axis, int64_t out, int64_t count) -> Positions {
    const WindowAxis& along = conv_.window[axis];
    return {out,
            StepsWithin(out, along.dilation, Nests(axis) ? kWinogradSide * count : 1, along.out)};
  };
  Squares all = Find(squares, conv_.window.Out(), conv_.OutputExampleSize(), conv_.output_type,
                     positions, room);
  all.sheet_floats = SheetFloats(blocks * squares.size());
  return all;
}

PointProduct SquareGrid::ProductOf(Range segments, Range blocks, const Squares& outputs,
                                   const std::vector<Range>& upcoming) const {
  PointProduct product{};
  product.points = Points(), product.squares = outputs.count, product.segments = segments.size();
  product.weight_floats = PointFloats(blocks.size() * segments.size() * kLanes);
  product.sum_sheet = outputs.sheet_floats;
  product.lanes = Min(blocks.end * kLanes, conv_.outputs) - blocks.begin * kLanes;
  for (int64_t i = 0; i < segments.size(); ++i)
    product.terms[i] = LanesOfSegment(segments.begin + i);
  product.upcoming = upcoming.data(), product.upcoming_end = upcoming.data() + upcoming.size();
  return product;
}

}  // namespace jb::nn
