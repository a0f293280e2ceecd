// Finds the loads and swizzles that make one vector.
#pragma once

#include <cstdint>
#include <vector>

#include "base/integers.h"
#include "move/kernels/arguments.h"

namespace jb {

// A part of a table, as loads see it.
struct PickedPart {
  Range readable;  // At the first step, so that every step stays within the part.
  int64_t step_stride;
};

// A word of a vector, and where it comes from.
struct PickedWord {
  int source;
  int64_t offset;
  int position;
};

struct PickedLoad {
  int source;
  int64_t offset;
  Control control;
};

// For words of one size, in vectors that take `unrolled` steps at a time.
struct PickFinder {
  const std::vector<PickedPart>& parts;
  int vector_bytes, word_bytes;
  int64_t unrolled;

  // Gives the fewest loads that hold all the words, or false if this swizzle cannot reach one.
  bool Cover(Swizzle swizzle, std::vector<PickedWord> words, std::vector<PickedLoad>& loads) const;
};

}  // namespace jb
