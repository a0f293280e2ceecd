// Cuts two views of the same elements into chunks of whole blocks.
#pragma once

#include <cstdint>

#include "layout/tensor.h"

namespace jb {

struct Chunk {
  View source, target;
  Index first;
};

// Chunks are numbered in the order of the target's addresses.
class Chunks {
 public:
  // A chunk has about `bytes` on its larger side.
  Chunks(const View& source, const View& target, int64_t bytes);

  int64_t count() const;
  Chunk operator[](int64_t index) const;
  // The most that a chunk has.
  int64_t SourceSlots() const;
  int64_t TargetSlots() const;

 private:
  bool Grow();
  int64_t SourceCapacity(int axis, int64_t size) const;

  const View source_, target_;
  Index source_blocks_, extents_, counts_;
};

}  // namespace jb
