// Slices, pads and their transposes: evenly spaced indices of one tensor into those of another.
#pragma once

#include "base/parallel.h"
#include "layout/tensor.h"

namespace jb {

// The slice target (docs/format.md). `sizes` is null without run-time axes.
void Slice(Workers& workers, const Tensor& source, const Buffer* sizes, Ints ranges,
           const Tensor& target);

}  // namespace jb
