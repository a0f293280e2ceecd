#include "nn/epilogue.h"

#include "base/error.h"

namespace jb::nn {

Activation ParseActivation(int64_t code) {
  Require(code >= 0 && code <= 2, "activation is ", code, ", not 0, 1 or 2");
  return static_cast<Activation>(code);
}

float Activate(float value, Activation activation) {
  if (activation != Activation::kNone && value < 0) return 0;
  return activation == Activation::kRelu6 && value > 6 ? 6 : value;
}

}  // namespace jb::nn
