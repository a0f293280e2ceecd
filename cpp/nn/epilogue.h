// What is applied to sums before they are stored.
#pragma once

#include <cstdint>

namespace jb::nn {

// In the order of their codes in docs/format.md.
enum class Function {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kHardSwish,
  kSigmoid,
  kSilu,
  kGelu,
  kExactGelu,
};
inline constexpr int kFunctions = 9;

// These cost so little that kernels apply them in registers.
static constexpr bool IsClamp(Function function) { return function <= Function::kRelu6; }

struct Activation {
  Function function = Function::kNone;
  float slope = 0;  // Of a leaky relu.
};

// activation(sum * scale + bias + residual). The scale and the bias have a value for each channel,
// and the residual is stored as the result is. Operations take null for any of the three; kernels
// take whole blocks of the first two.
struct Epilogue {
  [[gnu::always_inline]] bool empty() const {
    return !scale && !bias && !residual && activation.function == Function::kNone;
  }

  const float *scale = nullptr, *bias = nullptr, *residual = nullptr;
  Activation activation;
};

}  // namespace jb::nn
