// Where the elements of a buffer lie, once it is checked against its descriptor.
#pragma once

#include <cstdint>

#include "base/integers.h"
#include "base/small_vector.h"
#include "layout/buffer.h"
#include "layout/descriptor.h"

namespace jb {

// One stored axis of a logical axis: its index i lies at (i / weight % extent) * stride bytes.
struct Digit {
  int axis;
  int64_t extent;
  int64_t weight;
  int64_t stride;
};

// Indices from `size` up to `capacity` are padding.
struct Axis {
  int64_t size;
  int64_t capacity;
};

// Where a tensor's elements lie. Axis 0 is all batch axes as one, and the descriptor's follow.
struct View {
  char* data;
  const char* end;  // Of the whole buffer: vector loads may run up to here.
  int64_t width;
  SmallVector<Axis, kMaxRank + 2> axes;
  SmallVector<Digit, kMaxRank + kMaxBlocks + 2> digits;  // In storage order.
};

// A number for each axis of a view.
using Index = SmallVector<int64_t, kMaxRank + 2>;

// The bytes that `index` along `axis` adds to an element's address.
int64_t OffsetAlong(const View& view, int axis, int64_t index);

// The product of the blocks of `axis`.
int64_t BlockOf(const View& view, int axis);
// From the first slot to the end of the last.
int64_t BytesOf(const View& view);
bool HasSlots(const View& view);

// Keeps the indices of `axis` from `first` on, which starts a block.
void Narrow(View& view, int axis, int64_t first, Axis extent);
// Gives the digits row-major strides.
void PackDigits(View& view);

// A row-major view of `data` with the sizes of `like` and no padding.
View RowMajorLike(const View& like, char* data, const char* end);

// A buffer with the descriptor that it was checked against.
struct Tensor {
  Descriptor descriptor;
  Ints batch_shape;
  int64_t bytes;
  View view;  // A run-time axis has its capacity as its size.
};
Tensor Bind(const Descriptor& descriptor, const Buffer& buffer);
void RequireSameBatch(const Tensor& a, const Tensor& b);
// Refuses tensors that differ in their batch, their rank or which axes have run-time sizes.
void RequireSameAxes(const Tensor& source, const Tensor& target);
// Refuses a static axis whose sizes differ.
void RequireSameSize(const Tensor& source, const Tensor& target, int axis);

}  // namespace jb
