#include "nn/shuffled_stages.h"

#include <utility>

namespace jb::nn {
namespace {

// Gives a depthwise stage its channels in the order that they have before a shuffle.
void Unshuffle(Stage& stage, int64_t groups, AlignedFloats& room) {
  const int64_t channels = stage.conv.outputs, taps = stage.conv.window.Taps();
  float* const kernel = room.Zeros(stage.conv.KernelFloats() + 2 * channels);
  float *const scale = kernel + stage.conv.KernelFloats(), *const bias = scale + channels;
  Epilogue& epilogue = stage.epilogue;
  const KernelStrides strides = stage.conv.Strides();
  ForEachShuffled(channels, groups, [&](int64_t before, int64_t after) {
    for (int64_t tap = 0; tap < taps; ++tap)
      kernel[strides.At(tap, before, 0, 0)] = stage.kernel[strides.At(tap, after, 0, 0)];
    if (epilogue.scale) scale[before] = epilogue.scale[after];
    if (epilogue.bias) bias[before] = epilogue.bias[after];
  });
  stage.kernel = kernel;
  if (epilogue.scale) epilogue.scale = scale;
  if (epilogue.bias) epilogue.bias = bias;
}

}  // namespace

std::vector<AlignedFloats> AbsorbShuffles(std::vector<Stage>& stages) {
  std::vector<AlignedFloats> weights;
  for (size_t i = 0; i + 1 < stages.size(); ++i) {
    Stage &shuffle = stages[i], &next = stages[i + 1];
    if (shuffle.kind != Stage::kShuffle || !shuffle.epilogue.empty() || next.kind != Stage::kConv)
      continue;
    if (next.conv.IsDepthwise() && !next.epilogue.residual) {
      Unshuffle(next, shuffle.conv.groups, weights.emplace_back());
      for (int axis = 0; axis < kAxes; ++axis)
        shuffle.conv.window.axes[axis] = {next.conv.window[axis].out, next.conv.window[axis].out};
      std::swap(shuffle, next);
    } else if (SuitsPointwise(next.conv)) {
      next.conv.shuffled_groups = shuffle.conv.groups;
      stages.erase(stages.begin() + i);
    }
  }
  return weights;
}

}  // namespace jb::nn
