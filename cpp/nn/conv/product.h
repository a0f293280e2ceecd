// Any convolution, as a product of matrices.
#pragma once

#include "nn/conv/conv.h"

namespace jb::nn {

// target[pixel][channel] = sum of patch[pixel][i] * weights[i][channel].
void ConvolveAsProduct(Workers& workers, const ConvPass& pass);

// dkernel[i][channel] = sum of patch[pixel][i] * dy[pixel][channel].
void KernelGradientAsProduct(Workers& workers, const Conv& conv, const float* x, const float* dy,
                             float* dkernel);

}  // namespace jb::nn
