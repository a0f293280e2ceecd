// Working memory that each thread keeps, so that no call allocates or faults it in.
#pragma once

#include <memory>

#include "cpu/tuning.h"
#include "nn/image.h"

namespace jb::nn {

struct alignas(64) Scratch {
  float matrix[kMatrixFloats];  // Packed weights, or the sums of their gradient.
  float stage[kStageFloats];    // A chunk of patches.
};

static_assert(kMostGradientSegments * kMostGradientBlocks * kLanes * kLanes <= kMatrixFloats);
static_assert(kMostGradientSegments * kMostGradientPixels * kLanes <= kStageFloats);

inline Scratch& ThreadScratch() {
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new Scratch);
  return *scratch;
}

}  // namespace jb::nn
