// A task sums the gradient of a slice of the segments and a panel of the outputs:
//
//   for each chunk of its share of the squares:
//     transform those inputs and gradients
//     sums[point][slice][panel] += inputs[point][chunk][slice] * gradients[point][chunk][panel]
//   untransform the sums
#include "nn/conv/non_finite.h"
#include "nn/conv/scratch.h"
#include "nn/conv/shares.h"
#include "nn/conv/squares.h"
#include "nn/conv/totals.h"
#include "nn/conv/winograd.h"

namespace jb::nn {
namespace {

struct WinogradPieces {
  WinogradPieces(const Conv& conv, const SquareGrid& grid, const Tuning& tuning = ActiveTuning())
      : slices(EvenCut::AtMost(grid.Segments(), tuning.winograd_segments)),
        panels(EvenCut::AtMost(Blocks(conv.outputs), tuning.winograd_blocks)),
        chunks(EvenCut::AtMost(grid.Count(), tuning.gradient_squares)) {
    const double blocks = Blocks(conv.outputs), squares = grid.Count();
    const double weights = conv.window[kDepth].taps * conv.inputs * blocks;
    const double transforms = grid.Segments() * panels.pieces() + blocks * slices.pieces();
    operations = squares * (weights * kWinogradPoints + transforms * tuning.square_operations) +
                 weights * 2 * tuning.weight_square_operations;
  }

  EvenCut slices, panels, chunks;
  double operations;  // On blocks.
};

struct WinogradGradient {
  void SumPiece(Range segments, Range blocks, Range chunks, float* dkernel) const {
    Scratch& scratch = ThreadScratch();
    const int64_t pitch = blocks.size() * kLanes, floats = segments.size() * kLanes * pitch;
    const WeightSquares squares = {floats, floats, PointFloats(floats / kLanes)};
    float* const sums = scratch.weights.Room(kWinogradPoints * squares.point_floats);
    const auto for_each_sum = [&](const auto& visit) {
      std::for_each(scratch.matrix, scratch.matrix + kWinogradTaps * floats, visit);
    };
    Totals totals;
    const EvenCut runs = EvenCut::AtMost(chunks.size(), ActiveTuning().float_sum_partials);
    for_each_sum([](float& sum) { sum = 0; });
    for (int64_t run = 0; run < runs.pieces(); ++run) {
      if (run > 0) totals.Drain(for_each_sum);
      std::fill_n(sums, kWinogradPoints * squares.point_floats, 0.f);
      for (int64_t i = runs[run].begin; i < runs[run].end; ++i) {
        AddChunk(scratch, pieces.chunks[chunks.begin + i], segments, blocks, sums,
                 squares.point_floats);
      }
      kernels.UntransformWeights(squares, sums, scratch.matrix);
    }
    totals.Restore(for_each_sum);

    const KernelStrides strides = conv.Strides();
    const int64_t first = blocks.begin * kLanes, outputs = Min(pitch, conv.outputs - first);
    for (int64_t tap = 0; tap < kWinogradTaps; ++tap) {
      for (int64_t i = 0; i < segments.size(); ++i) {
        float* const to = dkernel + grid.WeightsOf(segments.begin + i) + tap * strides.tap +
                          first * strides.output;
        for (int64_t row = 0; row < grid.LanesOfSegment(segments.begin + i); ++row) {
          WriteKernelRow(scratch.matrix + tap * floats + (i * kLanes + row) * pitch, outputs,
                         to + row * strides.input, strides.output);
        }
      }
    }
  }

  void AddChunk(Scratch& scratch, Range squares, Range segments, Range blocks, float* sums,
                int64_t sum_floats) const {
    const int64_t plane = squares.size() * kLanes,
                  input_floats = PointFloats(segments.size() * squares.size());
    float* const inputs = scratch.inputs.Room(kWinogradPoints * input_floats);
    grid.TransformInputs(squares, segments, x, inputs);
    Square room[kMostSquares];
    Squares outputs = grid.Outputs(squares, blocks.size(), room);
    outputs.ahead = conv.OutputPlaneFloats();
    float* const gradients = scratch.sums.Room(kWinogradPoints * outputs.point_floats);
    for (int64_t i = 0; i < blocks.size(); ++i) {
      kernels.TransformGradients(outputs, dy + (blocks.begin + i) * conv.OutputPlaneFloats(),
                                 gradients + i * plane);
    }

    PixelRun runs[kMostWinogradSegments];
    KernelRows rows[kMostWinogradSegments];
    for (int64_t i = 0; i < segments.size(); ++i) {
      runs[i] = {reinterpret_cast<uintptr_t>(inputs + i * plane), 0, squares.size()};
      rows[i] = {&runs[i], 1, grid.LanesOfSegment(segments.begin + i)};
    }
    for (int64_t point = 0; point < kWinogradPoints; ++point) {
      kernels.MultiplyOuter({rows,
                             segments.size(),
                             gradients + point * outputs.point_floats,
                             kLanes * sizeof(float),
                             kLanes,
                             plane,
                             {0, blocks.size() * kLanes},
                             sums + point * sum_floats});
      for (int64_t i = 0; i < segments.size(); ++i) runs[i].source += input_floats * sizeof(float);
    }
  }

  const Conv& conv;
  const SquareGrid& grid;
  const WinogradPieces& pieces;
  const float *x, *dy;
  const Kernels& kernels = ActiveKernels();
};

static_assert(kWinogradTaps * kMostWinogradSegments * kMostWinogradBlocks * kLanes * kLanes <=
              kMatrixFloats);

}  // namespace

bool GradientSuitsWinograd(const Conv& conv) {
  return SquareGrid::Fits(conv) &&
         WinogradPieces(conv, SquareGrid(conv)).operations * ActiveTuning().winograd_percent <
             conv.DirectOperations() * 100;
}

bool KernelGradientByWinograd(Workers& workers, const Conv& conv, const float* x, const float* dy,
                              float* dkernel) {
  const SquareGrid grid(conv);
  const WinogradPieces pieces(conv, grid);
  const WinogradGradient gradient = {conv, grid, pieces, x, dy};
  const int64_t slices = pieces.slices.pieces(), chunks = pieces.chunks.pieces();
  const GradientShares shares(ThreadsFor(workers, pieces.operations / 2),
                              slices * pieces.panels.pieces(), chunks);
  shares.Run(workers, conv.KernelFloats(), true, dkernel,
             [&](int64_t piece, int64_t share, float* to) {
               gradient.SumPiece(pieces.slices[piece % slices], pieces.panels[piece / slices],
                                 EvenCut::Into(chunks, shares.count)[share], to);
             });
  return AllFinite(dkernel, conv.KernelFloats());
}

}  // namespace jb::nn
