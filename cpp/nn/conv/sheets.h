// An integer convolution reads copies of its input, which have the padding and no stride. So every
// tap of neighbouring pixels lies at one offset from neighbouring cells of 16 bytes.
#pragma once

#include "nn/writer.h"

namespace jb::nn {

// A rectangle of the positions of one phase.
struct ByteChunk {
  int64_t example, phase, depth;
  Range rows, cols;
};

// A *sheet* is the copy of one block for the taps that meet the same positions of the source.
class Sheets {
 public:
  // `splits` keeps the even and the odd bytes apart, as pairs of int16. A chunk has up to so many
  // blocks and pixels.
  Sheets(const Conv& conv, const PhasedWindow& window, bool splits, int64_t blocks,
         int64_t most_pixels);

  // The largest chunk.
  int64_t rows() const { return axes_[kHeight].count; }
  int64_t cols() const { return axes_[kWidth].count; }
  int64_t plane_bytes() const { return plane_; }
  int64_t row_bytes() const { return axes_[kWidth].extent * kLanes; }
  int64_t odd_bytes() const { return splits_ ? half_ : 0; }
  int64_t bytes() const { return half_ * (1 + splits_); }

  std::array<Phase, kAxes> PhasesOf(int64_t phase) const;
  // Of the first block, for these of a phase's taps.
  int64_t OffsetOf(const Position& taps) const;
  // `flip` is added to each byte, after the zero point has been put in the padding.
  void Copy(const ByteChunk& chunk, Range blocks, const float* x, uint8_t zero_point, uint8_t flip,
            char* target) const;

 private:
  // Tap k lies in sheet k % sheets, k / sheets * shift positions on.
  struct Axis {
    Axis(const Steps& steps, int64_t count, bool shares);

    int64_t count, sheets, shift, extent;
  };

  void Cut(int64_t rows, int64_t cols);

  const Conv& conv_;
  const PhasedWindow& window_;
  const bool splits_;
  const int64_t blocks_;
  std::vector<Axis> axes_;
  int64_t plane_, half_;
};

}  // namespace jb::nn
