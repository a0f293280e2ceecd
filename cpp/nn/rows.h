// An operation that writes some rows of an image at a time, as the stages of a chain do.
#pragma once

#include <functional>

#include "base/integers.h"

namespace jb::nn {

// Takes the example, the rows, and the images. Several threads may call it at once.
using RowWriter = std::function<void(int64_t, Range, const float* x, float* y)>;

}  // namespace jb::nn
