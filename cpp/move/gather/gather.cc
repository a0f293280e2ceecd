#include "move/gather/gather.h"

#include <algorithm>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "cpu/workload.h"
#include "move/gather/plan.h"

namespace jb {
namespace {

// The plans of some tables, whose items are numbered one after another.
class Plans {
 public:
  int64_t held_bytes() const { return held_bytes_; }

  void Add(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping, Table table) {
    const TablePlan& plan = tables_.emplace_back(kernels, tuning, mapping, std::move(table));
    held_bytes_ += plan.held_bytes();
    starts_.push_back(starts_.back() + plan.items() * plan.item_bytes());
  }

  // Tasks cut the bytes evenly, and each takes the items that start within its own.
  void Run(Workers& workers, const Mapping& mapping) const {
    const int64_t bytes = starts_.back();
    const Workload workload = WorkloadOfMove(workers, bytes, bytes);
    const EvenCut cut = EvenCut::Into(bytes, workload.tasks);
    ParallelFor(workers, workload, [&](int64_t task) {
      const auto [begin, end] = cut[task];
      size_t i = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
      for (; starts_[i] < end; ++i) {
        const TablePlan& plan = tables_[i];
        const Range items = {CeilDiv(Max(begin - starts_[i], 0), plan.item_bytes()),
                             Min(CeilDiv(end - starts_[i], plan.item_bytes()), plan.items())};
        if (items.size() > 0) plan.Run(mapping, items);
      }
    });
  }

 private:
  std::deque<TablePlan> tables_;
  std::vector<int64_t> starts_ = {0};
  int64_t held_bytes_ = 0;
};

// Everything that plans depend on.
using Key = std::vector<int64_t>;

Key KeyOf(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping) {
  Key key;
  key.reserve(256);
  const auto add = [&](auto... values) { (key.push_back(static_cast<int64_t>(values)), ...); };
  add(0, reinterpret_cast<intptr_t>(&kernels), ActiveFeatures(),
      reinterpret_cast<intptr_t>(&tuning), mapping.result_bytes >= tuning.prefetch_bytes,
      mapping.result_bytes >= tuning.streaming_bytes, mapping.joined_axis, mapping.rules.size());
  for (int axis = 0; axis < mapping.rules.size(); ++axis) {
    const Rule& rule = mapping.rules[axis];
    add(mapping.source_starts[axis], rule.start, rule.step, rule.terms.size());
    for (const Term& term : rule.terms) add(term.extent, term.axis, term.step);
  }
  for (const std::vector<Part>* parts : {&mapping.sources, &mapping.targets}) {
    add(parts->size());
    for (const auto& [view, first] : *parts) {
      add(first, view.width, BytesOf(view), view.digits.size());
      for (const Axis& axis : view.axes) add(axis.size, axis.capacity);
      for (const Digit& digit : view.digits) add(digit.axis, digit.weight, digit.stride);
    }
  }
  // A hash comes first, so that unequal keys differ at once.
  uint64_t hash = 0;
  for (uint64_t value : key) hash = hash * 31 + value;
  key[0] = hash >> 1;
  return key;
}

// Planning a few hundred channels takes as long as moving a megabyte.
class PlanCache {
 public:
  std::shared_ptr<const Plans> Find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) {
      return entry.key[0] == key[0] && entry.key == key;
    });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->plans;
  }

  void Add(Key key, std::shared_ptr<const Plans> plans, const Tuning& tuning) {
    const std::lock_guard lock(mutex_);
    const int64_t bytes = plans->held_bytes() + key.size() * sizeof(int64_t);
    entries_.push_front({std::move(key), std::move(plans), bytes});
    for (bytes_ += bytes; bytes_ > tuning.cached_plan_bytes || entries_.size() > kCachedPlans;) {
      bytes_ -= entries_.back().bytes;
      entries_.pop_back();
    }
  }

 private:
  struct Entry {
    Key key;
    std::shared_ptr<const Plans> plans;
    int64_t bytes;
  };
  std::mutex mutex_;
  std::list<Entry> entries_;  // The most recently used first.
  int64_t bytes_ = 0;
};

}  // namespace

void Gather(Workers& workers, const Mapping& mapping) {
  // Never destroyed, because XLA's threads may still be running at exit.
  static PlanCache& cache = *new PlanCache;
  if (std::none_of(mapping.targets.begin(), mapping.targets.end(),
                   [](const Part& part) { return HasSlots(part.view); }))
    return;
  const Kernels& kernels = ActiveKernels();
  const Tuning& tuning = ActiveTuning();
  Key key = KeyOf(kernels, tuning, mapping);
  if (const auto kept = cache.Find(key)) return kept->Run(workers, mapping);

  auto plans = std::make_shared<Plans>();
  bool complete = true;
  ForEachTable(mapping, tuning, [&](Table table) {
    // Plans that are too large to keep run as they come, so that their memory stays bounded.
    if (plans->held_bytes() > tuning.cached_plan_bytes / 2) {
      std::exchange(plans, std::make_shared<Plans>())->Run(workers, mapping);
      complete = false;
    }
    plans->Add(kernels, tuning, mapping, std::move(table));
  });
  if (complete) cache.Add(std::move(key), plans, tuning);
  plans->Run(workers, mapping);
}

}  // namespace jb
