// Working memory that each thread keeps, so that no call allocates or faults it in.
#pragma once

#include <memory>

#include "cpu/tuning.h"
#include "nn/image.h"

namespace jb::nn {

// Sized to stay in the second-level cache.
struct alignas(64) Scratch {
  static constexpr int64_t kMatrixFloats = 64 * 1024, kStageFloats = 32 * 1024;

  float matrix[kMatrixFloats];  // Packed weights, or the sums of their gradient.
  float stage[kStageFloats];    // A chunk of patches.
};

static_assert(kMostGradientSegments * kMostGradientBlocks * kLanes * kLanes <=
              Scratch::kMatrixFloats);
static_assert(kMostGradientSegments * kMostGradientPixels * kLanes <= Scratch::kStageFloats);

inline Scratch& ThreadScratch() {
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new Scratch);
  return *scratch;
}

}  // namespace jb::nn
