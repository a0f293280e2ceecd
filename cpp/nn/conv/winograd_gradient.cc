// A task sums the gradient of a span of the segments and a panel of the outputs:
//
//   for each chunk of its share of the squares:
//     transform those inputs and gradients
//     sums[point][span][panel] += inputs[point][chunk][span] * gradients[point][chunk][panel]
//   untransform the sums
#include "nn/conv/squares.h"

namespace jb::nn {
namespace {

struct WinogradGradient {
  // On blocks.
  double Operations() const {
    const double blocks = Blocks(conv.outputs), squares = grid.Count(),
                 weights = grid.Terms() * blocks;
    const double transforms = grid.Segments() * panels.pieces() + blocks * spans.pieces();
    return grid.Points() *
           (squares * (weights + transforms * kPointOperations) + weights * 2 * kPointOperations);
  }

  // The points and the taps are both stored as (those, blocks, segments, terms).
  void SumPiece(const Stage& stage, int64_t piece, Share share, float* dkernel) const {
    Scratch& scratch = ThreadScratch();
    const Range segments = spans[piece % spans.pieces()], blocks = panels[piece / spans.pieces()];
    const int64_t plane = segments.size() * kLanes * kLanes, floats = blocks.size() * plane;
    const WeightSquares squares = {grid.Rank(), floats, floats, PointFloats(floats / kLanes)};
    float* const points = scratch.weights.Room(grid.Points() * squares.point_floats);
    float* const taps = scratch.taps.Room(grid.Taps() * floats);
    const auto for_each_sum = [&](const auto& visit) {
      std::for_each(taps, taps + grid.Taps() * floats, visit);
    };
    Totals totals;
    const Range taken = share.Of(chunks.pieces());
    for (const Range run : EvenCut::AtMost(taken, ActiveTuning().float_sum_partials)) {
      if (run.begin > taken.begin) totals.Drain(for_each_sum);
      for (int64_t i = run.begin; i < run.end; ++i)
        AddChunk(stage, i, segments, blocks, points, i > run.begin);
      conv.kernels->UntransformWeights(squares, points, taps);
    }
    totals.Restore(for_each_sum);

    const KernelStrides strides = conv.Strides();
    for (int64_t tap = 0; tap < grid.Taps(); ++tap) {
      for (int64_t i = 0; i < segments.size(); ++i) {
        float* to = dkernel + grid.WeightsOf(segments.begin + i) + tap * strides.tap;
        const float* from = taps + tap * floats + i * kLanes * kLanes;
        for (int64_t left = grid.LanesOfSegment(segments.begin + i); left > 0;
             --left, to += strides.input, from += kLanes) {
          for (int64_t block = blocks.begin; block < blocks.end; ++block) {
            const float* const sums = from + (block - blocks.begin) * plane;
            const int64_t lanes = LanesOf(block, conv.outputs);
            // A copy of known length needs no call.
            lanes == kLanes ? std::copy_n(sums, kLanes, to + block * kLanes)
                            : std::copy_n(sums, lanes, to + block * kLanes);
          }
        }
      }
    }
  }

  void AddChunk(const Stage& stage, int64_t chunk, Range segments, Range blocks, float* points,
                bool accumulates) const {
    Scratch& scratch = ThreadScratch();
    const int64_t plane = SheetFloats(chunks[chunk].size()), input_sheet = segments.size() * plane;
    float* const inputs = scratch.inputs.Room(grid.Sheets() * input_sheet);
    grid.TransformInputs(chunks[chunk], segments, stage.x, inputs);
    SquareRun room[kMostSquares];
    const Squares outputs = grid.Outputs(chunks[chunk], blocks.size(), room);
    float* const gradients = scratch.sums.Room(grid.Sheets() * outputs.sheet_floats);
    const auto dy = [&](int64_t i) {
      return Advanced(stage.dy, (blocks.begin + i) * conv.OutputPlaneSize(), conv.output_type);
    };
    for (int64_t i = 0; i < blocks.size(); ++i)
      conv.kernels->TransformGradients(outputs, dy(i), gradients + i * plane);

    scratch.upcoming.clear();
    if (chunk + 1 < chunks.pieces()) {
      grid.AddInputs(chunks[chunk + 1], segments, stage.x, scratch.upcoming);
      const Squares next = grid.Outputs(chunks[chunk + 1], blocks.size(), room);
      for (int64_t i = 0; i < blocks.size(); ++i) AddPixels(next, dy(i), scratch.upcoming);
    }
    PointProduct product = grid.ProductOf(segments, blocks, outputs, scratch.upcoming);
    product.inputs = inputs, product.input_sheet = input_sheet;
    product.weights = points, product.sums = gradients, product.accumulates = accumulates;
    conv.microkernel->CorrelatePoints(product);
  }

  const Conv& conv;
  const SquareGrid grid;
  const EvenCut spans = EvenCut::AtMost(grid.Segments(), grid.Fewer(kWinogradSegments));
  const EvenCut panels = EvenCut::AtMost(Blocks(conv.outputs), grid.Fewer(kMostWinogradBlocks));
  const EvenCut chunks = EvenCut::AtMost(grid.Count(), grid.Fewer(ActiveTuning().gradient_squares));
};

}  // namespace

int WinogradGradientRank(const Conv& conv) {
  return CheapestRank(conv, [&](auto grid) { return WinogradGradient{conv, grid}.Operations(); });
}

void KernelGradientByWinograd(Workers& workers, const Stage& stage, int rank) {
  const WinogradGradient plan = {stage.conv, SquareGrid(stage.conv, rank)};
  const Workload pieces = {ThreadsFor(workers, plan.Operations() / 2),
                           plan.spans.pieces() * plan.panels.pieces()};
  SumShares(workers, stage, pieces, kGradientTasksPerThread, plan.chunks.pieces(),
            [&](int64_t piece, Share share, float* to) { plan.SumPiece(stage, piece, share, to); });
}

}  // namespace jb::nn
