#include "move/copy/copy.h"

#include <algorithm>

#include "base/even_cut.h"
#include "cpu/isa.h"
#include "cpu/kernels.h"
#include "cpu/workload.h"
#include "move/copy/plan.h"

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

// Visits the boxes of a plan in the order of the target's addresses.
class BoxWalk {
 public:
  BoxWalk(const View& source, const View& target, bool padding_only, int64_t result_bytes)
      : source_(source),
        target_(target),
        padding_only_(padding_only),
        plan_(source, target, result_bytes) {}

  void Run(Workers& workers) const;

 private:
  Region Locate(const Position& position, int64_t* index) const;
  void RunBoxes(Range boxes) const;
  void Clip(int depth, Region region, int64_t* index, Lookahead& lookahead) const;
  void Emit(const Region& region, Lookahead& lookahead) const;

  const Kernels& kernels_ = ActiveKernels();
  const View &source_, &target_;
  const bool padding_only_;
  const CopyPlan plan_;
};

void BoxWalk::Run(Workers& workers) const {
  int64_t boxes = 1, bytes = target_.width;
  for (const OuterLoop& outer : plan_.outer) boxes *= outer.loop.extent;
  for (const Axis& axis : target_.axes) bytes *= axis.capacity;
  const Workload workload = WorkloadOfMove(workers, boxes, bytes);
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
    region.src += loop.irregular ? OffsetAlong(source_, loop.bound, step * loop.weight)
                                 : step * loop.src_stride;
    region.dst += loop.irregular ? OffsetAlong(target_, loop.bound, step * loop.weight)
                                 : step * loop.dst_stride;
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
  int64_t indices[2][kMaxRank + 2];
  Region next = Locate(position, indices[begin % 2]);
  for (int64_t box = begin; box < end; ++box) {
    const Region region = next;
    Lookahead lookahead = {};
    int carry = 0;
    while (carry < position.size() && ++position[carry] == plan_.outer[carry].loop.extent)
      position[carry++] = 0;
    // This thread will most likely take the next range too.
    if (carry < position.size()) {
      next = Locate(position, indices[(box + 1) % 2]);
      if (!next.empty) lookahead.src = plan_.src_footprint.At(source_.data, next.src);
      if (next.exists) lookahead.dst = plan_.dst_footprint.At(target_.data, next.dst);
    }
    if (region.exists) Clip(0, region, indices[box % 2], lookahead);
  }
  if (plan_.strides.streaming) FenceStreamingStores();
}

// Cuts a region where its axes end, into regions that a kernel can take.
void BoxWalk::Clip(int depth, Region region, int64_t* index, Lookahead& lookahead) const {
  if (depth >= plan_.bounded.size()) return Emit(region, lookahead);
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
    return Clip(depth + 1, region, index, lookahead);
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
    Clip(depth + 1, clipped, index, lookahead);
    first = last;
  }
  index[loop.bound] = start;
}

void BoxWalk::Emit(const Region& region, Lookahead& lookahead) const {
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
  kernels_.CopyBox(plan_.strides, box, lookahead);
}

bool HasSlots(const View& view) {
  return std::all_of(view.axes.begin(), view.axes.end(),
                     [](const Axis& axis) { return axis.capacity > 0; });
}

}  // namespace

void Copy(Workers& workers, const View& source, const View& target, int64_t result_bytes) {
  if (!HasSlots(target)) return;
  BoxWalk(source, target, false, result_bytes).Run(workers);
}

void ZeroPadding(Workers& workers, const View& target) {
  const bool padded = std::any_of(target.axes.begin(), target.axes.end(),
                                  [](const Axis& axis) { return axis.size < axis.capacity; });
  if (padded && HasSlots(target)) BoxWalk(target, target, true, 0).Run(workers);
}

}  // namespace jb
