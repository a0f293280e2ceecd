#include "layout/descriptor.h"

#include <algorithm>

#include "base/error.h"

namespace jb {

int64_t Descriptor::BlockProduct(int axis) const {
  int64_t product = 1;
  for (const Block& block : blocks) product *= block.axis == axis ? block.size : 1;
  return product;
}

int Descriptor::RunTimeAxes() const {
  return static_cast<int>(std::count(sizes.begin(), sizes.end(), kRunTimeSize));
}

Descriptor DecodeDescriptor(Ints fields) {
  Require(fields.size >= 2, "the descriptor ", fields, " lacks its rank and block count");
  const int64_t rank = fields[0], block_count = fields[1];
  Require(rank >= 0 && rank <= kMaxRank, "descriptor rank ", rank, " is outside 0..", kMaxRank);
  Require(block_count >= 0 && block_count <= kMaxBlocks, "descriptor block count ", block_count,
          " is outside 0..", kMaxBlocks);
  const int64_t length = 2 + 2 * rank + 2 * block_count;
  Require(fields.size == length, "the descriptor ", fields, " has ", fields.size,
          " fields where its rank and block count need ", length);

  Descriptor descriptor;
  uint64_t stored = 0;
  for (int i = 0; i < rank; ++i) {
    const int64_t size = fields[2 + i], axis = fields[2 + rank + i];
    Require(size >= kRunTimeSize, "the descriptor ", fields, " has the size ", size);
    Require(axis >= 0 && axis < rank && !(stored >> axis & 1), "the order in the descriptor ",
            fields, " is not a permutation of its ", rank, " axes");
    stored |= uint64_t{1} << axis;
    descriptor.sizes.push_back(size);
    descriptor.order.push_back(static_cast<int>(axis));
  }
  int64_t product = 1;
  for (int64_t i = 2 + 2 * rank; i < length; i += 2) {
    const int64_t axis = fields[i], size = fields[i + 1];
    Require(axis >= 0 && axis < rank, "the descriptor ", fields, " blocks axis ", axis, " of ",
            rank);
    Require(size >= 1, "the descriptor ", fields, " has a block of ", size);
    Require(size <= kMaxBlockProduct && (product *= size) <= kMaxBlockProduct,
            "the blocks of the descriptor ", fields, " multiply to more than the limit of 2^24");
    Require(fields[2 + axis] != kBufferExtent, "the descriptor ", fields,
            " takes the size of blocked axis ", axis, " from the buffer");
    descriptor.blocks.push_back({static_cast<int>(axis), size});
  }
  return descriptor;
}

}  // namespace jb
