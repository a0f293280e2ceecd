// Row-major logical reshape between any two layouts.
#pragma once

#include "base/parallel.h"
#include "layout/tensor.h"

namespace jb {

// The reshape target. Operands and results that the call does not have are null.
void Reshape(Workers& workers, const Tensor& source, const Buffer* source_sizes,
             const Tensor& target, const Buffer* target_sizes, const Buffer* scratch);

}  // namespace jb
