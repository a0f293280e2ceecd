// Puts non-finite values where lax's convolution has them on a CPU.
//
// lax mostly multiplies the zeros around and between its inputs, so 0 * inf gives NaN. The kernels
// skip or multiply those as suits them, which shows only where the other factor is not finite.
#pragma once

#include "nn/conv/conv.h"

namespace jb::nn {

// Whether lax multiplies the zeros, in a convolution and in its kernel's gradient.
bool MultipliesZeros(const Conv& conv);
bool GradientMultipliesZeros(const Conv& conv);

bool AllFinite(const float* values, int64_t count);

// Redoes the sums of the channels that have a weight that is not finite.
void MendOutputs(Workers& workers, const Conv& conv, bool multiplies_zeros, const float* x,
                 const float* kernel, float* y);
// Adds the products with zeros, which the kernels skip.
void MendKernelGradient(Workers& workers, const Conv& conv, const float* dy, float* dkernel);

}  // namespace jb::nn
