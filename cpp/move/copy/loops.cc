#include "move/copy/loops.h"

#include <algorithm>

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

void AddLoops(const View& source, const View& target, int axis, Nest& nest) {
  const Axis bound = {source.axes[axis].size, target.axes[axis].capacity};
  nest.bounds.push_back(bound);
  if (bound.capacity == 1 && bound.size == 1) return;
  const Weights weights = BlockWeights(source, target, axis);
  for (int i = 0; i < weights.size() && weights[i] < bound.capacity; ++i) {
    const int64_t weight = weights[i];
    const bool last = i + 1 == weights.size() || weights[i + 1] >= bound.capacity;
    const int64_t span = last ? bound.capacity : weights[i + 1];
    // A loop is whole if every one of its passes is wholly present or wholly absent.
    const bool whole = last ? bound.size == span && span % weight == 0
                            : bound.size % span == 0 && bound.capacity % span == 0;
    nest.loops.push_back({CeilDiv(span, weight), OffsetAlong(source, axis, weight),
                          OffsetAlong(target, axis, weight), whole ? kUnbounded : axis, weight});
  }
}

// Merges `outer` into `inner` if it continues it on both sides.
bool Merge(Loop& inner, const Loop& outer, Nest& nest) {
  if (inner.bound != kUnbounded || outer.src_stride != inner.src_stride * inner.extent ||
      outer.dst_stride != inner.dst_stride * inner.extent) {
    return false;
  }
  if (outer.bound != kUnbounded) {
    // The bound is then counted in the inner loop's steps, which needs its finest loop.
    for (const Loop& loop : nest.loops) {
      if (loop.bound == outer.bound && loop.weight < outer.weight) return false;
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

bool BlocksNest(const View& source, const View& target) {
  for (const Digit& a : source.digits) {
    for (const Digit& b : target.digits) {
      const int64_t fine = Min(a.weight, b.weight), coarse = Max(a.weight, b.weight);
      if (a.axis == b.axis && fine > 1 && coarse % fine != 0) return false;
    }
  }
  return true;
}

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
