// Puts non-finite values where lax's convolution has them on a CPU.
//
// lax multiplies the zeros of padding, and those that a stride inserts, so 0 * inf gives NaN. The
// one exception is the input gradient with one group, no dilation and a stride, which multiplies
// none. Products multiply all such zeros and depthwise kernels skip most, which shows only where
// the other factor is not finite. These functions redo the channels that have such a factor.
#pragma once

#include "nn/conv/conv.h"

namespace jb::nn {

// Call them on what the kernels wrote.
void MendNonFinite(Workers& workers, const ConvPass& pass);
void MendNonFinite(Workers& workers, const Conv& conv, const float* dy, float* dkernel);

}  // namespace jb::nn
