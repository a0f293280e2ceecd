// The plan for operations that treat each lane alone: depthwise convolution and pooling. Small
// groups become depthwise by giving each output's lane a copy of each of its inputs.
#pragma once

#include "nn/writer.h"

namespace jb::nn {

// Whether it is a depthwise window that slides, in the rows of which at least two taps meet the
// source. Those read and write bf16 as it is.
bool SlidesInBf16(const Conv& conv);

// A Stencil with the lists that it points to. Its size grows with the target's height and the
// phases, never with the taps.
//
// A plane is one block of one example's target. It is cut into lines, which are its rows or, where
// those are long, pieces of them.
class StencilPlan {
 public:
  // Unless the kernels take a narrow source, each band has a copy of it in f32.
  explicit StencilPlan(const Conv& conv, bool takes_narrow = false);
  StencilPlan(const StencilPlan&) = delete;

  const Stencil& stencil() const { return stencil_; }
  int64_t Planes() const { return conv_.examples * Blocks(conv_.outputs); }
  int64_t Lines() const { return conv_.window[kDepth].out * cols_.pieces() * stencil_.rows.extent; }
  int64_t Threads(const Workers& workers) const;

  // What a thread's bands point to.
  struct Room {
    std::vector<Slab> slabs;
    AlignedFloats source, target;  // Copies.
  };

  // Calls visit(offset, count) for the runs of elements that a band has in the target.
  template <class Visit>
  void ForEachRun(const Band& band, const Visit& visit) const {
    const Steps& cols = stencil_.cols;
    const int64_t first = band.cols.begin * cols.step,
                  count = Min(band.cols.end * cols.step, cols.extent) - first;
    const int64_t rows = count == cols.room ? band.rows.size() : 1;
    for (int64_t row = band.rows.begin; row < band.rows.end; row += rows)
      visit((row * cols.room + first) * kLanes, rows * count * kLanes);
  }
  // Where the target would start, if just the band's part of it were in the room.
  float* TargetIn(Room& room, const Band& band) const;

  // Calls body(band, offset of its depth in the target) for bands that cover these lines.
  template <class Body>
  void ForBands(const float* source, int64_t plane, Range lines, Room& room,
                const Body& body) const {
    const int64_t height = stencil_.rows.extent, blocks = Blocks(conv_.outputs);
    const int64_t example = plane / blocks, block = plane % blocks;
    const int64_t target = conv_.OutputAt(example, block * kLanes);
    while (lines.size() > 0) {
      const int64_t column = lines.begin / height, row = lines.begin % height;
      const int64_t depth = column / cols_.pieces();
      const int64_t count = std::min({lines.size(), height - row, most_rows_});
      const Range rows = {row, row + count}, cols = cols_[column % cols_.pieces()];
      body(MakeBand(source, example, block, depth, rows, cols, room),
           target + depth * stencil_.rows.room * stencil_.cols.room * kLanes);
      lines.begin += count;
    }
  }

 private:
  Band MakeBand(const float* source, int64_t example, int64_t block, int64_t depth, Range rows,
                Range cols, Room& room) const;
  void CopyInputs(int64_t block, Band& band, Room& room) const;

  const Conv& conv_;
  const PhasedWindow window_;
  const EvenCut cols_;  // The positions of each phase.
  const bool copies_;
  int64_t most_rows_;  // Of a band.
  std::vector<Taps> row_taps_;
  Stencil stencil_;
};

}  // namespace jb::nn
