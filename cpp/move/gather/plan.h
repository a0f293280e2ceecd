// Cuts a table's work into items, and runs them.
#pragma once

#include <cstdint>
#include <vector>

#include "base/even_cut.h"
#include "cpu/kernels.h"
#include "move/gather/teams.h"

namespace jb {

// An item is one kernel call: a bundle of teams, over a stretch of the innermost loop (steps) and
// some of the next (rows). A plan holds no address, so it serves every mapping of the same shapes.
class TablePlan {
 public:
  TablePlan(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping, Table table);
  TablePlan(const TablePlan&) = delete;

  int64_t items() const { return items_; }
  int64_t item_bytes() const { return item_bytes_; }
  // About how much memory the plan takes.
  int64_t held_bytes() const;

  void Run(const Mapping& mapping, Range items) const;

 private:
  struct Item {
    int64_t bundle, steps, rows;
    std::vector<Walk> walks;
  };

  void CutItems();
  void Locate(const Mapping& mapping, int64_t index, Item& item) const;

  const Kernels& kernels_;
  const Tuning& tuning_;
  const bool streaming_;
  const Teams teams_;
  const std::vector<int> parts_;
  const std::vector<Table::Loop> loops_;
  std::vector<Range> bundles_;
  // Stretches start at multiples of `step_unit_`.
  int64_t step_unit_ = 1, stretches_, item_steps_, item_rows_, item_bytes_, items_;
};

}  // namespace jb
