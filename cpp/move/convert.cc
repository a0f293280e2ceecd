#include "move/convert.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "base/error.h"
#include "cpu/isa.h"
#include "layout/sizes.h"
#include "move/converter.h"
#include "move/copy/copy.h"
#include "move/footprint.h"

namespace jb {
namespace {

using Extents = SmallVector<int64_t, kMaxRank + 2>;

Scales BindScales(const Conversion& conversion, const Tensor& source) {
  Scales scales;
  for (int axis = 0; axis < source.view.axes.size(); ++axis) scales.steps.push_back(0);
  if (!conversion.scale) return scales;
  const Ints shape = conversion.scale->shape, batch = source.batch_shape;
  Require(shape == conversion.zero_point->shape, "the scale has the shape ", shape,
          " and the zero point ", conversion.zero_point->shape);
  const int rank = source.descriptor.rank();
  const bool batched = shape.size == batch.size + rank && shape.First(batch.size) == batch;
  Require(batched || shape.size == rank, "a scale of shape ", shape, " fits neither ", rank,
          " axes nor the batch shape ", batch, " before them");
  int64_t step = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t extent = shape[shape.size - rank + axis], size = source.view.axes[axis + 1].size;
    const int64_t least = source.descriptor.sizes[axis] == kRunTimeSize
                              ? size - source.descriptor.BlockProduct(axis) + 1
                              : size;
    Require(extent == 1 || (extent >= least && extent <= size), "there are ", extent,
            " scales along axis ", axis, " of size ", size);
    if (extent > 1) scales.steps[axis + 1] = step;
    step *= extent;
  }
  if (batched) scales.steps[0] = step;
  scales.scale = reinterpret_cast<const float*>(conversion.scale->data);
  scales.zero_point = reinterpret_cast<const float*>(conversion.zero_point->data);
  scales.count = CountElements(*conversion.scale);
  Require(scales.count > 0 || source.bytes == 0, "there are no scales");
  return scales;
}

// Cuts the tensors into chunks of whole blocks. Each is converted as it lies in the source, into a
// stage that stays in the cache, and copied from there. So any copy can convert.
class Chunks {
 public:
  Chunks(const View& source, const View& target, int64_t result_bytes)
      : source_(source), target_(target), result_bytes_(result_bytes) {
    for (int axis = 0; axis < target.axes.size(); ++axis) {
      const int64_t block = std::lcm(BlockOf(source, axis), BlockOf(target, axis));
      extents_.push_back(Min(block, target.axes[axis].capacity));
    }
    while (Slots() * target.width * 3 < ActiveTuning().converted_bytes * 2 && Grow()) continue;
  }

  void Run(Workers& workers, const Conversion& conversion, const Scales& scales,
           int64_t first_scale) const {
    int64_t count = 1;
    for (int axis = 0; axis < extents_.size(); ++axis) count *= ChunksAlong(axis);
    const Workload workload = WorkloadOfMove(workers, count, Max(BytesOf(source_), BytesOf(target_)));
    const EvenCut cut = EvenCut::Into(count, workload.tasks);
    const int64_t stage_bytes = IsInPlace() ? 0 : Slots() * target_.width + 2 * kLineBytes;
    ParallelFor(workers, workload, [&](int64_t task) {
      const KeepSubnormals exact;
      Converter converter(conversion.from, conversion.to, scales);
      const std::unique_ptr<char[]> stage(new char[stage_bytes]);
      for (int64_t i = cut[task].begin; i < cut[task].end; ++i) {
        Chunk chunk = Locate(i, scales);
        chunk.first_scale += first_scale;
        RunChunk(chunk, converter, stage.get(), stage_bytes);
      }
    });
  }

 private:
  struct Chunk {
    View source, target;
    int64_t first_scale;
  };

  int64_t ChunksAlong(int axis) const { return CeilDiv(target_.axes[axis].capacity, extents_[axis]); }

  // Those of the source that a chunk covers.
  int64_t SlotsAlong(int axis, int64_t size) const {
    const int64_t block = BlockOf(source_, axis);
    return CeilDiv(size, block) * block;
  }
  int64_t Slots() const {
    int64_t slots = 1;
    for (int axis = 0; axis < extents_.size(); ++axis) {
      slots *= SlotsAlong(axis, Min(extents_[axis], Max(source_.axes[axis].size, 1)));
    }
    return slots;
  }

  // Lengthens the runs of the side that has the shorter.
  bool Grow() {
    int shortest = -1;
    int64_t least = INT64_MAX;
    for (const View* view : {&source_, &target_}) {
      for (int axis = 0; axis < extents_.size(); ++axis) {
        if (extents_[axis] == target_.axes[axis].capacity) continue;
        const int64_t run = OffsetAlong(*view, axis, extents_[axis]);
        if (run < least) least = run, shortest = axis;
      }
    }
    if (shortest < 0) return false;
    extents_[shortest] = Min(2 * extents_[shortest], target_.axes[shortest].capacity);
    return true;
  }

  // Whether the target is laid out as the source, and has no padding to be zeroed.
  bool IsInPlace() const {
    const auto alike = [](const Digit& a, const Digit& b) {
      return a.axis == b.axis && a.extent == b.extent && a.weight == b.weight;
    };
    return std::equal(source_.digits.begin(), source_.digits.end(), target_.digits.begin(),
                      target_.digits.end(), alike) &&
           std::all_of(source_.axes.begin(), source_.axes.end(),
                       [](const Axis& axis) { return axis.size == axis.capacity; });
  }

  // Chunks are numbered in the order of the target's addresses.
  Chunk Locate(int64_t index, const Scales& scales) const {
    Chunk chunk = {source_, target_, 0};
    for (int digit = extents_.size() - 1; digit >= 0; --digit) {
      const int axis = target_.digits[digit].axis;
      const int64_t count = ChunksAlong(axis), first = index % count * extents_[axis];
      index /= count;
      const int64_t room = Min(extents_[axis], target_.axes[axis].capacity - first);
      const int64_t size = std::clamp<int64_t>(source_.axes[axis].size - first, 0, room);
      Narrow(chunk.source, axis, size ? first : 0, {size, SlotsAlong(axis, size)});
      Narrow(chunk.target, axis, first, {size, room});
      chunk.first_scale += first * scales.steps[axis];
    }
    return chunk;
  }

  void RunChunk(const Chunk& chunk, Converter& converter, char* stage, int64_t stage_bytes) const {
    if (!HasSlots(chunk.source)) return ZeroPadding(CallingThread(), chunk.target);
    View converted = chunk.target;
    if (stage_bytes) {
      converted = chunk.source;
      converted.data = stage + -reinterpret_cast<uintptr_t>(stage) % kLineBytes;
      converted.end = stage + stage_bytes;
      converted.width = target_.width;
      PackDigits(converted);
    }
    Lookahead lookahead = {};
    converter.Run(chunk.source, converted, chunk.first_scale, lookahead);
    if (stage_bytes) Copy(CallingThread(), converted, chunk.target, result_bytes_);
  }

  const View source_, target_;
  const int64_t result_bytes_;
  Extents extents_;
};

}  // namespace

void Convert(Workers& workers, const Conversion& conversion, const Tensor& source,
             const Buffer* sizes_operand, const Tensor& target) {
  RequireSameAxes(source, target);
  for (int axis = 0; axis < source.descriptor.rank(); ++axis) RequireSameSize(source, target, axis);
  const Scales scales = BindScales(conversion, source);
  const Sizes sizes(source, sizes_operand, target);
  if (target.bytes == 0) return;
  ForEachShape(workers, sizes, target.bytes, [&](const auto& select, int64_t example, Workers& helpers) {
    Chunks(select(source.view), select(target.view), target.bytes)
        .Run(helpers, conversion, scales, example * scales.steps[0]);
  });
}

}  // namespace jb
