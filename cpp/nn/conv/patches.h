// A patch is what the window reads for one pixel of the target. Patches are the rows of a matrix,
// which is never made: kernels are told where its elements lie.
#pragma once

#include "nn/conv/chunk_copy.h"
#include "nn/writer.h"

namespace jb::nn {

// Up to 16 consecutive values of a patch, which meet consecutive rows of the kernel.
struct Segment {
  Range within[kAxes];  // The positions of the phase for which it lies within the source.
  Range touching;       // The columns for which any of it does. Only a dense source has more.
  int64_t in_row;       // Where it starts in a row of the source, for the first column.
  uintptr_t offset;     // From a patch's address. In a copy, that of its block comes on top.
  int64_t block, lane, count;
  // The kernel's element for the first value and the group's first output, or in a packed kernel
  // the first of all.
  int64_t weights;
};

// Consecutive pixels of a phase, as pieces of its rows.
struct Chunk {
  struct Row {
    int64_t example, depth, row;
    Range cols;
    uintptr_t source;  // The first patch's address, or offset in a copy. It may lie outside.
    int64_t target;    // The first pixel's offset.
  };

  Row rows[kMostChunkPixels];
  int64_t row_count, pixels;
  ChunkCopy source, gradient;  // Of narrow images.
  // What the microkernel is told of them.
  uintptr_t sources[kMostSpanSegments + 1][kMostChunkPixels];
  int64_t targets[kMostChunkPixels];
  PixelRun runs[kMostGradientSegments * kMostChunkPixels];
  // Segments that overhang a dense row, with zeros for what is missing.
  float overhangs[kMostSpanSegments * kMostChunkPixels * kLanes];
};

// Working memory that each thread keeps, so that no call allocates or faults it in.
struct alignas(kLineBytes) Scratch {
  float matrix[kMatrixFloats];  // Packed weights, or the sums of their gradient.
  Segment segments[kMostSpanSegments];
  Chunk chunk;
  AlignedFloats inputs, weights, sums;  // At the points of Winograd's algorithm.
  AlignedFloats taps;                   // Its kernel gradient's sums.
  std::vector<Range> upcoming;          // What its products prefetch.
  AlignedFloats wide;       // A product's sums, before they are rounded to a narrower type.
  AlignedFloats strips;     // Of a chain.
  AlignedFloats shared[2];  // The images between its parts.
};
Scratch& ThreadScratch();

// Those of one phase of each axis, through all examples.
class Patches {
 public:
  Patches(const Conv& conv, const PhasedWindow& window, int64_t phase, const float* source);

  int64_t Pixels() const { return conv_.examples * Count(kDepth) * Count(kHeight) * Count(kWidth); }
  // Between neighbours in a row.
  int64_t SourceBytes() const { return steps_[kWidth].advance * pixel_size_ * width_; }
  int64_t TargetStep() const { return steps_[kWidth].step * conv_.OutputPixelSize(); }

  // From a patch to one that is read a little later.
  uintptr_t LeadBytes() const;

  // A block's taps follow one another, since they read the same lines.
  int64_t SegmentCount(int64_t group) const;
  void FindSegments(int64_t group, Range indices, Segment* segments) const;
  void FindChunk(Range pixels, Chunk& chunk) const;

  // After FindChunk. Copies what these segments read, if the source is narrow.
  void Widen(Chunk& chunk, const Segment* segments, int64_t count) const;
  // The same for the target, whose offsets become those in the copy.
  void WidenGradient(Chunk& chunk, const float* dy, Range blocks) const;

  void LocatePixels(Chunk& chunk) const;
  // After LocatePixels. Padding is read as zeros.
  void Locate(Chunk& chunk, const Segment* segments, int64_t count, Terms* terms) const;
  // Padding is skipped, unless it shares a segment with the source.
  void Locate(Chunk& chunk, const Segment* segments, int64_t count, KernelRows* rows) const;

 private:
  int64_t Count(int axis) const { return phases_[axis].count; }
  int64_t Taps(int axis) const { return phases_[axis].taps.count; }
  Range ChannelsOf(int64_t group) const;
  int64_t JoinedTaps() const;
  Range ElementsReadBy(const Chunk::Row& row) const;
  uintptr_t OffsetOf(const Chunk& chunk, const Segment& segment) const {
    return segment.offset + (widens_ ? uintptr_t(chunk.source.Block(segment.block)) : 0);
  }
  uintptr_t CopyOverhang(const Chunk& chunk, const Segment& segment, const Chunk::Row& row,
                         int64_t col, float*& room) const;

  const Conv& conv_;
  const float* const source_;
  const bool widens_ = conv_.input_type != Number::kF32 && !conv_.paired;
  const int64_t pixel_size_, width_ = WidthOf(widens_ ? Number::kF32 : conv_.input_type);
  Steps steps_[kAxes];
  Phase phases_[kAxes];
  uintptr_t source_bytes_[kAxes];  // Between neighbours along each axis.
};

}  // namespace jb::nn
