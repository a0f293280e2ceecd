#include "move/gather/sections.h"

#include <algorithm>
#include <numeric>

namespace jb {
namespace {

// After how many units of a term, which lie `stride` indices apart, both sides are at a new block.
int64_t StepsOfPeriod(const Mapping& mapping, int axis, const Term& term, int64_t stride) {
  const int64_t from = BlockOf(mapping.sources[0].view, term.axis),
                to = BlockOf(mapping.targets[0].view, axis);
  return std::lcm(from / std::gcd(from, term.step), to / std::gcd(to, stride));
}

}  // namespace

AxisSections::AxisSections(const Mapping& mapping, int axis, int64_t longest, bool whole)
    : mapping_(mapping), axis_(axis), rule_(mapping.rules[axis]), count_(rule_.Count()) {
  ChoosePeriod(longest);
  const int targets = axis == mapping.joined_axis ? mapping.targets.size() : 1;
  int64_t total = 0;
  for (int target = 0; target < targets; ++target) {
    const int64_t capacity = mapping.targets[target].view.axes[axis].capacity;
    total += capacity;
    for (int64_t first = 0; first < capacity;) {
      const int64_t period = Min(period_, capacity - first);
      int64_t repeats = period % BlockOf(mapping.targets[0].view, axis) ? 1 : INT64_MAX;
      repeats = Min(repeats, (capacity - first) / period);
      for (int64_t i = 0; i < period && repeats > 1; ++i) {
        repeats = Min(repeats, RepeatsOf(target, first + i));
      }
      sections_.push_back({target, first, period, repeats});
      longest_period_ = Max(longest_period_, period);
      first += period * repeats;
    }
  }
  if (whole && sections_.size() > 1 && total <= longest) {
    sections_ = {{kEveryTarget, 0, total, 1}};
    longest_period_ = total;
  }
}

int64_t AxisSections::LeastPeriod(const Mapping& mapping, int axis, int64_t longest) {
  const Rule& rule = mapping.rules[axis];
  const int64_t steps = StepsOfPeriod(mapping, axis, rule.terms[0], rule.step);
  return rule.step <= longest / steps ? steps * rule.step : 1;
}

// Addresses repeat once both sides have advanced by whole blocks. The coarsest digit that does so
// within `longest` indices gives the fewest sections.
void AxisSections::ChoosePeriod(int64_t longest) {
  const int64_t block = BlockOf(mapping_.targets[0].view, axis_);
  period_ = Min(block, longest);
  if (count_ == 0) return;
  int64_t weight = 1;
  for (const Term& term : rule_.terms) {
    const int64_t stride = weight * rule_.step,
                  steps = StepsOfPeriod(mapping_, axis_, term, stride);
    if (stride <= longest / steps) {
      period_ = steps * stride;
      digit_steps_ = steps;
      weight_ = weight;
      advance_ = {term.extent, term.axis, steps < term.extent ? steps * term.step : 0};
    }
    weight *= term.extent;
  }
}

Range AxisSections::SpanOf(int target) const {
  const int64_t end = rule_.start + (count_ - 1) * rule_.step + 1;
  if (axis_ != mapping_.joined_axis) return {0, end};
  const Part& part = mapping_.targets[target];
  return {part.first, part.first + part.view.axes[axis_].size};
}

int64_t AxisSections::CounterAt(int target, int64_t index) const {
  const Range span = SpanOf(target);
  const int64_t position = span.begin + index - rule_.start;
  if (index >= span.size() || position < 0) return -1;
  return rule_.step == 1 ? position : position % rule_.step ? -1 : position / rule_.step;
}

// For how many periods an index goes on as it starts: as a zero, or at one stride in one source.
int64_t AxisSections::RepeatsOf(int target, int64_t index) const {
  const Range span = SpanOf(target);
  int64_t counter = CounterAt(target, index);
  if (counter < 0) {
    const int64_t position = index - rule_.start;
    if (index >= span.size() || (period_ % rule_.step == 0 && position % rule_.step != 0)) {
      return INT64_MAX;
    }
    return CeilDiv(position < 0 ? -position : rule_.step - position % rule_.step, period_);
  }
  if (advance_.step == 0) return 1;
  const int64_t repeats =
      Min(CeilDiv(span.size() - index, period_),
          CeilDiv(advance_.extent - counter / weight_ % advance_.extent, digit_steps_));
  if (axis_ != mapping_.joined_axis) return repeats;
  int64_t from = 0;
  for (const Term& term : rule_.terms) {
    from += counter % term.extent * term.step;
    counter /= term.extent;
  }
  const Part& source = mapping_.sources[SourceAt(mapping_, from)];
  return Min(repeats, CeilDiv(source.first + source.view.axes[axis_].size - from, advance_.step));
}

int SourceAt(const Mapping& mapping, int64_t index) {
  const auto& sources = mapping.sources;
  return std::partition_point(sources.begin() + 1, sources.end(),
                              [&](const Part& part) { return part.first <= index; }) -
         sources.begin() - 1;
}

}  // namespace jb
