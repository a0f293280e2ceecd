// Turns a mapping into tables: lists of transfers that loops repeat.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/tuning.h"
#include "move/gather/mapping.h"
#include "move/kernels/arguments.h"

namespace jb {

// Contiguous bytes of a source, which a table copies at each step.
struct Transfer {
  int source;
  int64_t offset, bytes;
};

struct Table {
  struct Entry {
    int target;
    int64_t offset;
    Transfer transfer;
  };
  struct Loop {
    int64_t extent;
    std::vector<int64_t> strides;  // For each of `parts`.
  };

  // The mapping's parts that the entries use, numbered with the sources first. Entries name them by
  // their position here.
  std::vector<int> parts;
  std::vector<Entry> entries;  // In the order of the targets' addresses.
  std::vector<Loop> loops;     // Innermost first, and at least two.
};

// The tables together write every slot of the targets once.
void ForEachTable(const Mapping& mapping, const Tuning& tuning,
                  const std::function<void(Table)>& take);

}  // namespace jb
