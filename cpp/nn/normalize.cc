// Stages that mix no pixels but in sums over all: post-ops, moments, layer norms and gradients.
#include "nn/writer.h"

namespace jb::nn {
namespace {

// Kernels give two blocks of sums for each block of channels.
constexpr int64_t kBlockSums = 2 * kLanes;

// Each task has its own totals. Adding those in a fixed order keeps the results repeatable.
class ChannelTotals {
 public:
  ChannelTotals(const Stage& stage, int64_t tasks)
      : stage_(stage),
        size_(Blocks(stage.conv.outputs) * kBlockSums),
        totals_(stage.sums ? Max(tasks, 1) * size_ : 0) {}

  void Drain(int64_t task, Range blocks, float* sums) {
    double* const totals = &totals_[task * size_ + blocks.begin * kBlockSums];
    for (int64_t i = 0; i < blocks.size() * kBlockSums; ++i)
      totals[i] += std::exchange(sums[i], 0.f);
  }

  void Store() {
    for (size_t first = size_; first < totals_.size(); first += size_) {
      for (int64_t i = 0; i < size_; ++i) totals_[i] += totals_[first + i];
    }
    for (int64_t channel = 0; stage_.sums && channel < stage_.conv.outputs; ++channel) {
      const double* total = &totals_[channel / kLanes * kBlockSums + channel % kLanes];
      stage_.sums[channel] = total[0];
      if (stage_.weighted_sums) stage_.weighted_sums[channel] = total[kLanes];
    }
  }

 private:
  const Stage& stage_;
  const int64_t size_;
  std::vector<double> totals_;
};

// Calls pass(block, offset, pixels, sums) on chunks that cover the image, in memory order.
template <class Pass>
void ForEachChunk(Workers& workers, const Stage& stage, Pass pass) {
  const Conv& conv = stage.conv;
  const Area area = conv.window.Out();
  const int64_t blocks = Blocks(conv.outputs), pixels = area.Pixels(), padded = blocks * kLanes;
  const PackedEpilogue epilogue(stage.post_ops, conv);
  std::vector<float> vectors(3 * padded);
  const auto in_blocks = [&](int i, const float* values) {
    if (values) std::copy_n(values, conv.outputs, &vectors[i * padded]);
    return &vectors[i * padded];
  };
  const float *center = in_blocks(0, stage.center), *slope = in_blocks(1, stage.slope),
              *offset = in_blocks(2, stage.offset);

  const int64_t all = conv.examples * blocks * pixels, terms = ActiveTuning().float_sum_terms;
  const int64_t threads = ThreadsFor(workers, all * kLanes);
  // Each task's totals cost as much as a pass over a few dozen pixels.
  const int64_t most = CeilDiv(conv.examples * pixels, threads * terms);
  const EvenCut cut = EvenCut::Into(all, TasksFor(threads, Min(most, kSumTasksPerThread)));
  ChannelTotals totals(stage, cut.pieces());
  ParallelFor(workers, {threads, cut.pieces()}, [&](int64_t task) {
    ForEachPart(cut[task], pixels, [&](int64_t plane, Range part) {
      const int64_t block = plane % blocks, lane = block * kLanes;
      area.AllRuns(part, terms, [&](int64_t first, int64_t count) {
        const int64_t at = (plane * area.StoredPixels() + first) * kLanes;
        float sums[kBlockSums] = {};
        pass({center + lane, slope + lane, offset + lane, epilogue.At(block, at, plane / blocks),
              LanesOf(block, conv.outputs)},
             at, count, sums);
        if (stage.sums) totals.Drain(task, {block, block + 1}, sums);
        return true;
      });
    });
  });
  totals.Store();
}

// Calls pass(layers, offset, sums) on tiles of pixels that cover the image.
template <class Pass>
void ForEachTile(Workers& workers, const Stage& stage, Pass pass) {
  const Conv& conv = stage.conv;
  const int64_t blocks = Blocks(conv.outputs), pixels = conv.window.OutPixels();
  const PackedEpilogue epilogue(stage.post_ops, conv);
  const int64_t tiles = CeilDiv(pixels, kLayerPixels), terms = ActiveTuning().float_sum_terms;
  const int64_t threads = ThreadsFor(workers, 16. * conv.examples * pixels * blocks);
  const EvenCut cut = EvenCut::Into(conv.examples * tiles, TasksFor(threads, kSumTasksPerThread));
  ChannelTotals totals(stage, cut.pieces());
  ParallelFor(workers, {threads, cut.pieces()}, [&](int64_t task) {
    std::vector<float> sums(stage.sums ? blocks * kBlockSums : 0);
    for (int64_t tile = cut[task].begin, end = cut[task].end, added = 1; tile < end;
         ++tile, ++added) {
      const int64_t pixel = tile % tiles * kLayerPixels,
                    at = (tile / tiles * blocks * pixels + pixel) * kLanes;
      pass({conv.outputs, pixels * kLanes, Min(kLayerPixels, pixels - pixel), stage.epsilon,
            stage.centered, epilogue.At(0, at)},
           at, sums.data());
      if (stage.sums && (added % terms == 0 || tile + 1 == end))
        totals.Drain(task, {0, blocks}, sums.data());
    }
  });
  totals.Store();
}

}  // namespace

void ApplyPostOps(Workers& workers, Stage& stage) {
  ForEachChunk(workers, stage, [&](const ChannelBlock& block, int64_t at, int64_t pixels, float*) {
    const Conv& conv = stage.conv;
    conv.kernels->ApplyEpilogue(block.epilogue, block.lanes, pixels,
                                Advanced(stage.x, at, conv.input_type), conv.input_type,
                                Advanced(stage.y, at, conv.output_type));
  });
}

void Moments(Workers& workers, Stage& stage) {
  ForEachChunk(workers, stage,
               [&](const ChannelBlock& block, int64_t at, int64_t count, float* sums) {
                 stage.conv.kernels->SumMoments(block, count,
                                                Advanced(stage.x, at, block.epilogue.type), sums);
               });
}

void PostOpGradient(Workers& workers, Stage& stage) {
  stage.center = stage.post_ops.Take(0).values;
  ForEachChunk(workers, stage,
               [&](const ChannelBlock& block, int64_t at, int64_t count, float* sums) {
                 const auto from = [&](float* image) {
                   return image ? Advanced(image, at, block.epilogue.type) : nullptr;
                 };
                 stage.conv.kernels->PullBackPixels(block, count, from(stage.x), from(stage.dy),
                                                    from(stage.dx), from(stage.dresidual), sums);
               });
}

void LayerNorm(Workers& workers, Stage& stage) {
  ForEachTile(workers, stage, [&](const Layers& layers, int64_t at, float*) {
    stage.conv.kernels->NormalizeLayers(layers, Advanced(stage.x, at, layers.epilogue.type),
                                        Advanced(stage.y, at, layers.epilogue.type));
  });
}

void LayerNormGradient(Workers& workers, Stage& stage) {
  stage.post_ops = {{PostOp::kMultiply, PostOp::kVector, stage.scale}};
  ForEachTile(workers, stage, [&](const Layers& layers, int64_t at, float* sums) {
    stage.conv.kernels->PullBackLayers(layers, stage.x + at, stage.dy + at, stage.dx + at, sums);
  });
}

}  // namespace jb::nn
