// The passes of batch normalization. Arrays with a value for each channel have no padding.
#pragma once

#include "base/parallel.h"
#include "nn/epilogue.h"

namespace jb::nn {

struct Planes {
  int64_t examples, channels, pixels;
};

// activation((x - center) * scale + bias), by channel.
struct Affine {
  const float *center, *scale, *bias;
  Activation activation;
  // The gradient adds (x - center) * slope + offset: what reaches x through batch statistics.
  const float *slope = nullptr, *offset = nullptr;
};

// Each channel's sums of x - center and of its square.
void Moments(Workers& workers, const Planes& planes, const float* x, const float* center,
             float* sums, float* squares);
void Normalize(Workers& workers, const Planes& planes, const Affine& affine, const float* x,
               float* y);
// `dx` may be null.
void NormalizeGradient(Workers& workers, const Planes& planes, const Affine& affine, const float* x,
                       const float* dy, float* dx, float* dscale, float* dbias);

}  // namespace jb::nn
