#include "layout/tensor.h"

#include "base/error.h"

namespace jb {
namespace {

// Gives the digits row-major strides.
void PackDigits(View& view) {
  int64_t stride = view.width;
  for (int i = view.digits.size() - 1; i >= 0; --i) {
    view.digits[i].stride = stride;
    stride *= view.digits[i].extent;
  }
}

}  // namespace

int64_t OffsetAlong(const View& view, int axis, int64_t index) {
  int64_t offset = 0;
  for (const Digit& digit : view.digits) {
    if (digit.axis != axis || digit.weight > index) continue;
    if (digit.weight == 1) return offset + index * digit.stride;
    offset += index / digit.weight * digit.stride;
    index %= digit.weight;
  }
  return offset;
}

View RowMajorLike(const View& like, char* data, const char* end) {
  View view;
  view.data = data;
  view.end = end;
  view.width = like.width;
  for (const Axis& axis : like.axes) {
    view.digits.push_back({view.axes.size(), axis.size, 1, 0});
    view.axes.push_back({axis.size, axis.size});
  }
  PackDigits(view);
  return view;
}

Tensor Bind(const Descriptor& descriptor, const Buffer& buffer) {
  const int rank = descriptor.rank(), block_count = descriptor.blocks.size();
  const int64_t batch_rank = buffer.shape.size - rank - block_count;
  Require(batch_rank >= 0, "a buffer of shape ", buffer.shape, " cannot hold ", rank, " axes and ",
          block_count, " blocks");
  Tensor tensor;
  tensor.descriptor = descriptor;
  tensor.batch_shape = buffer.shape.First(batch_rank);
  tensor.bytes = CountElements(buffer) * buffer.width;
  View& view = tensor.view;
  view.data = buffer.data;
  view.end = buffer.data + tensor.bytes;
  view.width = buffer.width;

  const int64_t* extents = buffer.shape.data + batch_rank;
  for (int i = 0; i < block_count; ++i) {
    Require(extents[rank + i] == descriptor.blocks[i].size, "a buffer of shape ", buffer.shape,
            " has ", extents[rank + i], " where the descriptor has a block of ",
            descriptor.blocks[i].size);
  }
  int64_t batch = 1;
  for (int64_t extent : tensor.batch_shape) batch *= extent;
  for (int axis = 0; axis <= rank; ++axis) view.axes.push_back({batch, batch});
  view.digits.push_back({0, batch, 1, 0});
  for (int i = 0; i < rank; ++i) {
    const int axis = descriptor.order[i];
    const int64_t block = descriptor.BlockProduct(axis), size = descriptor.sizes[axis];
    const int64_t capacity = extents[i] * block;
    Require(size < 0 || (size <= capacity && size > capacity - block), "a buffer of shape ",
            buffer.shape, " has the extent ", extents[i], " for axis ", axis, " of size ", size,
            " in blocks of ", block);
    view.axes[axis + 1] = {size < 0 ? capacity : size, capacity};
    view.digits.push_back({axis + 1, extents[i], block, 0});
  }
  for (int i = 0; i < block_count; ++i) {
    const Block& block = descriptor.blocks[i];
    int64_t weight = 1;
    for (int j = i + 1; j < block_count; ++j) {
      if (descriptor.blocks[j].axis == block.axis) weight *= descriptor.blocks[j].size;
    }
    view.digits.push_back({block.axis + 1, block.size, weight, 0});
  }
  PackDigits(view);
  return tensor;
}

void RequireSameBatchAndWidth(const Tensor& a, const Tensor& b) {
  Require(a.batch_shape == b.batch_shape, "the batch shapes ", a.batch_shape, " and ",
          b.batch_shape, " differ");
  Require(a.view.width == b.view.width, "the element widths ", a.view.width, " and ", b.view.width,
          " differ");
}

}  // namespace jb
