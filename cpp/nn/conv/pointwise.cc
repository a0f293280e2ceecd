// Convolutions of one tap with a packed kernel. Their patches are the pixels themselves, so they
// need none of a product's tables, which take much of its time where groups have few inputs.
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

class Pointwise final : public ImageWriter {
 public:
  explicit Pointwise(const Stage& stage) : ImageWriter(stage), offsets_(conv_.inputs) {
    const int64_t plane = conv_.InputPlaneSize();
    ForEachShuffled(conv_.inputs, conv_.shuffled_groups, [&](uint64_t stored, int64_t input) {
      offsets_[input] = (stored / kLanes * plane + stored % kLanes) * WidthOf(conv_.input_type);
    });
    for (int64_t term = 0; conv_.paired && term < conv_.inputs / 2; ++term)
      offsets_[term] = offsets_[2 * term];
  }

  void WriteAll(Workers& workers) const override {
    const ProductTasks tasks(workers, conv_, 1, {0, conv_.outputs});
    const int64_t pixels = conv_.window.OutPixels();
    ParallelFor(workers, tasks.workload(), [&](int64_t task) {
      ForEachPart(tasks.PixelsOf(task, conv_.examples * pixels), pixels,
                  [&](int64_t n, Range part) {
                    Write(n, part, tasks.ChannelsOf(task), stage_.x, stage_.y);
                  });
    });
  }

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    const int64_t width = conv_.window[kWidth].out;
    Write(example, {rows.begin * width, rows.end * width}, {0, conv_.outputs}, x, y);
  }

 private:
  void Write(int64_t example, Range pixels, Range channels, const float* x, float* y) const {
    const int64_t at = example * conv_.OutputExampleSize(), plane = conv_.OutputPlaneSize();
    const int64_t tile = conv_.microkernel->tile_pixels;
    x = Advanced(x, example * conv_.InputExampleSize(), conv_.input_type);
    if (conv_.output_type == Number::kF32 || rounds_) {
      const EvenCut chunks = EvenCut::AtMost(pixels, kPointwiseFloats / terms_, tile);
      return Multiply(chunks, channels, x, y, at, plane, true);
    }
    // Sums wait in the first-level cache for their post-ops and their rounding.
    for (const Range chunk : EvenCut::AtMost(pixels, kRoundedPixels, tile)) {
      const int64_t wide_plane = (chunk.size() | 1) * kLanes;
      for (const Range some : EvenCut::AtMost(channels, kMostTileChannels, kMostTileChannels / 2)) {
        const Range blocks = {some.begin / kLanes, Blocks(some.end)};
        float* const sums = ThreadScratch().wide.Room(blocks.size() * wide_plane);
        Multiply(EvenCut::Into(chunk, 1), some, x, sums,
                 -blocks.begin * wide_plane - chunk.begin * kLanes, wide_plane, false);
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          Finish(block, chunk.size(), sums + (block - blocks.begin) * wide_plane, Number::kF32, y,
                 at + block * plane + chunk.begin * kLanes);
        }
      }
    }
  }

  // The first pixel of the first block would go to `start` in the target.
  void Multiply(const EvenCut& chunks, Range channels, const float* x, float* target, int64_t start,
                int64_t plane, bool finishes) const {
    const int64_t outputs = conv_.GroupOutputs();
    PixelProduct product{};
    product.terms = terms_;
    product.weights_plane = terms_ * kLanes;
    product.target_step = kLanes;
    product.target_plane = plane;
    product.leads = leads_;
    ForEachPart(channels, outputs, [&](int64_t group, Range part) {
      const int64_t first = group * outputs, block = (first + part.begin) / kLanes;
      product.lanes = {first + part.begin - block * kLanes, first + part.end - block * kLanes};
      product.pads = first + part.end == conv_.outputs;
      product.offsets = offsets_.data() + group * terms_;
      product.weights = stage_.kernel + block * product.weights_plane;
      for (const Range chunk : chunks) {
        const int64_t at = start + block * plane + chunk.begin * kLanes;
        const Epilogue epilogue = epilogue_.At(block, at);
        product.source = Advanced(x, chunk.begin * kLanes, conv_.input_type);
        product.target = Advanced(target, at, finishes ? conv_.output_type : Number::kF32);
        product.epilogue = finishes ? &epilogue : nullptr;
        product.pixels = chunk.size();
        conv_.microkernel->MultiplyAdjacent(product);
      }
    });
  }

  const Conv& conv_ = stage_.conv;
  const int64_t terms_ = conv_.GroupInputs() / conv_.TermInputs();
  const bool leads_ = conv_.examples * Max(conv_.InputExampleSize(), conv_.OutputExampleSize()) >
                      ActiveTuning().prefetch_bytes / int64_t{sizeof(float)};
  // Whether the microkernel does, in its registers.
  const bool rounds_ = (conv_.microkernel->needs & kAvx512Bf16) && !epilogue_.HasRest();
  std::vector<uintptr_t> offsets_;  // Of each term from its pixel, in bytes.
};

}  // namespace

std::unique_ptr<ImageWriter> PointwiseWriter(const Stage& stage) {
  return std::make_unique<Pointwise>(stage);
}

}  // namespace jb::nn
