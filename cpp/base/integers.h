// Integer arithmetic and ranges. Kernels may call the static functions: internal linkage keeps
// each instruction set's copy apart.
#pragma once

#include <cstdint>

namespace jb {

static constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }
static constexpr int64_t CeilDiv(int64_t a, int64_t b) { return a / b + (a % b > 0); }
static constexpr bool Within(int64_t index, int64_t extent) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(extent);
}

struct Range {
  [[gnu::always_inline]] int64_t size() const { return end - begin; }

  int64_t begin, end;
};

// The steps k < count for which start + k * step lies in [0, extent).
static constexpr Range StepsWithin(int64_t start, int64_t step, int64_t count, int64_t extent) {
  const int64_t begin = start >= 0 ? 0 : Min(CeilDiv(-start, step), count);
  const bool ends_within = start + (count - 1) * step < extent;
  return {begin, ends_within ? count : Max(CeilDiv(extent - start, step), begin)};
}

}  // namespace jb
