// Convolution and its gradients. Kernels are HWIO.
#pragma once

#include "base/parallel.h"
#include "nn/epilogue.h"
#include "nn/window.h"

namespace jb::nn {

struct Conv {
  int64_t Taps() const { return window.rows.taps * window.cols.taps; }
  int64_t KernelFloats() const { return Taps() * (inputs / groups) * outputs; }
  bool IsDepthwise() const { return !dense_input && groups == inputs && groups == outputs; }

  Window window;
  int64_t examples, inputs, outputs, groups;
  // The input is stored as (examples, H, W, inputs), as a photo is.
  bool dense_input;
};

// Refuses channels that the groups do not fit.
void Validate(const Conv& conv);

// The results must not be empty.
void Convolve(Workers& workers, const Conv& conv, const float* x, const float* kernel,
              const Epilogue& epilogue, float* y);
void InputGradient(Workers& workers, const Conv& conv, const float* dy, const float* kernel,
                   float* dx);
void KernelGradient(Workers& workers, const Conv& conv, const float* x, const float* dy,
                    float* dkernel);

// What the algorithms take: a convolution in either direction, with its buffers.
struct ConvPass {
  bool forward() const { return direction == Direction::kForward; }
  int64_t TargetChannels() const { return forward() ? conv.outputs : conv.inputs; }

  const Conv& conv;
  Direction direction;
  const float *source, *kernel;
  Epilogue epilogue;
  float* target;
};

}  // namespace jb::nn
