// A patch is what the window reads for one pixel of the target. Patches are the rows of a matrix,
// which is made a chunk at a time.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "nn/conv/conv.h"
#include "nn/kernels/arguments.h"

namespace jb::nn {

// Up to 16 consecutive values of a patch, which meet consecutive rows of the kernel.
struct Segment {
  int64_t row_tap, col_tap, block, lane, count;
  int64_t dense_start;  // Where a dense input's segment begins, from the window's left edge.
  int64_t weights;      // The kernel's element for the first value and the group's first target.
};

// Consecutive pixels of one example.
struct Chunk {
  int64_t example;
  Range pixels;
};

class Patches {
 public:
  Patches(const Conv& conv, Direction direction, const float* source);

  // A 1x1 convolution reads its source as it lies. The others copy to a stage.
  bool InPlace() const { return in_place_; }
  int64_t Pixels() const { return height_ * width_; }
  int64_t ExampleFloats() const { return example_floats_; }

  const Segment* Segments(int64_t group) const { return segments_.data() + starts_[group]; }
  int64_t SegmentCount(int64_t group) const { return starts_[group + 1] - starts_[group]; }

  // Makes `count` segments readable for a chunk, 16 floats a pixel, from the result plus
  // terms[i].scalars. `stage` has room for count * chunk.pixels.size() blocks.
  const float* Read(const Kernels& kernels, const Segment* segments, int64_t count,
                    const Chunk& chunk, float* stage, Terms* terms) const;

 private:
  void AddBlockedSegments(int64_t group, Direction direction);
  void AddDenseSegments();

  const Conv& conv_;
  const float* source_;
  bool dense_, in_place_;
  int64_t height_, width_, row_floats_, plane_floats_, example_floats_;
  std::vector<Meetings> rows_, cols_;  // For each tap.
  std::vector<int64_t> starts_;        // Of each group's segments.
  std::vector<Segment> segments_;
};

}  // namespace jb::nn
