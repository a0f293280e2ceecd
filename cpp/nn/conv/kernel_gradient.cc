// A kernel gradient as a product: dkernel[i][channel] = sum of patch[pixel][i] *
// dy[pixel][channel].
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

// The kernel's rows for a span of one group's segments in one phase, and some of that group's
// outputs. No two phases have a tap in common.
struct KernelPiece {
  int64_t phase, group;
  Range segments, outputs;
};

std::vector<KernelPiece> CutKernel(const Conv& conv, const PhasedWindow& window) {
  std::vector<KernelPiece> pieces;
  for (int64_t phase = 0; phase < window.Phases(); ++phase) {
    const Patches patches(conv, window, phase, nullptr);
    for (int64_t group = 0; group < conv.groups && patches.SegmentCount(group) > 0; ++group) {
      const int64_t first = group * conv.GroupOutputs();
      const Range lanes = {first / kLanes * kLanes, first + conv.GroupOutputs()};
      for (const Range outputs : EvenCut::AtMost(lanes, kMostGradientBlocks * kLanes, kLanes)) {
        for (const Range span : EvenCut::AtMost(patches.SegmentCount(group), kMostGradientSegments))
          pieces.push_back({phase, group, span, {Max(first, outputs.begin), outputs.end}});
      }
    }
  }
  return pieces;
}

void SumPiece(const Stage& stage, const Patches& patches, const KernelPiece& piece, Share share,
              float* dkernel) {
  const Tuning& tuning = ActiveTuning();
  const Conv& conv = stage.conv;
  Scratch& scratch = ThreadScratch();
  const int64_t block = piece.outputs.begin / kLanes, count = piece.segments.size();
  const int64_t pitch = (Blocks(piece.outputs.end) - block) * kLanes,
                plane = conv.OutputPlaneSize();
  const auto for_each_sum = [&](const auto& visit) {
    std::for_each(scratch.matrix, scratch.matrix + count * kLanes * pitch, visit);
  };
  for_each_sum([](float& sum) { sum = 0; });
  Totals totals;

  KernelRows rows[kMostGradientSegments];
  const Range lanes = {piece.outputs.begin - block * kLanes, piece.outputs.end - block * kLanes};
  OuterProduct product = {rows,
                          count,
                          Advanced(stage.dy, block * plane, conv.output_type),
                          patches.SourceBytes(),
                          patches.TargetStep(),
                          plane,
                          lanes,
                          scratch.matrix};
  patches.FindSegments(piece.group, piece.segments, scratch.segments);
  const EvenCut chunks = EvenCut::AtMost(patches.Pixels(), tuning.gradient_pixels);
  const Range taken = share.Of(chunks.pieces());
  for (int64_t i = 0; i < taken.size(); ++i) {
    if (i > 0 && i % tuning.float_sum_partials == 0) totals.Drain(for_each_sum);
    patches.FindChunk(chunks[taken.begin + i], scratch.chunk);
    patches.Widen(scratch.chunk, scratch.segments, count);
    if (conv.output_type != Number::kF32) {
      patches.WidenGradient(scratch.chunk, stage.dy, {block, Blocks(piece.outputs.end)});
      product.gradient = scratch.chunk.gradient.Block(block);
      product.gradient_plane = scratch.chunk.gradient.Plane();
    }
    patches.Locate(scratch.chunk, scratch.segments, count, rows);
    conv.microkernel->MultiplyOuter(product);
  }
  totals.Restore(for_each_sum);

  const KernelStrides strides = conv.Strides();
  dkernel += (piece.outputs.begin - piece.group * conv.GroupOutputs()) * strides.output;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t row = 0; row < scratch.segments[i].count; ++row) {
      const float* from = scratch.matrix + (i * kLanes + row) * pitch + lanes.begin;
      float* to = dkernel + scratch.segments[i].weights + row * strides.input;
      if (strides.output == 1) std::copy_n(from, lanes.size(), to);
      for (int64_t j = 0; strides.output != 1 && j < lanes.size(); ++j)
        to[j * strides.output] = from[j];
    }
  }
}

}  // namespace

void KernelGradientAsProduct(Workers& workers, const Stage& stage) {
  const Conv& conv = stage.conv;
  const PhasedWindow window(conv.window);
  const std::vector<KernelPiece> pieces = CutKernel(conv, window);
  const int64_t pixels = CeilDiv(conv.examples * conv.window.OutPixels(), window.Phases());
  const int64_t threads = ThreadsFor(workers, 1. * pixels * Blocks(conv.KernelSize()) / 2);
  const auto sum = [&](int64_t i, Share share, float* dkernel) {
    SumPiece(stage, Patches(conv, window, pieces[i].phase, stage.x), pieces[i], share, dkernel);
  };
  SumShares(workers, stage, {threads, int64_t(pieces.size())}, kGradientTasksPerThread,
            CeilDiv(pixels, ActiveTuning().gradient_pixels), sum);
}

}  // namespace jb::nn
