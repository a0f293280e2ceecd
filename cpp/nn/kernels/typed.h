// Vectors of an image in any floating-point type.
#pragma once

#include "nn/kernels/arguments.h"
#include "simd/convert.h"

namespace jb::JB_ISA {

// Calls body(type), where type.value is a constant.
template <class Body>
JB_INLINE void WithFloatType(Number type, Body body) {
  WithConstant<int(Number::kF16) + 1>(int(type) + 1, [&](auto count) JB_INLINE_LAMBDA {
    body(std::integral_constant<Number, Number(count.value - 1)>());
  });
}

template <class Body>
JB_INLINE void WithF32OrBf16(Number type, Body body) {
  type == Number::kF32 ? body(std::integral_constant<Number, Number::kF32>())
                       : body(std::integral_constant<Number, Number::kBf16>());
}

template <Number kType>
JB_INLINE Floats LoadFloats(const float* image, int64_t offset) {
  return LoadNumbers<kType>(reinterpret_cast<const char*>(image) + offset * WidthOf(kType));
}

// With `has_bf16`, subnormals become zeros, as they do in the arithmetic of XLA's threads.
template <Number kType>
JB_INLINE void StoreFloats(float* image, int64_t offset, Floats value,
                           [[maybe_unused]] bool has_bf16) {
  if constexpr (kType == Number::kF32) return Store(image + offset, value);
  char* const dst = reinterpret_cast<char*>(image) + offset * WidthOf(kType);
#if defined(__AVX512F__)
  if (kType == Number::kBf16 && has_bf16) return Store(dst, x86::NearestBf16<Bytes<32>>(value));
#endif
  char whole[kVectorBytes];
  StoreNumbers<kType>(whole, [=](int) JB_INLINE_LAMBDA { return value; });
  __builtin_memcpy(dst, whole, kVectorFloats * WidthOf(kType));
}

}  // namespace jb::JB_ISA
