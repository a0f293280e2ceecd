// The same elements in another layout.
#pragma once

#include "base/parallel.h"
#include "layout/tensor.h"

namespace jb {

// The reorder target. `sizes` is null without run-time axes.
void Reorder(Workers& workers, const Tensor& source, const Buffer* sizes, const Tensor& target);

}  // namespace jb
