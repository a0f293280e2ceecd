// Images are stored as (examples, blocks, pixels..., 16): a block holds 16 channels, one in each
// lane. Padding lanes are written as zeros, and no result depends on those of an operand.
#pragma once

#include <cstdint>

#include "base/integers.h"

namespace jb::nn {

inline constexpr int64_t kLanes = 16;

static constexpr int64_t Blocks(int64_t channels) { return CeilDiv(channels, kLanes); }

// How many lanes of `block` hold channels.
static constexpr int64_t LanesOf(int64_t block, int64_t channels) {
  return Min(kLanes, channels - block * kLanes);
}

// Calls visit(a channel before a shuffle, where it is after it).
template <class Visit>
static void ForEachShuffled(int64_t channels, int64_t groups, Visit visit) {
  for (int64_t group = 0, before = 0; group < groups; ++group) {
    for (int64_t after = group; after < channels; after += groups) visit(before++, after);
  }
}

}  // namespace jb::nn
