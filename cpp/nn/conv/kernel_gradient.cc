// A convolution's kernel gradient, as a sum over pixels of patches times output gradients.
#include <algorithm>
#include <memory>
#include <vector>

#include "base/even_cut.h"
#include "cpu/workload.h"
#include "nn/conv/patches.h"
#include "nn/conv/product.h"
#include "nn/conv/scratch.h"
#include "nn/conv/totals.h"

namespace jb::nn {
namespace {

// The kernel's rows for a slice of one group's segments, and some of that group's outputs.
struct KernelPiece {
  const Segment* segments;
  int64_t segment_count, first_of_group;
  Range outputs;
};

std::vector<KernelPiece> CutKernel(const Tuning& tuning, const Conv& conv, const Patches& patches) {
  std::vector<KernelPiece> pieces;
  const int64_t size = conv.outputs / conv.groups;
  for (int64_t group = 0; group < conv.groups; ++group) {
    const int64_t first = group * size, start = first / kLanes * kLanes;
    const EvenCut lanes =
        EvenCut::AtMost(first + size - start, tuning.gradient_blocks * kLanes, kLanes);
    const EvenCut slices = EvenCut::AtMost(patches.SegmentCount(group), tuning.gradient_segments);
    for (int64_t i = 0; i < lanes.pieces(); ++i) {
      const Range outputs = {Max(first, start + lanes[i].begin), start + lanes[i].end};
      for (int64_t slice = 0; slice < slices.pieces(); ++slice) {
        pieces.push_back(
            {patches.Segments(group) + slices[slice].begin, slices[slice].size(), first, outputs});
      }
    }
  }
  return pieces;
}

// Writes a piece of `dkernel` with the sum over some chunks of the batch. `pixels` cuts an example
// into chunks.
void SumPiece(const Tuning& tuning, const Conv& conv, const Patches& patches,
              const KernelPiece& piece, const EvenCut& pixels, Range chunks, const float* dy,
              float* dkernel) {
  const Kernels& kernels = ActiveKernels();
  Scratch& scratch = ThreadScratch();
  const int64_t block = piece.outputs.begin / kLanes, blocks = Blocks(piece.outputs.end) - block;
  const int64_t pitch = blocks * kLanes, plane = patches.Pixels() * kLanes;
  const int64_t example_floats = Blocks(conv.outputs) * plane;
  const auto for_each_sum = [&](const auto& visit) {
    std::for_each(scratch.matrix, scratch.matrix + piece.segment_count * kLanes * pitch, visit);
  };
  for_each_sum([](float& sum) { sum = 0; });
  Totals totals;

  // Small planes are summed several at a time, so that the sums stay in registers for longer.
  const int64_t together =
      patches.InPlace() ? Max(tuning.gradient_pixels / patches.Pixels(), 1) : 1;
  Terms segments[kMostGradientSegments], examples[kMostGradientPixels];
  for (int64_t i = chunks.begin, partials = 0; i < chunks.end; i += together, ++partials) {
    if (partials == tuning.float_sum_partials) totals.Drain(for_each_sum), partials = 0;
    const Chunk chunk = {i / pixels.pieces(), pixels[i % pixels.pieces()]};
    const float* source =
        patches.Read(kernels, piece.segments, piece.segment_count, chunk, scratch.stage, segments);
    OuterProduct product{};
    product.gradient =
        dy + chunk.example * example_floats + block * plane + chunk.pixels.begin * kLanes;
    product.terms = examples;
    product.terms_count = Min(together, chunks.end - i);
    product.blocks = blocks;
    product.gradient_plane = plane;
    for (int64_t j = 0; j < product.terms_count; ++j) {
      examples[j] = {j * patches.ExampleFloats(), j * example_floats, chunk.pixels.size()};
    }
    for (int64_t segment = 0; segment < piece.segment_count; ++segment) {
      product.source = source + segments[segment].scalars;
      product.rows = segments[segment].count;
      product.sums = scratch.matrix + segment * kLanes * pitch;
      kernels.MultiplyOuter(product);
    }
  }
  totals.Restore(for_each_sum);

  for (int64_t segment = 0; segment < piece.segment_count; ++segment) {
    const float* from = scratch.matrix + segment * kLanes * pitch + piece.outputs.begin % kLanes;
    float* to =
        dkernel + piece.segments[segment].weights + (piece.outputs.begin - piece.first_of_group);
    for (int64_t row = 0; row < piece.segments[segment].count; ++row) {
      std::copy_n(from + row * pitch, piece.outputs.size(), to + row * conv.outputs);
    }
  }
}

}  // namespace

void KernelGradientAsProduct(Workers& workers, const Conv& conv, const float* x, const float* dy,
                             float* dkernel) {
  const Tuning& tuning = ActiveTuning();
  const Patches patches(conv, Direction::kForward, x);
  const std::vector<KernelPiece> pieces = CutKernel(tuning, conv, patches);
  const EvenCut pixels = EvenCut::AtMost(patches.Pixels(), tuning.gradient_pixels);
  const int64_t piece_count = pieces.size(), size = conv.KernelFloats();
  const double all_pixels = conv.examples * patches.Pixels();
  const int64_t threads = ThreadsFor(workers, all_pixels * Blocks(size) / 2);

  // A small kernel has too few pieces for the threads, so shares of the batch are summed apart.
  // They are added in a fixed order, which keeps the result repeatable.
  const int64_t tasks = threads == 1 ? 1 : threads * tuning.gradient_tasks_per_thread;
  const EvenCut shares =
      EvenCut::Into(conv.examples * pixels.pieces(), CeilDiv(tasks, piece_count));
  const int64_t other_shares = shares.pieces() - 1;
  const std::unique_ptr<float[]> others(new float[other_shares * size]);
  ParallelFor(workers, {threads, shares.pieces() * piece_count}, [&](int64_t task) {
    const int64_t share = task / piece_count;
    SumPiece(tuning, conv, patches, pieces[task % piece_count], pixels, shares[share], dy,
             share ? &others[(share - 1) * size] : dkernel);
  });
  const EvenCut floats = EvenCut::Into(size, ThreadsFor(workers, other_shares * size / 4));
  ParallelFor(workers, {floats.pieces(), floats.pieces()}, [&](int64_t task) {
    const Range own = floats[task];
    for (int64_t share = 0; share < other_shares; ++share) {
      for (int64_t i = own.begin; i < own.end; ++i) dkernel[i] += others[share * size + i];
    }
  });
}

}  // namespace jb::nn
