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

// Cuts [0, count) at multiples of `unit` into pieces that are as equal as can be, and never empty.
class EvenCut {
 public:
  // Fewer pieces if there are not enough units.
  static EvenCut Into(int64_t count, int64_t pieces, int64_t unit = 1) {
    return EvenCut(count, pieces, unit);
  }
  // The fewest pieces of at most `longest`, or of one unit if that is longer.
  static EvenCut AtMost(int64_t count, int64_t longest, int64_t unit = 1) {
    return EvenCut(count, CeilDiv(CeilDiv(count, unit), Max(longest / unit, 1)), unit);
  }

  int64_t pieces() const { return pieces_; }
  Range operator[](int64_t piece) const { return {Start(piece), Min(Start(piece + 1), count_)}; }

 private:
  EvenCut(int64_t count, int64_t pieces, int64_t unit) : count_(count), unit_(unit) {
    const int64_t units = CeilDiv(count, unit);
    pieces_ = Min(pieces, units);
    units_each_ = pieces_ > 1 ? units / pieces_ : units;
    longer_pieces_ = units - units_each_ * pieces_;
  }
  int64_t Start(int64_t piece) const {
    return (piece * units_each_ + Min(piece, longer_pieces_)) * unit_;
  }

  int64_t count_, unit_, pieces_, units_each_, longer_pieces_;
};

}  // namespace jb
