// A task takes a chunk of squares to a piece of the outputs:
//
//   transform the chunk's inputs
//   for each panel of these outputs:
//     for each slice of the segments:
//       transform those weights                 (kept, if the kernel has no others)
//       sums[point][chunk][panel] += inputs[point][chunk][slice] * weights[point], for each point
//     untransform the sums, and finish them
//
// Transformed weights are four times as large, so they are quicker to make again than to fetch.
#include "nn/conv/winograd.h"

#include <atomic>
#include <numeric>

#include "base/even_cut.h"
#include "cpu/workload.h"
#include "nn/blocked_epilogue.h"
#include "nn/conv/scratch.h"
#include "nn/conv/squares.h"

namespace jb::nn {
namespace {

struct WinogradPlan {
  WinogradPlan(const Workers& workers, const Conv& conv, const SquareGrid& grid,
               const Tuning& tuning = ActiveTuning())
      : slices(EvenCut::AtMost(grid.Segments(), tuning.winograd_segments)),
        panel_blocks(tuning.winograd_blocks),
        keeps_weights(slices.pieces() == 1 && Blocks(conv.outputs) <= panel_blocks),
        chunks(EvenCut::AtMost(
            grid.Count(), Min(keeps_weights ? tuning.kept_weights_squares : tuning.winograd_squares,
                              kMostTransformedBlocks / grid.Segments()))),
        outputs(EvenCut::Into(Blocks(conv.outputs), 1)) {
    const double blocks = Blocks(conv.outputs), squares = grid.Count();
    const double weights = conv.window[kDepth].taps * conv.inputs * blocks;
    const double products = squares * weights * kWinogradPoints;
    threads = ThreadsFor(workers, products / 2);
    // Threads that share a chunk each transform its inputs, and those that share outputs their
    // weights.
    const double for_inputs = squares * grid.Segments() * tuning.square_operations;
    const double for_weights = weights * tuning.weight_square_operations;
    const int64_t even = CeilDiv(chunks.pieces(), threads) * threads;
    const int64_t sharing = threads / std::gcd(chunks.pieces(), threads);
    if (sharing <= blocks && for_inputs * (sharing - 1) < for_weights * (even - chunks.pieces()) &&
        !keeps_weights) {
      outputs = EvenCut::Into(blocks, sharing);
    } else {
      chunks = EvenCut::Into(grid.Count(), even);
    }
    operations = products + for_inputs * outputs.pieces() +
                 squares * blocks * tuning.square_operations +
                 for_weights * (keeps_weights ? threads : chunks.pieces());
  }

  EvenCut slices;
  int64_t panel_blocks;
  bool keeps_weights;
  EvenCut chunks, outputs;  // Of the squares, and of the blocks.
  int64_t threads;
  double operations;  // On blocks.
};

// Each thread has its own copy, which remembers whether its scratch holds the weights.
struct WinogradTask {
  void operator()(int64_t task) {
    if (!finite.load(std::memory_order_relaxed)) return;
    const Range squares = plan.chunks[task / plan.outputs.pieces()],
                own = plan.outputs[task % plan.outputs.pieces()];
    const int64_t count = squares.size();
    Scratch& scratch = ThreadScratch();
    float* const inputs =
        scratch.inputs.Room(kWinogradPoints * PointFloats(grid.Segments() * count));
    grid.TransformInputs(squares, {0, grid.Segments()}, x, inputs);
    // These would get rounding errors of either sign, which a relu's slope or a root tells from 0.
    uint32_t blanks[kMostSquares];
    grid.FindBlanks(squares, x, blanks);

    const EvenCut panels = EvenCut::AtMost(own.size(), plan.panel_blocks);
    for (int64_t panel = 0; panel < panels.pieces(); ++panel) {
      const Range blocks = {own.begin + panels[panel].begin, own.begin + panels[panel].end};
      Square room[kMostSquares];
      const Squares outputs = grid.Outputs(squares, blocks.size(), room);
      for (int64_t i = 0; i < count; ++i) room[i].blank = blanks[i];
      float* const sums = scratch.sums.Room(kWinogradPoints * outputs.point_floats);
      for (int64_t slice = 0; slice < plan.slices.pieces(); ++slice) {
        AddSlice(scratch, plan.slices[slice], blocks, inputs, outputs, sums);
      }
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const int64_t offset = block * conv.OutputPlaneFloats();
        if (!kernels.UntransformOutputs(outputs, sums + (block - blocks.begin) * count * kLanes,
                                        LanesOf(block, conv.outputs), epilogue.At(block, offset),
                                        y + offset)) {
          return finite.store(false, std::memory_order_relaxed);
        }
      }
    }
  }

  void AddSlice(Scratch& scratch, Range segments, Range blocks, const float* inputs,
                const Squares& outputs, float* sums) {
    const int64_t count = outputs.count, plane = segments.size() * kLanes * kLanes;
    const int64_t weight_floats = PointFloats(blocks.size() * plane / kLanes);
    float* const weights = scratch.weights.Room(kWinogradPoints * weight_floats);
    const Range lanes = {0, Min(blocks.end * kLanes, conv.outputs) - blocks.begin * kLanes};
    for (int64_t i = 0; i < segments.size() && !has_weights; ++i) {
      TransformWeights(scratch, segments.begin + i, blocks.begin, lanes,
                       weights + i * kLanes * kLanes, plane, weight_floats);
    }
    has_weights = plan.keeps_weights;

    Addresses& addresses = scratch.addresses;
    for (int64_t i = 0; i < count; ++i) {
      addresses.targets[i] = i * kLanes;
      addresses.sources[0][i] =
          reinterpret_cast<uintptr_t>(inputs + (segments.begin * count + i) * kLanes);
    }
    Terms terms[kMostWinogradSegments];
    for (int64_t i = 0; i < segments.size(); ++i) {
      terms[i] = {addresses.sources[0], i * count * kLanes * sizeof(float), 0,
                  grid.LanesOfSegment(segments.begin + i), i * kLanes * kLanes};
    }
    PatchProduct product{};
    product.terms = terms;
    product.terms_count = segments.size();
    product.weights_plane = plane;
    product.next_weights = weight_floats;
    product.targets = addresses.targets;
    product.target_plane = count * kLanes;
    product.pixels = count;
    product.lanes = {0, blocks.size() * kLanes};
    product.accumulates = segments.begin > 0;
    product.lead_bytes = PointFloats(grid.Segments() * count) * sizeof(float);
    for (int64_t point = 0; point < kWinogradPoints; ++point) {
      product.weights = weights + point * weight_floats;
      product.target = sums + point * outputs.point_floats;
      kernels.Multiply(product);
      for (int64_t i = 0; i < segments.size(); ++i) terms[i].offset += product.lead_bytes;
    }
  }

  void TransformWeights(Scratch& scratch, int64_t segment, int64_t first_block, Range lanes,
                        float* to, int64_t plane, int64_t point_floats) const {
    const KernelStrides strides = conv.Strides();
    const int64_t count = grid.LanesOfSegment(segment);
    const float* from = kernel + grid.WeightsOf(segment) +
                        strides.At(0, 0, 0, first_block * kLanes) - strides.first;
    WeightSquares squares = {count * kLanes, strides.tap, point_floats};
    int64_t block_floats = strides.block;
    if (!conv.blocked_kernel) {
      WeightRows rows[kWinogradTaps];
      for (int64_t tap = 0; tap < kWinogradTaps; ++tap) rows[tap] = {tap * strides.tap, 0, count};
      kernels.Pack(
          {rows, kWinogradTaps, from, strides.input, strides.output, lanes, false, scratch.matrix});
      from = scratch.matrix, squares.tap_floats = squares.floats,
      block_floats = kWinogradTaps * squares.floats;
    }
    for (int64_t block = 0; block < Blocks(lanes.end); ++block) {
      kernels.TransformWeights(squares, from + block * block_floats, to + block * plane);
    }
  }

  const Conv& conv;
  const SquareGrid& grid;
  const WinogradPlan& plan;
  const float *x, *kernel;
  const BlockedEpilogue& epilogue;
  float* y;
  std::atomic<bool>& finite;
  const Kernels& kernels = ActiveKernels();
  bool has_weights = false;
};

}  // namespace

bool SuitsWinograd(const Workers& workers, const Conv& conv) {
  if (!SquareGrid::Fits(conv)) return false;
  const SquareGrid grid(conv);
  return grid.Segments() <= kMostTransformedBlocks &&
         WinogradPlan(workers, conv, grid).operations * ActiveTuning().winograd_percent <
             conv.DirectOperations() * 100;
}

bool ConvolveByWinograd(Workers& workers, const Conv& conv, const float* x, const float* kernel,
                        const Epilogue& epilogue, float* y) {
  const SquareGrid grid(conv);
  const WinogradPlan plan(workers, conv, grid);
  const BlockedEpilogue blocked(epilogue, conv.outputs);
  std::atomic<bool> finite = true;
  ParallelFor(workers, {plan.threads, plan.chunks.pieces() * plan.outputs.pieces()},
              WinogradTask{conv, grid, plan, x, kernel, blocked, y, finite});
  return finite;
}

}  // namespace jb::nn
