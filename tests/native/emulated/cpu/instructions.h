// Stands for cpp/cpu/instructions.h. Each instruction goes lane by lane, as the manuals define it.
#pragma once

#include <algorithm>
#include <cmath>

#include "../lanes.h"

namespace jb::JB_ISA::x86 {

using namespace emulated;

template <class V>
V InRegister(V value) {
  return value;
}

template <class V>
V AddFloats(V sum, V a, V b) {
  return Each<float, V>([&](int i) { return std::fma(a[i], b[i], sum[i]); });
}

inline float Flushed(float x) { return std::abs(x) < 0x1p-126f ? x * 0 : x; }

template <class V>
V AddBf16Pairs(V sum, V a, V b) {
  const auto half = [](const V& pairs, int i) {
    const uint32_t bits = uint32_t{Lane<uint16_t>(pairs, i)} << 16;
    return Flushed(Lane<float>(bits, 0));
  };
  return Each<float, V>([&](int i) {
    const float odd =
        Flushed(std::fma(half(a, 2 * i + 1), half(b, 2 * i + 1), Flushed(Lane<float>(sum, i))));
    return Flushed(std::fma(half(a, 2 * i), half(b, 2 * i), odd));
  });
}

template <class A, class B, class V>
int64_t TwoProducts(const V& a, const V& b, int pair) {
  return int64_t{Lane<A>(a, 2 * pair)} * Lane<B>(b, 2 * pair) +
         int64_t{Lane<A>(a, 2 * pair + 1)} * Lane<B>(b, 2 * pair + 1);
}

template <class V>
V AddByteQuads(V sum, V positive, V any) {
  const auto two = [&](int i) { return TwoProducts<uint8_t, int8_t>(positive, any, i); };
  return Each<uint32_t, V>([&](int i) { return sum[i] + two(2 * i) + two(2 * i + 1); });
}

template <class V>
V AddInt16Pairs(V sum, V a, V b) {
  return Each<uint32_t, V>([&](int i) { return sum[i] + TwoProducts<int16_t, int16_t>(a, b, i); });
}

template <class V>
V AddDotInt16Pairs(V sum, V a, V b) {
  return AddInt16Pairs(sum, a, b);
}

template <class V>
V AddSaturatedQuads(V sum, V positive, V any) {
  const auto two = [&](int i) {
    return std::clamp<int64_t>(TwoProducts<uint8_t, int8_t>(positive, any, i), -32768, 32767);
  };
  return Each<uint32_t, V>([&](int i) { return sum[i] + two(2 * i) + two(2 * i + 1); });
}

template <class Half, class V>
Half NearestBf16(V floats) {
  return Each<uint16_t, Half>([&](int i) {
    const uint32_t bits = Lane<uint32_t>(Flushed(floats[i]), 0);
    return std::isnan(floats[i]) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

template <class V>
V PickBytes(uint64_t mask, V first, V index, V second) {
  return Picked<uint8_t>(mask, first, index, second);
}

}  // namespace jb::JB_ISA::x86
