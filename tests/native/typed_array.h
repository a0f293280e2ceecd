// Buffers of any type that a stage takes.
#pragma once

#include <numeric>

#include "nn_oracle.h"

namespace jb::testing {

template <class T>
std::vector<char> BytesOf(const std::vector<double>& values) {
  std::vector<T> typed(values.begin(), values.end());
  const char* const first = reinterpret_cast<const char*>(typed.data());
  return {first, first + typed.size() * sizeof(T)};
}

inline std::vector<double> NarrowBits(std::vector<double> values, ElementType type) {
  for (double& value : values) value = Narrow(type).Bits(value);
  return values;
}

// In the order of its shape, in a buffer of just that size.
struct TypedArray {
  TypedArray(Shape shape, ElementType type, const std::vector<double>& values)
      : shape(shape),
        type(type),
        bytes(type == kF32   ? BytesOf<float>(values)
              : type == kS32 ? BytesOf<int32_t>(values)
              : type >= kF16 ? BytesOf<uint16_t>(NarrowBits(values, type))
              : type == kS8  ? BytesOf<int8_t>(values)
                             : BytesOf<uint8_t>(values)) {}

  // Floats hold the stored values, so larger sums are stored as their indices first.
  TypedArray(const Values& values, ElementType type, double padding)
      : TypedArray(values.StoredShape(), type, StoredExactly(values, padding)) {}

  static std::vector<double> StoredExactly(const Values& values, double padding) {
    Values indices = values;
    std::iota(indices.all.begin(), indices.all.end(), 0);
    std::vector<double> stored;
    for (float i : indices.Stored(-1, -1)) stored.push_back(i < 0 ? padding : values[i]);
    return stored;
  }

  TypedBuffer Buffer() {
    return {{bytes.data(), shape, type == kF32 || type == kS32 ? 4 : type >= kF16 ? 2 : 1}, type};
  }

  // Of floats.
  double operator[](int64_t i) const {
    if (type == kF32) return reinterpret_cast<const float*>(bytes.data())[i];
    return Narrow(type).Value(reinterpret_cast<const uint16_t*>(bytes.data())[i]);
  }

  Shape shape;
  ElementType type;
  std::vector<char> bytes;
};

}  // namespace jb::testing
