#include "nn/conv/product_plan.h"

#include "base/even_cut.h"
#include "cpu/workload.h"

namespace jb::nn {
namespace {

// Cuts fall at whole register tiles of the widest instruction set.
constexpr int64_t kWidestTileChannels = kWidestTileBlocks * kLanes;
static_assert(kMostSliceSegments * kLanes * kWidestTileChannels <= kMatrixFloats);
static_assert(kMostSliceSegments * kLanes * kWidestTilePixels <= kStageFloats);

}  // namespace

ProductPlan PlanProduct(const Workers& workers, const ConvPass& pass, const Patches& patches) {
  const Tuning& tuning = ActiveTuning();
  const int64_t channel_count = pass.TargetChannels(), segments = patches.SegmentCount(0);
  const int64_t all_pixels = pass.conv.examples * patches.Pixels();
  const double products = static_cast<double>(all_pixels) * Blocks(channel_count) * segments;
  const int64_t threads = ThreadsFor(workers, products * kLanes / 2);
  const bool mostly_weights = all_pixels < channel_count;

  // The most floats of a patch in one slice. Groups that start within a block may have more
  // segments than the first.
  const EvenCut slices = EvenCut::AtMost(segments, tuning.slice_segments);
  const bool grouped = pass.conv.groups > 1;
  const int64_t depth = (grouped ? tuning.slice_segments : slices[0].size()) * kLanes;

  EvenCut channels = EvenCut::AtMost(channel_count, kMatrixFloats / depth, kWidestTileChannels);
  if (mostly_weights && threads > 1) {
    const int64_t round = threads * tuning.weight_tasks_per_thread;
    channels = EvenCut::Into(channel_count, CeilDiv(channels.pieces(), round) * round,
                             kWidestTileChannels);
  }

  int64_t chunk_pixels = Max(tuning.chunk_floats / depth, tuning.least_chunk_pixels);
  if (!patches.InPlace()) chunk_pixels = Min(chunk_pixels, kStageFloats / depth);
  const EvenCut pixels = EvenCut::AtMost(patches.Pixels(), chunk_pixels, kWidestTilePixels);

  // Where tasks cannot share packed weights, there are no more than caches and threads need.
  const bool repacks = grouped || slices.pieces() > 1;
  const int64_t for_cache =
      CeilDiv(all_pixels, repacks ? tuning.repacking_task_pixels : tuning.task_pixels);
  const int64_t for_threads =
      CeilDiv(threads * (repacks ? 1 : tuning.product_tasks_per_thread), channels.pieces());
  const EvenCut chunks =
      EvenCut::Into(pass.conv.examples * pixels.pieces(),
                    mostly_weights && !repacks ? 1 : Max(for_cache, for_threads));
  return {threads, tuning.slice_segments, tuning.float_sum_partials, channels, pixels, chunks};
}

}  // namespace jb::nn
