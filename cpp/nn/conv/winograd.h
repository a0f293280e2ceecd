// Convolutions of 3x3 taps by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.
//
// A square of 4x4 outputs reads 6x6 inputs. Those, and the weights, are transformed to 36 points.
// At each point the convolution is then a product over the channels alone. Taps in depth count as
// further channels.
#pragma once

#include "nn/conv/conv.h"

namespace jb::nn {

// Whether the convolution has that shape, allows it, and would gain.
bool SuitsWinograd(const Workers& workers, const Conv& conv);
bool GradientSuitsWinograd(const Conv& conv);

// These return false if a sum is not finite. It has then spread, and the result is useless.
bool ConvolveByWinograd(Workers& workers, const Conv& conv, const float* x, const float* kernel,
                        const Epilogue& epilogue, float* y);
bool KernelGradientByWinograd(Workers& workers, const Conv& conv, const float* x, const float* dy,
                              float* dkernel);

}  // namespace jb::nn
