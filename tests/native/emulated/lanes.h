// Reads and makes vectors lane by lane.
#pragma once

#include <cstdint>
#include <cstring>

namespace emulated {

// Each instruction set has copies of its own.
namespace {

template <class T, class V>
T Lane(const V& vector, int i) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + i * sizeof value, sizeof value);
  return value;
}

template <class T, class V, class Make>
V Each(const Make& make) {
  T lanes[sizeof(V) / sizeof(T)];
  for (int i = 0; i < int(sizeof(V) / sizeof(T)); ++i) lanes[i] = make(i);
  return Lane<V>(lanes, 0);
}

template <class T, class V>
V Picked(uint64_t mask, V first, V index, V second) {
  constexpr int kCount = sizeof(V) / sizeof(T);
  return Each<T, V>([&](int i) {
    const int at = Lane<T>(index, i) % (2 * kCount);
    return mask >> i & 1 ? Lane<T>(at < kCount ? first : second, at % kCount) : 0;
  });
}

}  // namespace
}  // namespace emulated
