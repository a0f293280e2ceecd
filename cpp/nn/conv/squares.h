// Convolutions of three taps by Winograd's F(2, 3), which takes two thirds of the multiplications
// for each axis that it is nested along.
//
// Along one, a square of 2 outputs reads 4 inputs. Those, and the weights, are transformed to 4
// points. At each point the convolution is then a product over the channels alone.
//
// No output meets an input outside its window, and the only fraction is a half. Larger squares
// would be faster, but keep neither.
#pragma once

#include <cmath>

#include "nn/conv/methods.h"
#include "nn/conv/patches.h"

namespace jb::nn {

// A convolution's images, as squares. The algorithm is nested along the last `rank` axes. The taps
// along the others count as further channels: a segment is a block of the inputs at one of those.
class SquareGrid {
 public:
  // Along how many axes the convolution allows it.
  static int HighestRank(const Conv& conv);

  SquareGrid(const Conv& conv, int rank);

  int Rank() const { return rank_; }
  int64_t Points() const { return Power(kWinogradReach, rank_); }
  int64_t Sheets() const { return CeilDiv(Points(), kSheetPoints); }
  // Cuts are made for two axes. With three, this keeps their scratch about as large.
  int64_t Fewer(int64_t count) const { return rank_ > 2 ? CeilDiv(count, 2) : count; }
  int64_t Taps() const { return Power(kWinogradTaps, rank_); }
  int64_t Count() const { return conv_.examples * counts_[0] * counts_[1] * counts_[2]; }
  int64_t Terms() const { return conv_.window.Taps() / Taps() * conv_.inputs; }
  int64_t Segments() const { return conv_.window.Taps() / Taps() * Blocks(conv_.inputs); }
  int64_t LanesOfSegment(int64_t segment) const { return LanesOf(BlockOf(segment), conv_.inputs); }
  // The kernel's element for its first input, and the first of its taps and of the outputs.
  int64_t WeightsOf(int64_t segment) const {
    const int64_t tap = segment / Blocks(conv_.inputs) * Taps();
    return conv_.Strides().At(tap, 0, BlockOf(segment) * kLanes, 0);
  }

  // The points are (sheets, segments, squares).
  void TransformInputs(Range squares, Range segments, const float* x, float* points) const;
  // Adds the terms of one input of a segment to the points of a block's sums.
  void AddDirectTerms(const Squares& outputs, Range squares, int64_t segment, const float* channel,
                      const float* taps, float* sums) const;
  // Adds the memory that TransformInputs reads.
  void AddInputs(Range squares, Range segments, const float* x, std::vector<Range>& upcoming) const;
  // Fills `room` with the squares of the output's first block. Their points have `blocks`.
  Squares Outputs(Range squares, int64_t blocks, SquareRun* room) const;
  // The product of these segments and blocks for those squares, without its operands.
  PointProduct ProductOf(Range segments, Range blocks, const Squares& outputs,
                         const std::vector<Range>& upcoming) const;

 private:
  int64_t BlockOf(int64_t segment) const { return segment % Blocks(conv_.inputs); }
  bool Nests(int axis) const { return axis >= kAxes - rank_; }
  // Calls visit(the squares of a segment, its block of `x`).
  template <class Visit>
  void ForEachSegment(Range squares, Range segments, const float* x, const Visit& visit) const;
  // `positions(axis, first output, squares)` gives the first position that so many squares have
  // in an image of `area`, and those from it on that are present.
  template <class PositionsOf>
  Squares Find(Range squares, const Area& area, int64_t example_floats, Number type,
               const PositionsOf& positions, SquareRun* room) const;

  const Conv& conv_;
  const int rank_;
  int64_t counts_[kAxes];
};

// Adds the memory that the squares have in one block of an image.
void AddPixels(const Squares& squares, const float* block, std::vector<Range>& upcoming);

// Between the points of so many rows of weights. An odd number of lines keeps them
// out of each other's sets in the cache.
inline int64_t PointFloats(int64_t blocks) { return (blocks | 1) * kLanes; }

inline int64_t SheetFloats(int64_t squares) { return squares * kSquareFloats; }

// The rank at which `operations(grid)` is least, or 0 if the direct method is cheaper.
template <class Operations>
int CheapestRank(const Conv& conv, const Operations& operations) {
  int cheapest = 0;
  double least = INFINITY;
  for (int rank = SquareGrid::HighestRank(conv); rank > 0; --rank) {
    const double cost = operations(SquareGrid(conv, rank));
    if (cost < least) least = cost, cheapest = rank;
  }
  const bool gains = least * ActiveTuning().winograd_percent < conv.DirectOperations() * 100;
  return gains ? cheapest : 0;
}

}  // namespace jb::nn
