// A convolution of integers or bf16 reads copies of its input, which have the padding and no
// stride. So every tap of neighbouring pixels lies at one offset from neighbouring *cells*: 16
// bytes of a pixel.
#pragma once

#include "nn/writer.h"

namespace jb::nn {

// A rectangle of the positions of one phase. Only Winograd's squares take several examples.
struct SheetChunk {
  Range examples;
  int64_t phase, depth;
  Range rows, cols;
};

struct SheetCoding {
  uint8_t zero_point, flip;
  bool splits;  // Keeps the even and the odd bytes apart, as pairs of int16.
};

// A *sheet* is the copy of one cell of each pixel, for the taps that meet the same positions of the
// source.
class Sheets {
 public:
  // A chunk has up to so many cells and pixels. There is room for whole squares of `side` pixels.
  Sheets(const Conv& conv, const PhasedWindow& window, int64_t cells, int64_t most_pixels,
         int64_t side);

  // The largest chunk.
  int64_t rows() const { return axes_[kHeight].count; }
  int64_t cols() const { return axes_[kWidth].count; }
  int64_t plane_bytes() const { return plane_; }
  int64_t row_bytes() const { return axes_[kWidth].extent * kLanes; }
  int64_t odd_bytes() const { return half_; }

  std::array<Phase, kAxes> PhasesOf(int64_t phase) const;
  // Of the first cell, for these of a phase's taps.
  int64_t OffsetOf(const Position& taps) const;
  // Whether all terms come in rows of three taps, which read neighbouring cells.
  bool HasRowsOfTaps() const;
  // `flip` is added to each byte, after the zero point has been put in the padding. Returns whether
  // any is then over 127.
  bool Copy(const SheetChunk& chunk, int64_t example, Range cells, const float* x,
            const SheetCoding& coding, char* target) const;

 private:
  // Tap k lies in sheet k % sheets, k / sheets * shift positions on.
  struct Axis {
    Axis() = default;
    Axis(const Steps& steps, int64_t count, bool shares);

    int64_t count, sheets, shift, extent;
  };

  void Cut(int64_t rows, int64_t cols, int64_t side);

  const Conv& conv_;
  const PhasedWindow& window_;
  const int64_t cells_;
  Axis axes_[kAxes];
  int64_t plane_, half_;
};

}  // namespace jb::nn
