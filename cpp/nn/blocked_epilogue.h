// An operation's epilogue, as its kernels take it.
#pragma once

#include <algorithm>
#include <vector>

#include "nn/epilogue.h"
#include "nn/image.h"

namespace jb::nn {

// Whole blocks of `values`. Without any, and in the padding, they hold `neutral`.
class InBlocks {
 public:
  InBlocks(const float* values, int64_t channels, float neutral) : values_(values) {
    if (values && channels % kLanes == 0) return;
    padded_.assign(Blocks(channels) * kLanes, neutral);
    if (values) std::copy_n(values, channels, padded_.begin());
  }

  const float* At(int64_t block) const {
    return (padded_.empty() ? values_ : padded_.data()) + block * kLanes;
  }

 private:
  const float* values_;
  std::vector<float> padded_;
};

class BlockedEpilogue {
 public:
  // Adding -0 changes no value, not even a zero's sign.
  BlockedEpilogue(const Epilogue& epilogue, int64_t channels)
      : given_(epilogue),
        scale_(epilogue.scale, channels, 1),
        bias_(epilogue.bias, channels, -0.f) {}

  // For a kernel whose channels start at `block`, and whose target starts `offset` floats on.
  Epilogue At(int64_t block, int64_t offset) const {
    return {scale_.At(block), bias_.At(block), given_.residual ? given_.residual + offset : nullptr,
            given_.activation};
  }

 private:
  const Epilogue given_;
  const InBlocks scale_, bias_;
};

}  // namespace jb::nn
