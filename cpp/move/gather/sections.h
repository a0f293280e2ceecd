// Cuts one axis of a mapping's targets into sections that repeat.
#pragma once

#include <cstdint>
#include <vector>

#include "move/gather/mapping.h"

namespace jb {

// `repeats` times `period` indices from `first` on, each time at the same strides.
struct Section {
  int target;  // Along the joined axis. kEveryTarget takes the whole axis of each.
  int64_t first, period, repeats;
};
inline constexpr int kEveryTarget = -1;

class AxisSections {
 public:
  // No period is longer than `longest`. If `whole`, one section takes all the axis where it can.
  AxisSections(const Mapping& mapping, int axis, int64_t longest, bool whole);

  // The shortest period with which an axis can repeat.
  static int64_t LeastPeriod(const Mapping& mapping, int axis, int64_t longest);

  const std::vector<Section>& sections() const { return sections_; }
  int64_t longest_period() const { return longest_period_; }
  // What each repeat adds to the source's index.
  const Term& advance() const { return advance_; }

  // The rule's counter at an index of a target, or -1 for a zero.
  int64_t CounterAt(int target, int64_t index) const;

 private:
  void ChoosePeriod(int64_t longest);
  int64_t RepeatsOf(int target, int64_t index) const;
  // The indices of a target that its rule may fill, counted over all parts.
  Range SpanOf(int target) const;

  const Mapping& mapping_;
  const int axis_;
  const Rule& rule_;
  const int64_t count_;
  int64_t period_ = 1, longest_period_ = 1;
  // A period adds `digit_steps_` to the digit of weight `weight_`. With 0, only zeros repeat.
  int64_t digit_steps_ = 0, weight_ = 1;
  Term advance_ = {};
  std::vector<Section> sections_;
};

// The source that holds `index` of the joined axis.
int SourceAt(const Mapping& mapping, int64_t index);

}  // namespace jb
