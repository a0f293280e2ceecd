// Spares a chain's channel shuffles their pass. One moves behind a depthwise convolution, whose
// result may be smaller, and a pointwise one reads its inputs where they were before the shuffle.
#pragma once

#include <vector>

#include "nn/aligned_floats.h"
#include "nn/chain.h"

namespace jb::nn {

// The stages then point to the weights that it returns.
[[nodiscard]] std::vector<AlignedFloats> AbsorbShuffles(std::vector<Stage>& stages);

}  // namespace jb::nn
