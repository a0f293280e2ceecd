// The strided copy engine: reorder and reshape.
#pragma once

#include "base/parallel.h"
#include "layout/tensor.h"

namespace jb {

// Copies the present elements of `source` to the same indices of `target`, and zeros the rest of
// `target`. `result_bytes` is the size of the whole result that `target` lies in.
void Copy(Workers& workers, const View& source, const View& target, int64_t result_bytes);

// Zeros the padding of `target`, and leaves its elements alone.
void ZeroPadding(Workers& workers, const View& target);

}  // namespace jb
