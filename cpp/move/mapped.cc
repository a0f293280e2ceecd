#include "move/mapped.h"

#include <algorithm>

#include "move/copy/copy.h"
#include "move/gather/gather.h"

namespace jb {
namespace {

// Gives `view` the digits of an axis whose indices lie `step` apart along `from` of `whole`. False
// unless that has one stride or, with `may_block`, the steps are 1, whole blocks, or all in one.
bool AddDigits(View& view, int axis, const View& whole, int from, int64_t step, bool may_block) {
  const int64_t stride = OffsetAlong(whole, from, 1);
  int64_t span = view.axes[axis].capacity;
  for (const Digit& digit : whole.digits) {
    // A block that directly follows its axis leaves it one stride.
    if (digit.axis != from || digit.stride == digit.weight * stride) continue;
    if (!may_block || (step % digit.weight && digit.weight % (step * span) && step > 1))
      return false;
    if (step > 1 || digit.weight == 1 || digit.weight >= span) continue;
    view.digits.push_back({axis, CeilDiv(span, digit.weight), digit.weight, digit.stride});
    span = digit.weight;
  }
  view.digits.push_back({axis, span, 1, OffsetAlong(whole, from, step)});
  return true;
}

bool Keeps(const Mapping& mapping, int axis) {
  const Rule& rule = mapping.rules[axis];
  return rule.terms.size() == 1 && rule.terms[0].axis == axis && rule.terms[0].step == 1 &&
         rule.Count() == mapping.sources[0].view.axes[axis].size;
}

// A mapping that only regroups or thins axes is a strided copy, for which tiles need fewer swizzles
// than a gather. Each term becomes an axis, so that elements keep their indices.
bool SplitByTerms(const Mapping& mapping, View& source, View& target) {
  const View &from = mapping.sources[0].view, &to = mapping.targets[0].view;
  // One pick takes so many narrow elements from a block that only runs of them gain.
  const int inner = to.digits.back().axis;
  const Term& finest = mapping.rules[inner].terms[0];
  const bool may_block = to.width >= 4 || (finest.axis == inner && finest.step == 1);
  for (View* view : {&source, &target}) {
    for (int i = view->digits.size() - 1; i >= 0; --i) {
      if (!Keeps(mapping, view->digits[i].axis)) view->digits.Take(i);
    }
  }
  for (int axis = 0; axis < mapping.rules.size(); ++axis) {
    const Rule& rule = mapping.rules[axis];
    const auto [size, capacity] = to.axes[axis];
    if (rule.start || mapping.source_starts[axis] || rule.Count() != size) return false;
    int64_t weight = 1;
    for (int i = 0; i < rule.terms.size() && !Keeps(mapping, axis);
         weight *= rule.terms[i++].extent) {
      const auto [extent, along, step] = rule.terms[i];
      const int added = i > 0 ? source.axes.size() : axis;
      if (added == kMaxRank + 2 || size == 0 || capacity % weight) return false;
      if (i > 0) source.axes.push_back({}), target.axes.push_back({});
      source.axes[added] = {extent, extent};
      target.axes[added] = {extent, i + 1 < rule.terms.size() ? extent : capacity / weight};
      if (!AddDigits(source, added, from, along, step, may_block) ||
          !AddDigits(target, added, to, axis, weight, may_block))
        return false;
    }
  }
  return true;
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
  View source = mapping.sources[0].view, target = mapping.targets[0].view;
  if (mapping.sources.size() + mapping.targets.size() > 2 || !SplitByTerms(mapping, source, target))
    return sizes.axes().empty() ? Gather(workers, mapping) : GatherPresent(workers, mapping, sizes);
  ForEachShape(workers, sizes, bytes, [&](const auto& select, int64_t, Workers& helpers) {
    Copy(helpers, select(source), select(target), bytes);
  });
}

}  // namespace jb
