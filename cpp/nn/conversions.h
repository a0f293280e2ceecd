// The types of a chain's inner images.
#pragma once

#include "nn/widened.h"

namespace jb::nn {

// Each is in the type that its reader takes. Where a stage cannot read or write its type, an
// identity converts it. Copies of kernels, and of a dense input, go to `widened`.
std::vector<Stage> WithConversions(std::vector<Stage> stages, Number from, Number to,
                                   Widened& widened);

}  // namespace jb::nn
