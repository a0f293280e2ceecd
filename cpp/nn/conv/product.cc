// Runs a ProductPlan.
#include "nn/conv/product.h"

#include <algorithm>
#include <vector>

#include "base/even_cut.h"
#include "nn/conv/product_plan.h"
#include "nn/conv/scratch.h"
#include "nn/conv/totals.h"

namespace jb::nn {
namespace {

// Each thread has its own copy, which remembers the weights that are packed in its scratch.
class ProductTask {
 public:
  ProductTask(const ConvPass& pass, const Patches& patches, const ProductPlan& plan,
              const float* bias)
      : pass_(pass), patches_(patches), plan_(plan), bias_(bias) {}

  void operator()(int64_t task) {
    const Range channels = plan_.ChannelsOf(task);
    const int64_t size = pass_.TargetChannels() / pass_.conv.groups;
    for (int64_t group = channels.begin / size; group * size < channels.end; ++group) {
      const Range own = {Max(channels.begin, group * size), Min(channels.end, (group + 1) * size)};
      const float* weights = pass_.kernel + (own.begin - group * size) * LaneStride();
      WriteGroup(group, own, plan_.ChunksOf(task), weights);
    }
  }

 private:
  // Between the weights of neighbouring channels of the target.
  int64_t LaneStride() const { return pass_.forward() ? 1 : pass_.conv.outputs; }

  float* TargetOf(const Chunk& chunk, int64_t block) const {
    const int64_t plane = chunk.example * Blocks(pass_.TargetChannels()) + block;
    return pass_.target + (plane * patches_.Pixels() + chunk.pixels.begin) * kLanes;
  }

  template <class Visit>
  void ForEachSum(Range channels, Range chunks, const Visit& visit) const {
    for (int64_t i = chunks.begin; i < chunks.end; ++i) {
      const Chunk chunk = plan_.ChunkAt(i);
      for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
        float* sums = TargetOf(chunk, channel / kLanes) + channel % kLanes;
        for (int64_t pixel = 0; pixel < chunk.pixels.size(); ++pixel) visit(sums[pixel * kLanes]);
      }
    }
  }

  void WriteGroup(int64_t group, Range channels, Range chunks, const float* weights) {
    Scratch& scratch = ThreadScratch();
    const int64_t block = channels.begin / kLanes;
    const EvenCut slices = plan_.Slices(patches_.SegmentCount(group));
    Terms terms[kMostSliceSegments];
    Product product{};
    product.terms = terms;
    product.weights = scratch.matrix;
    product.target_plane = patches_.Pixels() * kLanes;
    product.lanes = {channels.begin - block * kLanes, channels.end - block * kLanes};
    Totals totals;
    const auto for_each_sum = [&](const auto& visit) { ForEachSum(channels, chunks, visit); };
    for (int64_t slice = 0; slice < slices.pieces(); ++slice) {
      if (slice > 0 && slice % plan_.slices_per_drain == 0) totals.Drain(for_each_sum);
      const Segment* segments = patches_.Segments(group) + slices[slice].begin;
      const bool finishes = slice + 1 == slices.pieces() && totals.empty();
      product.terms_count = slices[slice].size();
      product.epilogue = {slice == 0 ? bias_ + block * kLanes : nullptr,
                          finishes ? pass_.epilogue.activation : Activation::kNone};
      PackOnce(weights, segments, product.terms_count, product.lanes, scratch);
      for (int64_t i = chunks.begin; i < chunks.end; ++i) {
        const Chunk chunk = plan_.ChunkAt(i);
        product.source =
            patches_.Read(kernels_, segments, product.terms_count, chunk, scratch.stage, terms);
        product.target = TargetOf(chunk, block);
        product.pixels = chunk.pixels.size();
        kernels_.Multiply(product);
      }
    }
    if (totals.empty()) return;
    totals.Restore(for_each_sum);
    for_each_sum([&](float& sum) { sum = Activate(sum, pass_.epilogue.activation); });
  }

  void PackOnce(const float* weights, const Segment* segments, int64_t count, Range lanes,
                Scratch& scratch) {
    if (first_packed_ == weights + segments->weights) return;
    first_packed_ = weights + segments->weights;
    Packing packing{};
    packing.row_stride = pass_.forward() ? pass_.conv.outputs : 1;
    packing.lane_stride = LaneStride();
    packing.lanes = lanes;
    packing.panels = scratch.matrix;
    for (int64_t i = 0; i < count; ++i) packing.depth += segments[i].count;
    for (int64_t i = 0; i < count; ++i, packing.row += packing.count) {
      packing.source = weights + segments[i].weights;
      packing.count = segments[i].count;
      kernels_.Pack(packing);
    }
  }

  const Kernels& kernels_ = ActiveKernels();
  const ConvPass& pass_;
  const Patches& patches_;
  const ProductPlan& plan_;
  const float* const bias_;  // Whole blocks.
  const float* first_packed_ = nullptr;
};

}  // namespace

void ConvolveAsProduct(Workers& workers, const ConvPass& pass) {
  const Patches patches(pass.conv, pass.direction, pass.source);
  const ProductPlan plan = PlanProduct(workers, pass, patches);
  std::vector<float> bias(Blocks(pass.TargetChannels()) * kLanes);
  if (pass.epilogue.bias) std::copy_n(pass.epilogue.bias, pass.TargetChannels(), bias.begin());
  ParallelFor(workers, {plan.threads, plan.Tasks()}, ProductTask(pass, patches, plan, bias.data()));
}

}  // namespace jb::nn
