// A permute as a list of transfers, each repeated over two loops: outers and pixels.
#pragma once

#include <cstdint>
#include <vector>

#include "move/kernels/arguments.h"

namespace jb {

struct TransferTable {
  struct Strides {
    int64_t outer, pixel;
  };

  std::vector<Transfer> transfers;  // In the order of the targets' addresses.
  std::vector<Strides> strides;     // For each buffer, kPadding first.
  int64_t outers = 0, pixels = 0, unit_bytes = 0;
  int64_t result_bytes = 0;
};

}  // namespace jb
