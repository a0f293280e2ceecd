// Convolutions of one tap with a packed kernel. Their patches are the pixels themselves, so they
// need none of a product's tables, which take much of its time where groups have few inputs.
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"
#include "nn/widened.h"

namespace jb::nn {
namespace {

class Pointwise final : public ImageWriter {
 public:
  explicit Pointwise(const Stage& stage) : ImageWriter(stage), offsets_(conv_.inputs) {
    const int64_t plane = widens_ ? widened_plane_ : conv_.InputPlaneSize();
    const int64_t width = WidthOf(widens_ ? Number::kF32 : conv_.input_type);
    ForEachShuffled(conv_.inputs, conv_.shuffled_groups, [&](uint64_t stored, int64_t input) {
      offsets_[input] = (stored / kLanes * plane + stored % kLanes) * width;
    });
    for (int64_t term = 0; conv_.paired && term < conv_.inputs / 2; ++term)
      offsets_[term] = offsets_[2 * term];
  }

  void WriteAll(Workers& workers) const override {
    const ProductTasks tasks(workers, conv_, 1, {0, conv_.outputs});
    ParallelFor(workers, tasks.workload(), [&](int64_t task) {
      Write(tasks.PixelsOf(task, conv_.examples * pixels_), tasks.ChannelsOf(task), stage_.x,
            stage_.y);
    });
  }

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    const int64_t width = conv_.window[kWidth].out, first = example * pixels_;
    Write({first + rows.begin * width, first + rows.end * width}, {0, conv_.outputs}, x, y);
  }

 private:
  // The first pixel of the first block would go to `start` in it.
  struct Target {
    float* data;
    int64_t start, plane;
    bool is_result;
  };

  // Some inputs of a chunk, in f32.
  struct Widening {
    const float* x = nullptr;
    int64_t first_input = 0;
    const float* copy = nullptr;  // Where the first block would lie.
  };

  void Write(Range all, Range channels, const float* x, float* y) const {
    const int64_t tile = conv_.microkernel->tile_pixels, plane = conv_.OutputPlaneSize();
    Widening latest;
    // Calls visit(the example's x, its offset in y, the chunk).
    const auto for_chunks = [&](int64_t most, const auto& visit) {
      ForEachPart(all, pixels_, [&](int64_t n, Range pixels) {
        for (const Range chunk : EvenCut::AtMost(pixels, most, tile)) {
          visit(Advanced(x, n * conv_.InputExampleSize(), conv_.input_type),
                n * conv_.OutputExampleSize(), chunk);
        }
      });
    };
    if (conv_.output_type == Number::kF32 || rounds_) {
      return ForEachSpan(channels, [&](Range own, Range span) {
        for_chunks(chunk_pixels_, [&](const float* source, int64_t at, Range chunk) {
          Multiply(chunk, own, span, source, {y, at, plane, true}, latest);
        });
      });
    }
    // Sums wait in the first-level cache for their post-ops and their rounding.
    for_chunks(kRoundedPixels, [&](const float* source, int64_t at, Range chunk) {
      const int64_t wide_plane = (chunk.size() | 1) * kLanes;
      for (const Range some : EvenCut::AtMost(channels, kMostTileChannels, kMostTileChannels / 2)) {
        const Range blocks = {some.begin / kLanes, Blocks(some.end)};
        float* const sums = ThreadScratch().wide.Room(blocks.size() * wide_plane);
        const int64_t start = -blocks.begin * wide_plane - chunk.begin * kLanes;
        ForEachSpan(some, [&](Range own, Range span) {
          Multiply(chunk, own, span, source, {sums, start, wide_plane, false}, latest);
        });
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          Finish(block, chunk.size(), sums + (block - blocks.begin) * wide_plane, Number::kF32, y,
                 at + block * plane + chunk.begin * kLanes);
        }
      }
    });
  }

  // Calls visit(some of the channels, a span). A group zeros the lanes after its own, so it must be
  // complete before the next one has sums there.
  template <class Visit>
  void ForEachSpan(Range channels, const Visit& visit) const {
    const int64_t size = spans_.pieces() > 1 ? conv_.GroupOutputs() : conv_.outputs;
    ForEachPart(channels, size, [&](int64_t group, Range part) {
      for (const Range span : spans_)
        visit(Range{group * size + part.begin, group * size + part.end}, span);
    });
  }

  void Multiply(Range chunk, Range channels, Range span, const float* x, const Target& target,
                Widening& latest) const {
    const int64_t outputs = conv_.GroupOutputs();
    const bool is_last = span.end == terms_;
    PixelProduct product;
    product.terms = span.size(), product.pixels = chunk.size();
    product.weights_plane = terms_ * kLanes;
    product.targets = nullptr, product.target_step = kLanes, product.target_plane = target.plane;
    product.dense = false, product.accumulates = span.begin > 0, product.leads = leads_;
    product.are_in_order = conv_.shuffled_groups == 1 && (conv_.groups == 1 || terms_ % 4 == 0);
    x = Advanced(x, chunk.begin * kLanes, conv_.input_type);
    ForEachPart(channels, outputs, [&](int64_t group, Range part) {
      const int64_t first = group * outputs, block = (first + part.begin) / kLanes;
      product.lanes = {first + part.begin - block * kLanes, first + part.end - block * kLanes};
      product.pads = is_last && first + part.end == conv_.outputs;
      const Range inputs = {group * terms_ + span.begin, group * terms_ + span.end};
      product.source = widens_ ? Widen(x, chunk.size(), inputs, latest) : x;
      product.offsets = offsets_.data() + inputs.begin;
      product.weights = stage_.kernel + block * product.weights_plane + span.begin * kLanes;
      const int64_t later = Blocks(product.lanes.end) * product.weights_plane - span.begin * kLanes;
      product.next_weights = !is_large_ ? 0 : is_last ? later : span.size() * kLanes;
      const int64_t at = target.start + block * target.plane + chunk.begin * kLanes;
      const Epilogue epilogue = epilogue_.At(block, at);
      product.target =
          Advanced(target.data, at, target.is_result ? conv_.output_type : Number::kF32);
      product.epilogue = is_last && target.is_result ? &epilogue : nullptr;
      conv_.microkernel->MultiplyAdjacent(product);
    });
  }

  const float* Widen(const float* x, int64_t pixels, Range inputs, Widening& latest) const {
    if (latest.x == x && latest.first_input == inputs.begin) return latest.copy;
    const int64_t first = inputs.begin / kLanes, plane = conv_.InputPlaneSize();
    const int64_t blocks = Blocks(inputs.end) - first;
    const Number type = conv_.input_type;
    float* const copy = ThreadScratch().inputs.Room(blocks * widened_plane_);
    WidenRuns(*conv_.kernels, Advanced(x, first * plane, type), type, pixels * kLanes, copy, blocks,
              plane, widened_plane_);
    latest = {x, inputs.begin, Advanced(copy, -first * widened_plane_, Number::kF32)};
    return latest.copy;
  }

  const Conv& conv_ = stage_.conv;
  const int64_t terms_ = conv_.GroupInputs() / conv_.TermInputs();
  const int64_t pixels_ = conv_.window.OutPixels();
  const EvenCut spans_ = EvenCut::AtMost(terms_, ActiveTuning().span_segments* kLanes, kLanes);
  const bool is_large_ = terms_ * conv_.GroupOutputs() > kPointwiseWeights / conv_.TermInputs();
  const bool leads_ = conv_.examples * Max(conv_.InputExampleSize(), conv_.OutputExampleSize()) >
                      ActiveTuning().prefetch_bytes / int64_t{sizeof(float)};
  // Whether the microkernel does, in its registers.
  const bool rounds_ = conv_.microkernel->rounds_to_bf16 && conv_.output_type == Number::kBf16 &&
                       spans_.pieces() == 1 && !epilogue_.HasRest();
  // Whether each group's inputs for a chunk are copied to f32, just before they are multiplied.
  const bool widens_ = conv_.input_type != Number::kF32 && !conv_.paired;
  // Such a copy has whole blocks.
  const int64_t chunk_pixels_ =
      kPointwiseFloats * (is_large_ ? kLongChunk : 1) / Max(spans_[0].size(), widens_ ? kLanes : 1);
  const int64_t widened_plane_ = (Min(Max(chunk_pixels_, kRoundedPixels), pixels_) | 1) * kLanes;
  std::vector<uintptr_t> offsets_;  // Of each term from its pixel, in bytes.
};

}  // namespace

std::unique_ptr<ImageWriter> PointwiseWriter(const Stage& stage) {
  return std::make_unique<Pointwise>(stage);
}

}  // namespace jb::nn
