// What is applied to sums before they are stored.
#pragma once

#include <cstdint>

namespace jb::nn {

enum class Activation { kNone, kRelu, kRelu6 };
Activation ParseActivation(int64_t code);
// For the rare sums that no kernel finishes.
float Activate(float value, Activation activation);

// activation(sum + bias). Operations take a bias for each channel or none, and kernels take whole
// blocks of it.
struct Epilogue {
  const float* bias;
  Activation activation;
};

}  // namespace jb::nn
