// Builds a permute's table of transfers, and keeps the plans of recent small tables.
#pragma once

#include <cstdint>
#include <vector>

#include "base/parallel.h"
#include "layout/tensor.h"

namespace jb {

// An operand or a result. `first` is its position along the concatenated axis.
struct Part {
  char* data;
  int64_t bytes;
  int64_t first, size;
  int64_t blocks;  // Its outer extent along the axis.
};

// Permutes `axis` of parts that are laid out as `like`. Other axes move whole, with their padding.
void PermuteByTable(Workers& workers, const View& like, int axis, int64_t groups,
                    const std::vector<Part>& inputs, const std::vector<Part>& outputs);

}  // namespace jb
