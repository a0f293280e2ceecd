// The pixels of an image that are present: the first ones along each axis of those that are stored.
#pragma once

#include <array>
#include <cstdint>

#include "base/integers.h"

namespace jb::nn {

// An image of lower rank has leading axes of one element.
enum { kDepth, kHeight, kWidth, kAxes };

struct Area {
  static Area Whole(int64_t pixels) { return {{1, 1, pixels}, {1, 1, pixels}}; }

  int64_t Pixels() const { return size[kDepth] * size[kHeight] * size[kWidth]; }
  int64_t StoredPixels() const { return room[kDepth] * room[kHeight] * room[kWidth]; }

  // Where the present pixel of this row-major index is stored, up to the first absent one.
  Range RunFrom(int64_t pixel) const {
    if (size == room) return {pixel, Pixels()};
    const int64_t line = pixel / size[kWidth];
    const int64_t start =
        (line / size[kHeight] * room[kHeight] + line % size[kHeight]) * room[kWidth];
    return {start + pixel % size[kWidth], start + size[kWidth]};
  }

  std::array<int64_t, kAxes> size, room;
};

}  // namespace jb::nn
