// Chooses the algorithm for each convolution.
#include "nn/conv/conv.h"

#include <algorithm>

#include "base/error.h"
#include "nn/conv/depthwise.h"
#include "nn/conv/non_finite.h"
#include "nn/conv/product.h"

namespace jb::nn {
namespace {

void RunPass(Workers& workers, const ConvPass& pass) {
  (pass.conv.IsDepthwise() ? ConvolveDepthwise : ConvolveAsProduct)(workers, pass);
  MendNonFinite(workers, pass);
}

}  // namespace

void Validate(const Conv& conv) {
  Require(conv.inputs >= 1 && conv.outputs >= 1 && conv.groups >= 1 &&
              conv.inputs % conv.groups == 0 && conv.outputs % conv.groups == 0,
          "cannot connect ", conv.inputs, " to ", conv.outputs, " channels in ", conv.groups,
          " groups");
  Require(!conv.dense_input || conv.groups == 1, "a dense input takes 1 group, not ", conv.groups);
}

void Convolve(Workers& workers, const Conv& conv, const float* x, const float* kernel,
              const Epilogue& epilogue, float* y) {
  RunPass(workers, {conv, Direction::kForward, x, kernel, epilogue, y});
}

void InputGradient(Workers& workers, const Conv& conv, const float* dy, const float* kernel,
                   float* dx) {
  RunPass(workers, {conv, Direction::kBackward, dy, kernel, {}, dx});
}

void KernelGradient(Workers& workers, const Conv& conv, const float* x, const float* dy,
                    float* dkernel) {
  if (conv.examples == 0) return void(std::fill_n(dkernel, conv.KernelFloats(), 0.f));
  (conv.IsDepthwise() ? DepthwiseKernelGradient : KernelGradientAsProduct)(workers, conv, x, dy,
                                                                           dkernel);
  MendNonFinite(workers, conv, dy, dkernel);
}

}  // namespace jb::nn
