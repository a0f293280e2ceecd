#include "move/copy/copy.h"

#include <algorithm>

#include "base/even_cut.h"
#include "cpu/isa.h"
#include "cpu/kernels.h"
#include "cpu/workload.h"
#include "move/gather/gather.h"

namespace jb {
namespace {

// A box in terms of the loops.
struct Region {
  int64_t src, dst;
  int64_t count[kRoles], present[kRoles];
  bool empty;   // All padding.
  bool exists;  // Within the target.
};

// The step of each outer loop.
using Position = SmallVector<int64_t, kMaxLoops>;

int64_t SlotBytes(const View& view) {
  int64_t bytes = view.width;
  for (const Axis& axis : view.axes) bytes *= axis.capacity;
  return bytes;
}

// Visits the boxes of a plan in the order of the target's addresses.
class BoxWalk {
 public:
  BoxWalk(const CopyPlan& plan, const View& source, const View& target, bool padding_only)
      : plan_(plan), source_(source), target_(target), padding_only_(padding_only) {}

  void Run(Workers& workers) const;

 private:
  Region Locate(const Position& position, int64_t* index) const;
  void RunBoxes(Range boxes) const;
  void Clip(int depth, Region region, int64_t* index) const;
  void Emit(const Region& region) const;
  void Stream(const Region& region, int depth, char* dst, const char* src) const;

  const Kernels& kernels_ = ActiveKernels();
  const CopyPlan& plan_;
  const View &source_, &target_;
  const bool padding_only_;
};

void BoxWalk::Run(Workers& workers) const {
  int64_t boxes = 1;
  for (const RoleLoop& outer : plan_.outer) boxes *= outer.loop.extent;
  const Workload workload = WorkloadOfMove(workers, boxes, SlotBytes(target_));
  const EvenCut cut = EvenCut::Into(boxes, workload.tasks);
  ParallelFor(workers, workload, [&](int64_t task) { RunBoxes(cut[task]); });
}

// Also gives the box's first index along each axis.
Region BoxWalk::Locate(const Position& position, int64_t* index) const {
  Region region = {};
  for (int role = 0; role < kRoles; ++role) region.count[role] = plan_.sides[role].steps;
  std::fill_n(index, plan_.nest.bounds.size(), 0);
  for (int i = 0; i < plan_.outer.size(); ++i) {
    const auto& [loop, role] = plan_.outer[i];
    const int64_t step = position[i];
    region.src += step * loop.src_stride;
    region.dst += step * loop.dst_stride;
    if (loop.bound != kUnbounded) index[loop.bound] += step * loop.weight;
    if (role != kRoles) {
      const Side& side = plan_.sides[role];
      region.count[role] = std::min(side.steps, side.loop.extent - step * side.steps);
    }
  }
  region.exists = true;
  for (int axis = 0; axis < plan_.nest.bounds.size(); ++axis) {
    region.exists &= index[axis] < plan_.nest.bounds[axis].capacity;
    region.empty |= index[axis] >= plan_.nest.bounds[axis].size;
  }
  std::copy_n(region.count, kRoles, region.present);
  return region;
}

void BoxWalk::RunBoxes(Range boxes) const {
  const auto [begin, end] = boxes;
  Position position;
  for (int64_t rest = begin; position.size() < plan_.outer.size();) {
    const int64_t extent = plan_.outer[position.size()].loop.extent;
    position.push_back(rest ? rest % extent : 0);
    if (rest) rest /= extent;
  }
  for (int64_t box = begin; box < end; ++box) {
    int64_t index[kMaxRank + 2];
    if (const Region region = Locate(position, index); region.exists) Clip(0, region, index);
    for (int i = 0; i < position.size() && ++position[i] == plan_.outer[i].loop.extent; ++i)
      position[i] = 0;
  }
  if (plan_.strides.streaming || !plan_.buffered.empty()) FenceStreamingStores();
}

// Cuts a region where its axes end, into regions that a kernel can take.
void BoxWalk::Clip(int depth, Region region, int64_t* index) const {
  if (depth >= plan_.bounded.size()) return Emit(region);
  const Role role = plan_.bounded[depth];
  const Loop& loop = plan_.sides[role].loop;
  const int64_t start = index[loop.bound], count = region.count[role];
  int64_t reach = 0;  // What the finer loops of this axis add to its index.
  for (int i = depth + 1; i < plan_.bounded.size(); ++i) {
    const Loop& finer = plan_.sides[plan_.bounded[i]].loop;
    if (finer.bound == loop.bound) reach += (region.count[plan_.bounded[i]] - 1) * finer.weight;
  }
  const auto steps_below = [&](int64_t limit) {
    if (start + (count - 1) * loop.weight < limit) return count;
    return limit <= start ? 0 : CeilDiv(limit - start, loop.weight);
  };
  const Axis& bound = plan_.nest.bounds[loop.bound];
  const int64_t present = steps_below(bound.size), stored = steps_below(bound.capacity);
  if (reach == 0 && role <= kRows && !padding_only_) {
    region.count[role] = stored;
    region.present[role] = present;
    return Clip(depth + 1, region, index);
  }
  int64_t first = 0;
  for (int64_t last :
       {steps_below(bound.size - reach), present, steps_below(bound.capacity - reach), stored}) {
    if (last <= first) continue;
    Region clipped = region;
    clipped.src += first * loop.src_stride;
    clipped.dst += first * loop.dst_stride;
    clipped.count[role] = clipped.present[role] = last - first;
    clipped.empty |= first >= present;
    index[loop.bound] = start + first * loop.weight;
    Clip(depth + 1, clipped, index);
    first = last;
  }
  index[loop.bound] = start;
}

void BoxWalk::Emit(const Region& region) const {
  if (padding_only_ && !region.empty) return;
  Box box;
  box.src = region.empty ? nullptr : source_.data + region.src;
  box.dst = target_.data + region.dst;
  box.cell_bytes = region.count[kCell] * target_.width;
  box.present_bytes = region.present[kCell] * target_.width;
  box.rows = region.count[kRows] * plan_.sides[kRows].tabled_cells;
  box.present_rows = region.empty ? 0 : region.present[kRows] * plan_.sides[kRows].tabled_cells;
  box.columns = region.count[kColumns] * plan_.sides[kColumns].tabled_cells;
  box.repeats = region.count[kRepeats];
  box.src_begin = source_.data;
  box.src_end = source_.end;
  if (plan_.buffered.empty()) return kernels_.CopyBox(plan_.strides, box);
  alignas(kLineBytes) char scratch[kScratchBytes];
  box.dst = scratch;
  kernels_.CopyBox(plan_.strides, box);
  Stream(region, plan_.buffered.size(), target_.data + region.dst, scratch);
}

// Runs the first `depth` of the buffered loops.
void BoxWalk::Stream(const Region& region, int depth, char* dst, const char* src) const {
  const auto extent_of = [&](const RoleLoop& buffered) {
    return buffered.role == kRoles ? buffered.loop.extent : region.count[buffered.role];
  };
  int64_t run = target_.width;
  int joined = 0;
  for (; joined < depth; run *= extent_of(plan_.buffered[joined++])) {
    const Loop& loop = plan_.buffered[joined].loop;
    if (loop.dst_stride != run || loop.scratch_stride != run) break;
  }
  if (joined == depth) return kernels_.StreamRun(dst, src, run);
  const RoleLoop& last = plan_.buffered[depth - 1];
  for (int64_t i = 0; i < extent_of(last); ++i)
    Stream(region, depth - 1, dst + i * last.loop.dst_stride, src + i * last.loop.scratch_stride);
}

}  // namespace

Copier::Copier(const View& source, const View& target, int64_t result_bytes)
    : result_bytes_(result_bytes) {
  if (!HasSlots(target) || !BlocksNest(source, target)) return;
  plan_.emplace(source, target, result_bytes);
  if (GatherIsFaster(*plan_, source, SlotBytes(target))) plan_.reset();
}

void Copier::Run(Workers& workers, const View& source, const View& target) const {
  if (plan_) return BoxWalk(*plan_, source, target, false).Run(workers);
  Gather(workers, Mapping(source, target, result_bytes_));
}

void ZeroPadding(Workers& workers, const View& target) {
  const bool padded = std::any_of(target.axes.begin(), target.axes.end(),
                                  [](const Axis& axis) { return axis.size < axis.capacity; });
  if (!padded || !HasSlots(target)) return;
  BoxWalk(CopyPlan(target, target, 0), target, target, true).Run(workers);
}

}  // namespace jb
