// Working memory that starts on a cache line, so that no block in it spans two.
#pragma once

#include <cstdint>
#include <vector>

#include "nn/image.h"

namespace jb::nn {

class AlignedFloats {
 public:
  // Both end the use of what they gave before.
  float* Room(int64_t count) {
    blocks_.resize(Max(blocks_.size(), Max(Blocks(count), 1)));
    return reinterpret_cast<float*>(blocks_.data());
  }
  float* Zeros(int64_t count) {
    blocks_.clear();
    return Room(count);
  }

 private:
  struct alignas(kLanes * sizeof(float)) Block {
    float lanes[kLanes];
  };

  std::vector<Block> blocks_;
};

}  // namespace jb::nn
