// Convolution and its gradients. Kernels are (taps..., inputs of a group, outputs).
#pragma once

#include "base/parallel.h"
#include "nn/epilogue.h"
#include "nn/window.h"

namespace jb::nn {

// Where a kernel holds the weight that a tap has for an input and an output of a group.
struct KernelStrides {
  int64_t At(int64_t tap_index, int64_t group_index, int64_t input_index,
             int64_t output_index) const {
    return first + tap_index * tap + group_index * group + input_index * input +
           output_index * output;
  }

  int64_t first, tap, group, input, output;
};

struct Conv {
  int64_t GroupInputs() const { return inputs / groups; }
  int64_t GroupOutputs() const { return outputs / groups; }
  int64_t KernelFloats() const { return window.Taps() * GroupInputs() * outputs; }
  bool IsDepthwise() const { return !dense_input && groups == inputs && groups == outputs; }
  KernelStrides Strides() const;

  Window window;
  int64_t examples, inputs, outputs, groups;
  // The input is stored as (examples, pixels..., inputs), as a photo is.
  bool dense_input = false;
  // The kernel is stored for the convolution that this is the adjoint of.
  bool is_adjoint = false;
};

// Refuses channels that the groups do not fit, and what a dense input cannot have.
void Validate(const Conv& conv);

// The convolution that takes the gradient of this one's output to that of its input.
Conv Adjoint(Conv conv);

// The results must not be empty.
void Convolve(Workers& workers, Conv conv, const float* x, const float* kernel,
              const Epilogue& epilogue, float* y);
void KernelGradient(Workers& workers, Conv conv, const float* x, const float* dy, float* dkernel);

}  // namespace jb::nn
