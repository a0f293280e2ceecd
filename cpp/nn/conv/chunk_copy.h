// A copy in f32 of what a chunk of a product meets of a narrow image. It stays in the cache.
#pragma once

#include "nn/widened.h"

namespace jb::nn {

// Each block's plane holds the same stretches of the image, one after another.
class ChunkCopy {
 public:
  void Clear() { stretches_.clear(), size_ = 0, blocks_ = {}; }

  // Takes in these elements of a block. Gives what to add to their offsets, for those in a plane.
  int64_t Add(Range elements) {
    if (stretches_.empty() || elements.begin < stretches_.back().begin ||
        elements.begin > stretches_.back().end)
      stretches_.push_back({elements.begin, elements.begin});
    Range& last = stretches_.back();
    size_ += Max(elements.end - last.end, 0), last.end = Max(last.end, elements.end);
    return size_ - last.end;
  }

  // Copies those of these blocks, unless it holds them.
  void Fill(const Kernels& kernels, const float* image, Number type, int64_t plane, Range blocks) {
    if (blocks.begin >= blocks_.begin && blocks.end <= blocks_.end) return;
    blocks_ = blocks;
    float* to = room_.Room(blocks.size() * Plane());
    first_ = Advanced(to, -blocks.begin * Plane(), Number::kF32);
    for (const Range stretch : stretches_) {
      const float* const from = Advanced(image, blocks.begin * plane + stretch.begin, type);
      WidenRuns(kernels, from, type, stretch.size(), to, blocks.size(), plane, Plane());
      to += stretch.size();
    }
  }

  // An odd number of lines keeps the blocks out of each other's sets in the cache.
  int64_t Plane() const { return size_ | kLanes; }
  // Where that block lies, or would lie.
  const float* Block(int64_t block) const {
    return Advanced(first_, block * Plane(), Number::kF32);
  }

 private:
  std::vector<Range> stretches_;
  int64_t size_ = 0;
  Range blocks_ = {};
  AlignedFloats room_;
  const float* first_ = nullptr;
};

}  // namespace jb::nn
