#include "move/convert.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "base/error.h"
#include "cpu/isa.h"
#include "layout/sizes.h"
#include "move/chunks.h"
#include "move/converter.h"
#include "move/copy/copy.h"

namespace jb {
namespace {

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

// With the digits of `view`, and no gaps.
View InScratch(View view, int64_t width, CacheLine* scratch) {
  view.data = reinterpret_cast<char*>(scratch), view.width = width;
  PackDigits(view);
  view.end = view.data + BytesOf(view) + kLineBytes;
  return view;
}

// Converts each chunk on its way through the cache: so any copy can convert. The copy comes on the
// side that has the fewer bytes. Each thread needs its own.
class ChunkConverter {
 public:
  ChunkConverter(const Conversion& conversion, const Scales& scales, const View& source,
                 const View& target, const Chunks& chunks, int64_t result_bytes)
      : scales_(scales),
        result_bytes_(result_bytes),
        converter_(conversion.from, conversion.to, scales) {
    const Tuning& tuning = ActiveTuning();
    const auto alike = [](const Digit& a, const Digit& b) {
      return a.axis == b.axis && a.extent == b.extent && a.weight == b.weight;
    };
    const bool same_layout = std::equal(source.digits.begin(), source.digits.end(),
                                        target.digits.begin(), target.digits.end(), alike);
    const bool copies_first = !same_layout && target.width > source.width &&
                              chunks.TargetSlots() < 2 * chunks.SourceSlots();
    prefetches_ = (BytesOf(source) + BytesOf(target)) / 2 >= tuning.prefetch_bytes;
    bool copies_last = !(same_layout || copies_first) || result_bytes >= tuning.streaming_bytes;
    for (int axis = 0; axis < target.axes.size(); ++axis) {
      copies_last |= !copies_first && source.axes[axis].size < target.axes[axis].capacity;
    }
    const int64_t slots = copies_first ? chunks.TargetSlots() : chunks.SourceSlots();
    if (copies_first) before_.reset(new CacheLine[slots * source.width / kLineBytes + 2]);
    if (copies_last) after_.reset(new CacheLine[slots * target.width / kLineBytes + 2]);
  }

  void Run(const Chunk& chunk, int64_t first_scale) {
    if (!HasSlots(chunk.source)) return ZeroPadding(CallingThread(), chunk.target);
    const View &source = chunk.source, &target = chunk.target;
    const View from = before_ ? InScratch(target, source.width, before_.get()) : source;
    const View to = after_ ? InScratch(from, target.width, after_.get()) : target;
    for (int axis = 0; axis < chunk.first.size(); ++axis) {
      first_scale += chunk.first[axis] * scales_.steps[axis];
    }
    // All but the last chunks along each axis have one shape.
    const auto& axes = target.axes;
    const auto same = [](Axis a, Axis b) { return a.size == b.size && a.capacity == b.capacity; };
    if (!std::equal(axes.begin(), axes.end(), planned_.begin(), planned_.end(), same)) {
      const Tuning& tuning = ActiveTuning();
      const int64_t counted = prefetches_ * Min(tuning.prefetch_bytes, tuning.streaming_bytes - 1),
                    lead = prefetches_ * tuning.lead_bytes;
      if (before_) first_copier_.emplace(source, from, counted);
      converter_.Plan(from, to, {before_ ? 0 : lead, after_ ? 0 : lead});
      if (after_) last_copier_.emplace(to, target, Max(result_bytes_, counted));
      planned_ = axes;
    }
    Workers& alone = CallingThread();
    if (before_) first_copier_->Run(alone, source, from);
    converter_.Run(from, to, first_scale);
    after_ ? last_copier_->Run(alone, to, target) : ZeroPadding(alone, target);
  }

 private:
  const Scales& scales_;
  const int64_t result_bytes_;
  Converter converter_;
  std::unique_ptr<CacheLine[]> before_, after_;
  std::optional<Copier> first_copier_, last_copier_;
  decltype(View::axes) planned_;
  bool prefetches_;
};

void ConvertViews(Workers& workers, const Conversion& conversion, const Scales& scales,
                  int64_t first_scale, const View& source, const View& target,
                  int64_t result_bytes) {
  const Chunks chunks(source, target, ActiveTuning().converted_bytes);
  const int64_t count = chunks.count();
  const Workload workload = WorkloadOfMove(workers, count, Max(BytesOf(source), BytesOf(target)));
  const EvenCut cut = EvenCut::Into(count, workload.tasks);
  ParallelFor(workers, workload,
              [&, converter = std::shared_ptr<ChunkConverter>()](int64_t task) mutable {
                const KeepSubnormals exact;
                if (!converter)
                  converter = std::make_shared<ChunkConverter>(conversion, scales, source, target,
                                                               chunks, result_bytes);
                for (int64_t i = cut[task].begin; i < cut[task].end; ++i)
                  converter->Run(chunks[i], first_scale);
              });
}

}  // namespace

void Convert(Workers& workers, const Conversion& conversion, const Tensor& source,
             const Buffer* sizes_operand, const Tensor& target) {
  RequireSameAxes(source, target);
  for (int axis = 0; axis < source.descriptor.rank(); ++axis) RequireSameSize(source, target, axis);
  const Scales scales = BindScales(conversion, source);
  const Sizes sizes(source, sizes_operand, target);
  if (target.bytes == 0) return;
  const int64_t result_bytes = CountedResultBytes(source.bytes, target.bytes);
  ForEachShape(workers, sizes, target.bytes,
               [&](const auto& select, int64_t example, Workers& helpers) {
                 ConvertViews(helpers, conversion, scales, example * scales.steps[0],
                              select(source.view), select(target.view), result_bytes);
               });
}

}  // namespace jb
