// Where a permute's units lie.
#pragma once

#include "move/kernels/arguments.h"
#include "simd/vector.h"

namespace jb::JB_ISA {

JB_INLINE char* At(const Place& place, const Stretch& stretch, int64_t pixel = 0) {
  return stretch.origins[place.buffer] + place.offset + pixel * place.pixel_stride;
}

}  // namespace jb::JB_ISA
