// Pixel shuffle and its inverse: channels become squares of pixels, or those become channels.
#pragma once

#include <cstdint>

#include "base/parallel.h"
#include "layout/tensor.h"

namespace jb {

// The attributes of the pixel shuffle target (docs/format.md), but for its descriptors.
struct PixelShuffleAttributes {
  Ints axes;
  int64_t factor, mode, inverse;
};

// `sizes` is null without run-time axes.
void PixelShuffle(Workers& workers, const PixelShuffleAttributes& attributes, const Tensor& source,
                  const Buffer* sizes, const Tensor& target);

}  // namespace jb
