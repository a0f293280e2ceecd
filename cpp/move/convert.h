// The same elements in another layout and another type.
#pragma once

#include <cstdint>

#include "base/parallel.h"
#include "cpu/kernels.h"
#include "layout/tensor.h"

namespace jb {

// `scale` and `zero_point` are f32, or null for a plain cast.
struct Conversion {
  Number from, to;
  const Buffer *scale, *zero_point;
};

// The convert target (docs/format.md). `sizes` is null without run-time axes.
void Convert(Workers& workers, const Conversion& conversion, const Tensor& source,
             const Buffer* sizes, const Tensor& target);

}  // namespace jb
