// The passes of batch and group normalization. Arrays with a value for each channel have no
// padding.
#pragma once

#include "base/parallel.h"
#include "nn/area.h"
#include "nn/epilogue.h"

namespace jb::nn {

struct Planes {
  int64_t examples, channels;
  Area area;
};

// The epilogue of x - center. A null center is 0.
struct Affine {
  const float* center;
  Epilogue epilogue;
  // The gradient adds (x - center) * slope + offset: what reaches x through its statistics.
  const float *slope = nullptr, *offset = nullptr;
};

// The images may be null.
struct AffineGradients {
  float *dx, *dresidual, *dscale, *dbias;
};

// Each channel's sums of x - center and of its square.
void Moments(Workers& workers, const Planes& planes, const float* x, const float* center,
             float* sums, float* squares);
// `y` may be `x`.
void Normalize(Workers& workers, const Planes& planes, const Affine& affine, const float* x,
               float* y);
void NormalizeGradient(Workers& workers, const Planes& planes, const Affine& affine, const float* x,
                       const float* dy, const AffineGradients& gradients);

}  // namespace jb::nn
