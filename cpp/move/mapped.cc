#include "move/mapped.h"

#include <algorithm>

#include "move/copy/copy.h"
#include "move/gather/gather.h"

namespace jb {

namespace {

// Whether the indices of `axis` lie at one stride, as when its block directly follows it.
bool IsEven(const View& view, int axis) {
  const int64_t stride = OffsetAlong(view, axis, 1);
  return std::all_of(view.digits.begin(), view.digits.end(), [&](const Digit& digit) {
    return digit.axis != axis || digit.stride == digit.weight * stride;
  });
}

bool Keeps(const Mapping& mapping, int axis) {
  const Rule& rule = mapping.rules[axis];
  return rule.terms.size() == 1 && rule.terms[0].axis == axis && rule.terms[0].step == 1 &&
         rule.Count() == mapping.sources[0].view.axes[axis].size;
}

// Whether a mapping only regroups or thins even axes, so that it is a strided copy. Tiles may then
// do it with fewer swizzles than a gather.
bool IsTranspose(const Mapping& mapping) {
  if (mapping.sources.size() + mapping.targets.size() > 2) return false;
  const View &source = mapping.sources[0].view, &target = mapping.targets[0].view;
  int terms = 0;
  for (int axis = 0; axis < mapping.rules.size(); ++axis) {
    const Rule& rule = mapping.rules[axis];
    const auto [size, capacity] = target.axes[axis];
    terms += rule.terms.size();
    if (rule.start || mapping.source_starts[axis] || rule.Count() != size) return false;
    if (!Keeps(mapping, axis) &&
        (size != capacity || !IsEven(source, axis) || !IsEven(target, axis)))
      return false;
  }
  return terms <= kMaxRank + 2;
}

// Gives each term of such a mapping an axis of its own, so that elements keep their indices.
View SplitByTerms(const Mapping& mapping, const View& whole, bool is_target) {
  View view = whole;
  for (int i = view.digits.size() - 1; i >= 0; --i) {
    if (!Keeps(mapping, view.digits[i].axis)) view.digits.Take(i);
  }
  for (int axis = 0; axis < mapping.rules.size(); ++axis) {
    const Rule& rule = mapping.rules[axis];
    int64_t weight = 1;
    for (int i = 0; i < rule.terms.size() && !Keeps(mapping, axis);
         weight *= rule.terms[i++].extent) {
      const auto [extent, from, step] = rule.terms[i];
      if (i > 0) view.axes.push_back({});
      const int added = i > 0 ? view.axes.size() - 1 : axis;
      view.axes[added] = {extent, extent};
      view.digits.push_back(
          {added, extent, 1,
           is_target ? weight * OffsetAlong(whole, axis, 1) : step * OffsetAlong(whole, from, 1)});
    }
  }
  return view;
}

void GatherPresent(Workers& workers, const Mapping& mapping, const Sizes& sizes) {
  // Each size needs a plan of its own, which costs more than moving a small example whole.
  const int64_t bytes = mapping.result_bytes;
  const bool whole = sizes.ragged() && bytes / sizes.examples() < ActiveTuning().task_bytes;
  if (whole) Gather(workers, mapping);
  ForEachShape(workers, sizes, bytes, [&](const auto& select, int64_t, Workers& helpers) {
    for (const Part& target : mapping.targets) {
      View view = select(target.view);
      for (int axis = 0; axis < view.axes.size(); ++axis) {
        const bool run_time = std::count(sizes.axes().begin(), sizes.axes().end(), axis);
        if (!run_time) view.axes[axis].size = view.axes[axis].capacity;
      }
      ZeroPadding(helpers, view);
    }
    if (whole) return;
    Mapping present = mapping;
    for (Part& source : present.sources) source.view = select(source.view);
    for (Part& target : present.targets) {
      target.view = select(target.view);
      for (int axis : sizes.axes()) target.view.axes[axis].capacity = target.view.axes[axis].size;
    }
    const View& like = present.targets[0].view;
    present.rules[0] = Rule::Keeping(0, like.axes[0].size);
    for (int axis : sizes.axes()) present.rules[axis] = Rule::Keeping(axis, like.axes[axis].size);
    Gather(helpers, present);
  });
}

}  // namespace

void MoveMapped(Workers& workers, const Mapping& mapping, const Sizes& sizes) {
  const int64_t bytes = mapping.result_bytes;
  if (bytes == 0) return;
  if (!IsTranspose(mapping)) {
    return sizes.axes().empty() ? Gather(workers, mapping) : GatherPresent(workers, mapping, sizes);
  }
  const View source = SplitByTerms(mapping, mapping.sources[0].view, false);
  const View target = SplitByTerms(mapping, mapping.targets[0].view, true);
  ForEachShape(workers, sizes, bytes, [&](const auto& select, int64_t, Workers& helpers) {
    Copy(helpers, select(source), select(target), bytes);
  });
}

}  // namespace jb
