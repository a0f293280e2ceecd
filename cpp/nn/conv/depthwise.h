// Convolutions that keep their channels apart.
#pragma once

#include "nn/conv/conv.h"

namespace jb::nn {

void ConvolveDepthwise(Workers& workers, const ConvPass& pass);
void DepthwiseKernelGradient(Workers& workers, const Conv& conv, const float* x, const float* dy,
                             float* dkernel);

}  // namespace jb::nn
