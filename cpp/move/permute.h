// A permute: concatenate, shuffle and split along one axis.
#pragma once

#include <cstdint>
#include <vector>

#include "base/parallel.h"
#include "layout/tensor.h"

namespace jb {

inline constexpr int64_t kMaxParts = 4096;

// The attributes of the permute target (docs/format.md).
struct PermuteAttributes {
  Descriptor layout;
  int64_t axis, groups, inverse;
  Ints sources, targets;
};

// There is an input for each source and an output for each target. `sizes` is null without run-time
// axes.
void Permute(Workers& workers, const PermuteAttributes& attributes,
             const std::vector<Buffer>& inputs, const Buffer* sizes,
             const std::vector<Buffer>& outputs);

}  // namespace jb
