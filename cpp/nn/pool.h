// Max pooling. An average is a depthwise convolution.
#pragma once

#include "base/parallel.h"
#include "nn/window.h"

namespace jb::nn {

struct Pooling {
  Window window;
  int64_t examples, channels;
};

void MaxPool(Workers& workers, const Pooling& pooling, const float* x, float* y);
// Of equal values in a window, the first gets the gradient. NaN and -inf follow lax's rule.
void MaxPoolGradient(Workers& workers, const Pooling& pooling, const float* x, const float* dy,
                     float* dx);

}  // namespace jb::nn
