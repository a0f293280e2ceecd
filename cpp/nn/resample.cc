// Resizing: along each axis, every position of the target is a weighted sum of the source's.
#include "nn/writer.h"

namespace jb::nn {
namespace {

// The terms whose weights are not 0. Without a matrix, those of the identity.
SampledAxis SamplesOf(const WindowAxis& axis, const float* matrix) {
  SampledAxis samples = {{0}, {}, {}};
  for (int64_t target = 0; target < axis.out; ++target) {
    for (int64_t source = matrix ? 0 : target; source < (matrix ? axis.in : target + 1); ++source) {
      const float weight = matrix ? matrix[target * axis.in + source] : 1;
      if (weight != 0) samples.sources.push_back(source), samples.weights.push_back(weight);
    }
    samples.starts.push_back(samples.sources.size());
  }
  return samples;
}

}  // namespace

void Resample(Workers& workers, Stage& stage) {
  const Conv& conv = stage.conv;
  const float* const matrices[] = {stage.depth_matrix, stage.height_matrix, stage.width_matrix};
  for (int axis = 0; axis < kAxes; ++axis) {
    if (stage.samples[axis].starts.empty())
      stage.samples[axis] = SamplesOf(conv.window[axis], matrices[axis]);
  }
  const WindowAxis &height = conv.window[kHeight], &width = conv.window[kWidth];
  const SampledAxis &depths = stage.samples[kDepth], &rows = stage.samples[kHeight],
                    &cols = stage.samples[kWidth];
  const PackedEpilogue epilogue(stage.post_ops, conv);
  const int64_t blocks = Blocks(conv.outputs), planes = conv.examples * blocks;
  const int64_t line = width.in * kLanes, lines = conv.window[kDepth].out * height.out;
  const double pixels = conv.window.InPixels() + conv.window.OutPixels();
  const int64_t threads = ThreadsFor(workers, planes * pixels * kStencilPixelOperations);
  const EvenCut cut = EvenCut::Into(planes * lines, threads * kBandTasksPerThread);

  const auto write = [&, offsets = std::vector<int64_t>(), weights = std::vector<float>(),
                      mixed = AlignedFloats()](int64_t task) mutable {
    const Samples samples = {cols.starts.data(), cols.sources.data(), cols.weights.data()};
    ForEachPart(cut[task], lines, [&](int64_t plane, Range part) {
      const int64_t block = plane % blocks;
      for (int64_t index = part.begin; index < part.end; ++index) {
        const int64_t depth = index / height.out, row = index % height.out;
        offsets.clear();
        weights.clear();
        for (int64_t i = depths.starts[depth]; i < depths.starts[depth + 1]; ++i) {
          for (int64_t j = rows.starts[row]; j < rows.starts[row + 1]; ++j) {
            offsets.push_back((depths.sources[i] * height.in + rows.sources[j]) * line);
            weights.push_back(depths.weights[i] * rows.weights[j]);
          }
        }
        const int64_t at = (plane * lines + index) * width.out * kLanes;
        conv.kernels->ResampleRow(
            {Advanced(stage.x, plane * conv.InputPlaneSize(), conv.input_type), offsets.data(),
             weights.data(), int64_t(offsets.size()), width.in, width.out,
             LanesOf(block, conv.outputs), samples, mixed.Room(line)},
            epilogue.At(block, at), Advanced(stage.y, at, conv.output_type));
      }
    });
  };
  ParallelFor(workers, {threads, cut.pieces()}, write);
}

}  // namespace jb::nn
