// An operation's epilogue, as its kernels take it.
#pragma once

#include <algorithm>
#include <vector>

#include "nn/epilogue.h"
#include "nn/image.h"

namespace jb::nn {

// Whole blocks of `values`. Without any, and in the padding, they hold `neutral`.
inline std::vector<float> InBlocks(const float* values, int64_t channels, float neutral) {
  std::vector<float> blocks(Blocks(channels) * kLanes, neutral);
  if (values) std::copy_n(values, channels, blocks.begin());
  return blocks;
}

class BlockedEpilogue {
 public:
  // Adding -0 changes no value, not even a zero's sign.
  BlockedEpilogue(const Epilogue& epilogue, int64_t channels)
      : given_(epilogue),
        scale_(InBlocks(epilogue.scale, channels, 1)),
        bias_(InBlocks(epilogue.bias, channels, -0.f)) {}

  // For a kernel whose channels start at `block`, and whose target starts `offset` floats on.
  Epilogue At(int64_t block, int64_t offset) const {
    return {&scale_[block * kLanes], &bias_[block * kLanes],
            given_.residual ? given_.residual + offset : nullptr, given_.activation};
  }

 private:
  const Epilogue given_;
  const std::vector<float> scale_, bias_;
};

}  // namespace jb::nn
