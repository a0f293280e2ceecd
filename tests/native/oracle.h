// Tensors on exactly sized buffers, addressed by plain index arithmetic as docs/format.md reads.
#pragma once

#include <cstring>
#include <memory>
#include <numeric>
#include <sstream>
#include <string>

#include "layout/tensor.h"
#include "testing.h"

namespace jb::testing {

using Shape = std::vector<int64_t>;

inline int64_t Product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline Shape Joined(Shape a, const Shape& b) {
  for (int64_t value : b) a.push_back(value);
  return a;
}

struct Spec {
  int rank() const { return static_cast<int>(extents.size()); }
  int64_t BlockProduct(int axis) const {
    int64_t product = 1;
    for (const Block& block : blocks) product *= block.axis == axis ? block.size : 1;
    return product;
  }
  Shape StoredShape() const {
    Shape shape = batch;
    for (int64_t axis : order) {
      shape.push_back((extents[axis] + BlockProduct(axis) - 1) / BlockProduct(axis));
    }
    for (const Block& block : blocks) shape.push_back(block.size);
    return shape;
  }
  Shape Fields() const {
    Shape fields = {rank(), static_cast<int64_t>(blocks.size())};
    for (int axis = 0; axis < rank(); ++axis) {
      const bool implicit = implicit_sizes && BlockProduct(axis) == 1 && !Blocked(axis);
      fields.push_back(run_time[axis] ? kRunTimeSize : implicit ? kBufferExtent : extents[axis]);
    }
    fields = Joined(fields, order);
    for (const Block& block : blocks) fields = Joined(fields, {block.axis, block.size});
    return fields;
  }
  bool Blocked(int axis) const {
    return std::any_of(blocks.begin(), blocks.end(), [&](Block b) { return b.axis == axis; });
  }

  // The elements that `index` along `axis` adds to an offset.
  int64_t Offset(int axis, int64_t index) const {
    int64_t offset = 0, stride = 1;
    for (auto block = blocks.rbegin(); block != blocks.rend(); stride *= block++->size) {
      if (block->axis != axis) continue;
      offset += index % block->size * stride;
      index /= block->size;
    }
    for (int position = rank() - 1; order[position] != axis; --position) {
      const int64_t block = BlockProduct(order[position]);
      stride *= (extents[order[position]] + block - 1) / block;
    }
    return offset + index * stride;
  }

  Shape batch, extents, order;
  std::vector<Block> blocks;
  std::vector<bool> run_time;
  bool implicit_sizes = false;
  int example_rank = 0;
  std::vector<int32_t> sizes;  // The sizes operand, flat.
};

class Array {
 public:
  // Starts as noise, so that padding is dirty and unwritten bytes show.
  Array(Shape shape, int64_t width, Random& random)
      : shape_(std::move(shape)), width_(width), bytes_(Product(shape_) * width) {
    void* memory = nullptr;
    Expect(posix_memalign(&memory, random.OneIn(4) ? 16 : 64, bytes_) == 0, "out of memory");
    data_.reset(static_cast<char*>(memory));
    uint64_t noise = random.Bits();
    for (int64_t i = 0; i < bytes_; i += 8) {
      noise = (noise ^ noise >> 29) * 0x9e3779b97f4a7c15 + 1;
      if (i + 8 <= bytes_) {
        std::memcpy(data() + i, &noise, 8);
      } else {
        std::memcpy(data() + i, &noise, bytes_ - i);
      }
    }
  }

  char* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }
  Buffer buffer() const { return {data(), shape_, width_}; }

 private:
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  Shape shape_;
  int64_t width_, bytes_;
  std::unique_ptr<char, Free> data_;
};

// A tensor's data and sizes operands.
class Operand {
 public:
  Operand(const Spec& spec, int64_t width, Random& random)
      : spec_(spec),
        width_(width),
        data_(spec.StoredShape(), width, random),
        sizes_(SizesShape(), sizeof(int32_t), random),
        sizes_buffer_(sizes_.buffer()) {
    if (sizes_.bytes()) std::memcpy(sizes_.data(), spec.sizes.data(), sizes_.bytes());
  }

  const Spec& spec() const { return spec_; }
  Buffer buffer() const { return data_.buffer(); }
  Tensor tensor() const { return Bind(DecodeDescriptor(spec_.Fields()), buffer()); }
  const Buffer* sizes() const { return RunTimeAxes() ? &sizes_buffer_ : nullptr; }

  // Calls visit(address, index along `watched`) for the present elements in logical order.
  template <class Visit>
  void ForEachElement(int watched, const Visit& visit) const {
    std::vector<Shape> offsets(spec_.rank());
    for (int axis = 0; axis < spec_.rank(); ++axis) {
      for (int64_t i = 0; i < spec_.extents[axis]; ++i) {
        offsets[axis].push_back(spec_.Offset(axis, i) * width_);
      }
    }
    const int64_t batch = Product(spec_.batch);
    for (int64_t example = 0; example < batch; ++example) {
      Walk(offsets, watched, visit, 0, example, 0, 0,
           data_.data() + example * (data_.bytes() / batch));
    }
  }

  // Calls visit(address, batch index, logical index) for the same elements.
  template <class Visit>
  void ForEachIndex(const Visit& visit) const {
    std::vector<Shape> along(spec_.rank());
    for (int axis = 0; axis < spec_.rank(); ++axis) {
      ForEachElement(axis, [&](const char*, int64_t i) { along[axis].push_back(i); });
    }
    Shape index(spec_.rank());
    size_t count = 0;
    ForEachElement(-1, [&](const char* address, int64_t) {
      for (int axis = 0; axis < spec_.rank(); ++axis) index[axis] = along[axis][count];
      ++count;
      visit(address, (address - data_.data()) / ExampleBytes(), index);
    });
  }

  const char* At(int64_t example, const Shape& index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < spec_.rank(); ++axis) offset += spec_.Offset(axis, index[axis]);
    return data_.data() + example * ExampleBytes() + offset * width_;
  }

  std::vector<const char*> Elements() const {
    std::vector<const char*> elements;
    ForEachElement(-1, [&](const char* address, int64_t) { elements.push_back(address); });
    return elements;
  }

  // Whether the present elements equal `elements` and all else is zero.
  bool Holds(const std::vector<const char*>& elements) const {
    std::vector<char> expected(data_.bytes());
    size_t count = 0;
    ForEachElement(-1, [&](const char* address, int64_t) {
      if (count < elements.size()) {
        std::memcpy(&expected[address - data_.data()], elements[count], width_);
      }
      ++count;
    });
    return count == elements.size() && std::equal(expected.begin(), expected.end(), data_.data());
  }

  friend std::ostream& operator<<(std::ostream& out, const Operand& operand) {
    return out << Ints(operand.spec_.Fields()) << " on " << operand.buffer().shape << " x "
               << operand.width_ << " bytes";
  }

 private:
  int64_t ExampleBytes() const { return data_.bytes() / Product(spec_.batch); }
  int64_t RunTimeAxes() const {
    return std::count(spec_.run_time.begin(), spec_.run_time.end(), true);
  }
  Shape SizesShape() const {
    const Shape examples(spec_.extents.begin(), spec_.extents.begin() + spec_.example_rank);
    return Joined(Joined(spec_.batch, examples), {RunTimeAxes()});
  }

  template <class Visit>
  void Walk(const std::vector<Shape>& offsets, int watched, const Visit& visit, int axis,
            int64_t example, int sizes_used, int64_t along, const char* address) const {
    if (axis == spec_.rank()) return visit(address, along);
    const int64_t size = spec_.run_time[axis] ? spec_.sizes[example * RunTimeAxes() + sizes_used++]
                                              : spec_.extents[axis];
    for (int64_t i = 0; i < size; ++i) {
      Walk(offsets, watched, visit, axis + 1,
           axis < spec_.example_rank ? example * size + i : example, sizes_used,
           axis == watched ? i : along, address + offsets[axis][i]);
    }
  }

  Spec spec_;
  int64_t width_;
  Array data_, sizes_;
  Buffer sizes_buffer_;
};

}  // namespace jb::testing
