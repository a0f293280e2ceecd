#include "move/gather/plan.h"

#include <algorithm>

#include "cpu/isa.h"

namespace jb {

TablePlan::TablePlan(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping,
                     Table table)
    : kernels_(kernels),
      tuning_(tuning),
      streaming_(mapping.result_bytes >= tuning.streaming_bytes),
      teams_(kernels, tuning, mapping, table, streaming_),
      parts_(std::move(table.parts)),
      loops_(std::move(table.loops)) {
  CutItems();
}

// An item's runs of memory are as long as they can be: it grows along the steps, then along rows
// that continue those, and then takes further teams.
void TablePlan::CutItems() {
  const int64_t box = tuning_.box_bytes, steps = loops_[0].extent, rows = loops_[1].extent;
  const int64_t count = teams_.teams.size(), bytes = teams_.BytesOf({0, count});
  for (const Team& team : teams_.teams)
    step_unit_ = Max(step_unit_, team.unrolled * kGatheredSteps);
  const int target = teams_.first_target;
  const bool rows_continue =
      loops_[1].strides[target] <= kLoopedSteps * steps * loops_[0].strides[target];
  const int64_t wanted = Max(box * count / bytes, 1);
  stretches_ = Max(steps / Max(wanted / step_unit_, 1) / step_unit_, 1);
  item_steps_ = Min(CeilDiv(CeilDiv(steps, stretches_), step_unit_) * step_unit_, steps);
  const int64_t most_rows = rows_continue
                                ? wanted / item_steps_
                                : Max(box / bytes / item_steps_,
                                      kLeastBoxBytes * teams_.burst_count / bytes / item_steps_);
  item_rows_ = CeilDiv(rows, CeilDiv(rows, Max(most_rows, 1)));

  const int64_t uses = item_steps_ * item_rows_, bundles = Max(bytes * uses / box, 1);
  for (int64_t i = 0, taken = 0; i < count; taken += teams_.BytesOf({i, i + 1}), ++i) {
    if (taken >= CeilDiv(bytes, bundles) * static_cast<int64_t>(bundles_.size()))
      bundles_.push_back({i, i});
    ++bundles_.back().end;
  }
  item_bytes_ = CeilDiv(bytes * uses, bundles_.size());
  items_ = bundles_.size() * stretches_ * CeilDiv(rows, item_rows_);
  for (size_t i = 2; i < loops_.size(); ++i) items_ *= loops_[i].extent;
}

int64_t TablePlan::held_bytes() const {
  return sizeof(*this) + teams_.held_bytes() + bundles_.size() * sizeof(Range);
}

void TablePlan::Locate(const Mapping& mapping, int64_t index, Item& item) const {
  const auto next_digit = [&](int64_t extent) {
    const int64_t digit = index < extent ? index : index % extent;
    index = index < extent ? 0 : index / extent;
    return digit;
  };
  item.bundle = next_digit(bundles_.size());
  const int64_t steps = loops_[0].extent, rows = loops_[1].extent, stretch = next_digit(stretches_);
  Range taken = {0, steps};
  if (stretches_ > 1) {
    const Range units = EvenCut::Into(steps / step_unit_, stretches_)[stretch];
    taken = {units.begin * step_unit_, stretch + 1 < stretches_ ? units.end * step_unit_ : steps};
  }
  const int64_t row = next_digit(CeilDiv(rows, item_rows_)) * item_rows_;
  item.steps = taken.size();
  item.rows = Min(item_rows_, rows - row);
  item.walks.resize(parts_.size());
  for (size_t i = 0; i < parts_.size(); ++i) {
    const int64_t step_stride = loops_[0].strides[i], row_stride = loops_[1].strides[i];
    item.walks[i] = {mapping.ViewOf(parts_[i]).data + taken.begin * step_stride + row * row_stride,
                     step_stride, row_stride};
  }
  for (size_t loop = 2; loop < loops_.size(); ++loop) {
    const int64_t step = next_digit(loops_[loop].extent);
    for (size_t i = 0; i < parts_.size(); ++i)
      item.walks[i].origin += step * loops_[loop].strides[i];
  }
}

void TablePlan::Run(const Mapping& mapping, Range items) const {
  Item item = {}, next = {};
  std::vector<uintptr_t> bases(2 * parts_.size() + 1);
  Locate(mapping, items.begin, next);
  for (int64_t index = items.begin; index < items.end; ++index) {
    std::swap(item, next);
    const Team* const first = &teams_.teams[bundles_[item.bundle].begin];
    Bursts bursts = {teams_.program(),  first,      bundles_[item.bundle].size(),
                     item.walks.data(), item.steps, item.rows,
                     bases.data(),      first,      item.walks.data()};
    // This thread will most likely take the next range too.
    if (index + 1 < items_) {
      Locate(mapping, index + 1, next);
      bursts.next_team = &teams_.teams[bundles_[next.bundle].begin],
      bursts.next_walks = next.walks.data();
    }
    kernels_.FillBursts(bursts);
  }
  if (streaming_) FenceStreamingStores();
}

}  // namespace jb
