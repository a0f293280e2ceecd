#include "move/slice.h"

#include "base/error.h"
#include "move/mapped.h"

namespace jb {
namespace {

constexpr int64_t kRangeFields = 5, kWholeAxis = -1;

struct Indices {
  int64_t start, step;
};

Indices Checked(Indices indices, int64_t count, int64_t size, const char* side, int axis) {
  const auto [start, step] = indices;
  Require(step != 0, "the ", side, "'s step along axis ", axis, " is 0");
  if (count == 0) return {0, 1};
  const __int128 last = start + static_cast<__int128>(count - 1) * step;
  Require(Within(start, size) && last >= 0 && last < size, count, " indices from ", start,
          " in steps of ", step, " leave the ", side, "'s axis ", axis, " of size ", size);
  return {start, count == 1 ? 1 : step};
}

}  // namespace

void Slice(Workers& workers, const Tensor& source, const Buffer* sizes, Ints ranges,
           const Tensor& target) {
  RequireSameAxes(source, target);
  const int rank = source.descriptor.rank();
  Require(ranges.size == kRangeFields * rank, "the ranges ", ranges, " need ", kRangeFields,
          " numbers for each of ", rank, " axes");
  Mapping mapping(source.view, target.view, target.bytes);
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t* range = ranges.data + kRangeFields * axis;
    const int64_t count = range[0];
    Indices from = {range[1], range[2]}, to = {range[3], range[4]};
    if (count == kWholeAxis || source.descriptor.sizes[axis] == kRunTimeSize) {
      Require(count == kWholeAxis && !from.start && !to.start && from.step == 1 && to.step == 1,
              "axis ", axis, " is taken whole, which needs the range (-1, 0, 1, 0, 1)");
      RequireSameSize(source, target, axis);
      continue;
    }
    Require(count >= 0, "the count along axis ", axis, " is ", count);
    from = Checked(from, count, source.view.axes[axis + 1].size, "source", axis);
    to = Checked(to, count, target.view.axes[axis + 1].size, "target", axis);
    if (to.step < 0) {
      for (Indices* side : {&from, &to})
        *side = {side->start + (count - 1) * side->step, -side->step};
    }
    mapping.rules[axis + 1] = {to.start, to.step, {{count, axis + 1, from.step}}};
    mapping.source_starts[axis + 1] = from.start;
  }
  MoveMapped(workers, mapping, Sizes(source, sizes, target));
}

}  // namespace jb
