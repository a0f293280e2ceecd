#include "layout/tensor.h"

#include <algorithm>

#include "base/error.h"

namespace jb {

void PackDigits(View& view) {
  int64_t stride = view.width;
  for (int i = view.digits.size() - 1; i >= 0; --i) {
    view.digits[i].stride = stride;
    stride *= view.digits[i].extent;
  }
}

int64_t BlockOf(const View& view, int axis) {
  int64_t block = 1;
  for (const Digit& digit : view.digits) {
    if (digit.axis == axis) block = Max(block, digit.weight);
  }
  return block;
}

int64_t BytesOf(const View& view) {
  int64_t bytes = view.width;
  for (const Digit& digit : view.digits) bytes += (digit.extent - 1) * digit.stride;
  return HasSlots(view) ? bytes : 0;
}

bool HasSlots(const View& view) {
  return std::all_of(view.axes.begin(), view.axes.end(),
                     [](const Axis& axis) { return axis.capacity > 0; });
}

void Narrow(View& view, int axis, int64_t first, Axis extent) {
  view.data += OffsetAlong(view, axis, first);
  view.axes[axis] = extent;
  Digit& outermost = *std::find_if(view.digits.begin(), view.digits.end(),
                                   [&](const Digit& digit) { return digit.axis == axis; });
  outermost.extent = CeilDiv(extent.capacity, outermost.weight);
}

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

void RequireSameBatch(const Tensor& a, const Tensor& b) {
  Require(a.batch_shape == b.batch_shape, "the batch shapes ", a.batch_shape, " and ",
          b.batch_shape, " differ");
}

void RequireSameAxes(const Tensor& source, const Tensor& target) {
  RequireSameBatch(source, target);
  const int rank = source.descriptor.rank();
  Require(rank == target.descriptor.rank(), "the source has ", rank, " axes and the target ",
          target.descriptor.rank());
  for (int axis = 0; axis < rank; ++axis) {
    const bool run_time = source.descriptor.sizes[axis] == kRunTimeSize;
    Require(run_time == (target.descriptor.sizes[axis] == kRunTimeSize), "axis ", axis,
            " has a run-time size on one side only");
  }
}

void RequireSameSize(const Tensor& source, const Tensor& target, int axis) {
  const int64_t from = source.view.axes[axis + 1].size, to = target.view.axes[axis + 1].size;
  Require(from == to || source.descriptor.sizes[axis] == kRunTimeSize, "axis ", axis,
          " has the size ", from, " in the source and ", to, " in the target");
}

}  // namespace jb
