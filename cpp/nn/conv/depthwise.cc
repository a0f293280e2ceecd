#include "nn/conv/depthwise.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/even_cut.h"
#include "cpu/kernels.h"
#include "nn/stencil.h"

namespace jb::nn {

void ConvolveDepthwise(Workers& workers, const ConvPass& pass) {
  const Kernels& kernels = ActiveKernels();
  const Conv& conv = pass.conv;
  const int64_t channels = conv.inputs, blocks = Blocks(channels), taps = conv.Taps();
  const StencilPlan plan(conv.window, pass.direction, conv.examples, channels, pass.source);
  // For each block its taps, and then its bias.
  std::vector<float> packed(blocks * (taps + 1) * kLanes);
  for (int64_t tap = 0; tap < taps + (pass.epilogue.bias != nullptr); ++tap) {
    const float* row = tap < taps ? pass.kernel + tap * channels : pass.epilogue.bias;
    for (int64_t block = 0; block < blocks; ++block) {
      std::copy_n(row + block * kLanes, LanesOf(block, channels),
                  &packed[(block * (taps + 1) + tap) * kLanes]);
    }
  }
  plan.ForEachBand(workers, [&](int64_t plane, const Band& band) {
    const float* weights = &packed[plane % blocks * (taps + 1) * kLanes];
    kernels.ConvolveBand(plan.stencil(), band, weights,
                         {weights + taps * kLanes, pass.epilogue.activation},
                         pass.target + plane * plan.TargetFloats());
  });
}

void DepthwiseKernelGradient(Workers& workers, const Conv& conv, const float* x, const float* dy,
                             float* dkernel) {
  const Kernels& kernels = ActiveKernels();
  const int64_t channels = conv.inputs, blocks = Blocks(channels), taps = conv.Taps();
  const StencilPlan plan(conv.window, Direction::kForward, conv.examples, channels, x);
  // A task sums one block over a share of the examples. Adding the shares in a fixed order keeps
  // the result repeatable.
  const int64_t threads = plan.Threads(workers), size = blocks * taps * kLanes;
  const EvenCut shares =
      EvenCut::Into(conv.examples, threads * ActiveTuning().sum_tasks_per_thread);
  std::vector<float> sums(shares.pieces() * size);
  const auto sum_share = [&, totals = std::vector<double>()](int64_t task) mutable {
    totals.resize(taps * kLanes);
    TapSums own = {&sums[task * taps * kLanes], totals.data(), 0, {0, taps}, false};
    for (auto [example, end] = shares[task / blocks]; example < end; ++example) {
      const int64_t plane = example * blocks + task % blocks;
      kernels.CorrelateBand(plan.stencil(), plan.BandOf(plane, {0, conv.window.rows.out}),
                            dy + plane * plan.TargetFloats(), own);
    }
    if (!own.drained) return;
    for (int64_t i = 0; i < taps * kLanes; ++i) own.sums[i] += std::exchange(totals[i], 0);
  };
  ParallelFor(workers, {threads, shares.pieces() * blocks}, sum_share);
  for (int64_t share = 1; share < shares.pieces(); ++share) {
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[share * size + i];
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int64_t block = 0; block < blocks; ++block) {
      std::copy_n(&sums[(block * taps + tap) * kLanes], LanesOf(block, channels),
                  dkernel + tap * channels + block * kLanes);
    }
  }
}

}  // namespace jb::nn
