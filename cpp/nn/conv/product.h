// Any convolution, as a product of matrices.
#pragma once

#include "nn/conv/conv.h"

namespace jb::nn {

// y[pixel][channel] = sum of patch[pixel][i] * kernel[i][channel].
void ConvolveAsProduct(Workers& workers, const Conv& conv, const float* x, const float* kernel,
                       const Epilogue& epilogue, float* y);

RowWriter RowsAsProduct(const Conv& conv, const float* kernel, const Epilogue& epilogue);

// dkernel[i][channel] = sum of patch[pixel][i] * dy[pixel][channel].
void KernelGradientAsProduct(Workers& workers, const Conv& conv, const float* x, const float* dy,
                             float* dkernel);

}  // namespace jb::nn
