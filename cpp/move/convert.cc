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

// Room for one chunk.
class Stage {
 public:
  Stage(int64_t slots, int64_t width)
      : width_(width),
        bytes_(slots * width + 2 * kLineBytes),
        memory_(slots ? new char[bytes_] : nullptr) {}

  // With the digits of `view`, and no gaps.
  View Like(View view) const {
    view.data = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes;
    view.end = memory_.get() + bytes_;
    view.width = width_;
    PackDigits(view);
    return view;
  }

 private:
  const int64_t width_, bytes_;
  const std::unique_ptr<char[]> memory_;
};

// Cuts the tensors into chunks of whole blocks, and converts each on its way through the cache: so
// any copy can convert. The copy comes on the side that has the fewer bytes.
class Chunks {
 public:
  Chunks(const View& source, const View& target, int64_t result_bytes)
      : source_(source), target_(target), result_bytes_(result_bytes) {
    const auto alike = [](const Digit& a, const Digit& b) {
      return a.axis == b.axis && a.extent == b.extent && a.weight == b.weight;
    };
    const bool same_layout = std::equal(source.digits.begin(), source.digits.end(),
                                        target.digits.begin(), target.digits.end(), alike);
    copies_first_ = !same_layout && target.width > source.width &&
                    BytesOf(target) / target.width < 2 * (BytesOf(source) / source.width);
    copies_last_ = !(same_layout || copies_first_) || result_bytes >= tuning_.streaming_bytes;
    for (int axis = 0; axis < target.axes.size(); ++axis) {
      const int64_t capacity = target.axes[axis].capacity;
      copies_last_ |= !copies_first_ && source.axes[axis].size < capacity;
      source_blocks_.push_back(BlockOf(source, axis));
      extents_.push_back(Min(std::lcm(source_blocks_[axis], BlockOf(target, axis)), capacity));
    }
    const int64_t width = Max(source.width, target.width);
    while (Slots() * width * 3 < tuning_.converted_bytes * 2 && Grow()) continue;
  }

  void Run(Workers& workers, const Conversion& conversion, const Scales& scales,
           int64_t first_scale) const {
    int64_t count = 1;
    for (int axis = 0; axis < extents_.size(); ++axis) count *= ChunksAlong(axis);
    const int64_t bytes = Max(BytesOf(source_), BytesOf(target_));
    const Workload workload = WorkloadOfMove(workers, count, bytes);
    const EvenCut cut = EvenCut::Into(count, workload.tasks);
    const int64_t slots = Slots();
    ParallelFor(workers, workload, [&](int64_t task) {
      const KeepSubnormals exact;
      Converter converter(conversion.from, conversion.to, scales);
      const Stage before(copies_first_ * slots, source_.width),
          after(copies_last_ * slots, target_.width);
      Chunk next = Locate(cut[task].begin, scales);
      for (int64_t i = cut[task].begin; i < cut[task].end; ++i) {
        const Chunk chunk = next;
        if (i + 1 < count) next = Locate(i + 1, scales);
        if (!HasSlots(chunk.source)) {
          ZeroPadding(CallingThread(), chunk.target);
          continue;
        }
        const View from = copies_first_ ? before.Like(chunk.target) : chunk.source;
        const View to = copies_last_ ? after.Like(from) : chunk.target;
        Footprint sources, targets;
        if (i + 1 < count && bytes >= tuning_.prefetch_bytes) {
          sources.Add(next.source);
          if (!copies_last_) targets.Add(next.target);
        }
        // Kernels keep pace as if all numbers were f32.
        const int64_t paced = slots * sizeof(float);
        Lookahead lookahead = {sources.Paced(paced), targets.Paced(paced)};
        if (copies_first_) Copy(CallingThread(), chunk.source, from, 0);
        converter.Run(from, to, first_scale + chunk.first_scale, lookahead);
        copies_last_ ? Copy(CallingThread(), to, chunk.target, result_bytes_)
                     : ZeroPadding(CallingThread(), chunk.target);
      }
    });
  }

 private:
  struct Chunk {
    View source, target;
    int64_t first_scale;
  };

  int64_t ChunksAlong(int axis) const {
    return CeilDiv(target_.axes[axis].capacity, extents_[axis]);
  }
  int64_t SourceSlots(int axis, int64_t size) const {
    return CeilDiv(size, source_blocks_[axis]) * source_blocks_[axis];
  }

  // The most that a chunk converts.
  int64_t Slots() const {
    int64_t slots = 1;
    for (int axis = 0; axis < extents_.size(); ++axis) {
      const int64_t present = std::clamp<int64_t>(source_.axes[axis].size, 1, extents_[axis]);
      slots *= copies_first_ ? extents_[axis] : SourceSlots(axis, present);
    }
    return slots;
  }

  // Lengthens the runs of the side that has the shorter.
  bool Grow() {
    int shortest = -1;
    int64_t least = INT64_MAX;
    for (const View* view : {&source_, &target_}) {
      // The first digits are the outermost of each axis.
      for (int i = 0; i < extents_.size(); ++i) {
        const auto [axis, extent, weight, stride] = view->digits[i];
        if (extents_[axis] == target_.axes[axis].capacity) continue;
        const int64_t run = extents_[axis] / weight * stride;
        if (run < least) least = run, shortest = axis;
      }
    }
    if (shortest < 0) return false;
    extents_[shortest] = Min(2 * extents_[shortest], target_.axes[shortest].capacity);
    return true;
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
      Narrow(chunk.source, axis, size ? first : 0, {size, SourceSlots(axis, size)});
      Narrow(chunk.target, axis, first, {size, room});
      chunk.first_scale += first * scales.steps[axis];
    }
    return chunk;
  }

  const Tuning& tuning_ = ActiveTuning();
  const View source_, target_;
  const int64_t result_bytes_;
  // Whether a copy comes before the conversion, and after it. The last also streams.
  bool copies_first_, copies_last_;
  Extents source_blocks_, extents_;
};

}  // namespace

void Convert(Workers& workers, const Conversion& conversion, const Tensor& source,
             const Buffer* sizes_operand, const Tensor& target) {
  RequireSameAxes(source, target);
  for (int axis = 0; axis < source.descriptor.rank(); ++axis) RequireSameSize(source, target, axis);
  const Scales scales = BindScales(conversion, source);
  const Sizes sizes(source, sizes_operand, target);
  if (target.bytes == 0) return;
  ForEachShape(workers, sizes, target.bytes,
               [&](const auto& select, int64_t example, Workers& helpers) {
                 Chunks(select(source.view), select(target.view), target.bytes)
                     .Run(helpers, conversion, scales, example * scales.steps[0]);
               });
}

}  // namespace jb
