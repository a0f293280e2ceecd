#include "move/copy/loops.h"

#include <algorithm>
#include <numeric>

namespace jb {
namespace {

using Weights = SmallVector<int64_t, 2 * kMaxBlocks + 3>;

// The indices at which either side starts a new block of `axis`, in ascending order.
Weights BlockWeights(const View& source, const View& target, int axis) {
  Weights weights;
  weights.push_back(1);
  for (const View* view : {&source, &target}) {
    for (const Digit& digit : view->digits) {
      if (digit.axis == axis && digit.weight < target.axes[axis].capacity &&
          std::find(weights.begin(), weights.end(), digit.weight) == weights.end()) {
        weights.push_back(digit.weight);
      }
    }
  }
  weights.Sort([](int64_t a, int64_t b) { return a < b; });
  return weights;
}

// Blocks that do not nest still share a run (their divisor) and a period (their multiple).
// Replaces `weights` with those, and returns the weight of the irregular loop between them, or 0.
int64_t ForceNesting(Weights& weights) {
  bool nests = true;
  for (int i = 2; i < weights.size(); ++i) nests &= weights[i] % weights[i - 1] == 0;
  if (nests) return 0;
  int64_t run = 0, period = 1;
  while (weights.size() > 1) {
    const int64_t weight = weights.Take(1);
    run = std::gcd(run, weight);
    period = std::lcm(period, weight);
  }
  if (run > 1) weights.push_back(run);
  weights.push_back(period);
  return run;
}

void AddLoops(const View& source, const View& target, int axis, Nest& nest) {
  const Axis bound = {source.axes[axis].size, target.axes[axis].capacity};
  nest.bounds.push_back(bound);
  if (bound.capacity == 1 && bound.size == 1) return;
  Weights weights = BlockWeights(source, target, axis);
  const int64_t irregular_weight = ForceNesting(weights);
  for (int i = 0; i < weights.size() && weights[i] < bound.capacity; ++i) {
    const int64_t weight = weights[i];
    const bool last = i + 1 == weights.size() || weights[i + 1] >= bound.capacity;
    const int64_t span = last ? bound.capacity : weights[i + 1];
    const bool irregular = weight == irregular_weight;
    // A loop is whole if every one of its passes is wholly present or wholly absent.
    const bool whole = last ? bound.size == span && span % weight == 0
                            : bound.size % span == 0 && bound.capacity % span == 0;
    nest.loops.push_back({CeilDiv(span, weight), OffsetAlong(source, axis, weight),
                          OffsetAlong(target, axis, weight),
                          whole && !irregular ? kUnbounded : axis, weight, irregular});
  }
}

// Merges `outer` into `inner` if it continues it on both sides.
bool Merge(Loop& inner, const Loop& outer, Nest& nest) {
  if (inner.irregular || outer.irregular || inner.bound != kUnbounded ||
      outer.src_stride != inner.src_stride * inner.extent ||
      outer.dst_stride != inner.dst_stride * inner.extent) {
    return false;
  }
  if (outer.bound != kUnbounded) {
    // The bound is then counted in the inner loop's steps, which needs its finest loop.
    for (const Loop& loop : nest.loops) {
      if (loop.bound == outer.bound && (loop.weight < outer.weight || loop.irregular)) return false;
    }
    for (Loop& loop : nest.loops) {
      if (loop.bound == outer.bound && &loop != &outer) loop.weight *= inner.extent;
    }
    nest.bounds[outer.bound].size *= inner.extent;
    nest.bounds[outer.bound].capacity *= inner.extent;
    inner.bound = outer.bound;
    inner.weight = outer.weight;
  }
  inner.extent *= outer.extent;
  return true;
}

}  // namespace

Nest BuildNest(const View& source, const View& target) {
  Nest nest;
  for (int axis = 0; axis < target.axes.size(); ++axis) AddLoops(source, target, axis, nest);
  nest.loops.Sort([](const Loop& a, const Loop& b) { return a.dst_stride < b.dst_stride; });
  for (int i = 0; i + 1 < nest.loops.size();) {
    if (Merge(nest.loops[i], nest.loops[i + 1], nest)) {
      nest.loops.Take(i + 1);
    } else {
      ++i;
    }
  }
  return nest;
}

}  // namespace jb
