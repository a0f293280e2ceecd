// Descriptors, as docs/format.md defines them.
#pragma once

#include <cstdint>

#include "base/small_vector.h"
#include "layout/buffer.h"

namespace jb {

inline constexpr int kMaxRank = 32;
inline constexpr int kMaxBlocks = 12;
inline constexpr int64_t kMaxBlockProduct = int64_t{1} << 24;

inline constexpr int64_t kBufferExtent = -1;
inline constexpr int64_t kRunTimeSize = -2;

struct Block {
  int axis;
  int64_t size;
};

struct Descriptor {
  int rank() const { return sizes.size(); }
  int64_t BlockProduct(int axis) const;
  int RunTimeAxes() const;

  SmallVector<int64_t, kMaxRank> sizes;
  SmallVector<int, kMaxRank> order;
  SmallVector<Block, kMaxBlocks> blocks;
};
Descriptor DecodeDescriptor(Ints fields);

}  // namespace jb
