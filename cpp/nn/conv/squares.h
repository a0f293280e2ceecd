// A convolution's images, as the squares that Winograd's algorithm transforms.
#pragma once

#include "cpu/kernels.h"
#include "nn/conv/conv.h"

namespace jb::nn {

// A segment is a block of the inputs at one tap in depth.
class SquareGrid {
 public:
  static bool Fits(const Conv& conv);

  explicit SquareGrid(const Conv& conv);

  int64_t Count() const { return conv_.examples * conv_.window[kDepth].out * rows_ * cols_; }
  int64_t Segments() const { return conv_.window[kDepth].taps * Blocks(conv_.inputs); }
  int64_t LanesOfSegment(int64_t segment) const { return LanesOf(BlockOf(segment), conv_.inputs); }
  // The kernel's element for its first input, and the first of the 3x3 taps and of the outputs.
  int64_t WeightsOf(int64_t segment) const {
    return conv_.Strides().At(TapOf(segment) * kWinogradTaps, 0, BlockOf(segment) * kLanes, 0);
  }

  // Each point gets a blocked image, whose pixels are the squares and whose blocks the segments.
  void TransformInputs(Range squares, Range segments, const float* x, float* points) const;
  // Fills `room` with the squares of the output's first block. At each point they have `blocks`.
  Squares Outputs(Range squares, int64_t blocks, Square* room) const;
  // For each square, the outputs whose windows hold only zeros, as `Square::blank`.
  void FindBlanks(Range squares, const float* x, uint32_t* blanks) const;

 private:
  // Whether an input pixel has only zeros, in all that the output's `depth` reads.
  bool IsBlank(const float* image, int64_t depth, int64_t row, int64_t col) const;
  int64_t TapOf(int64_t segment) const { return segment / Blocks(conv_.inputs); }
  int64_t BlockOf(int64_t segment) const { return segment % Blocks(conv_.inputs); }
  // Calls visit(index from the first, example, depth, first row, first column) of the output.
  template <class Visit>
  void ForEach(Range squares, const Visit& visit) const;

  const Conv& conv_;
  const int64_t rows_, cols_;
};

// Between the points of so many pixels or rows, each of a block. An odd number of lines keeps the
// 36 out of each other's sets in the cache.
inline int64_t PointFloats(int64_t blocks) { return (blocks | 1) * kLanes; }

}  // namespace jb::nn
