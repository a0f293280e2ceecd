// The plan for operations that treat each lane alone: depthwise convolution and pooling. Small
// groups become depthwise by giving each output's lane a copy of each of its inputs.
#pragma once

#include <vector>

#include "base/even_cut.h"
#include "cpu/workload.h"
#include "nn/aligned_floats.h"
#include "nn/conv/conv.h"

namespace jb::nn {

// A Stencil with the lists that it points to. Its size grows with the target's height and the
// phases, never with the taps.
//
// A plane is one block of one example's target. It is cut into strips, which are its rows or, where
// those are long, pieces of them.
class StencilPlan {
 public:
  explicit StencilPlan(const Conv& conv);
  StencilPlan(const StencilPlan&) = delete;

  const Stencil& stencil() const { return stencil_; }
  int64_t Planes() const { return conv_.examples * Blocks(conv_.outputs); }
  int64_t Strips() const {
    return conv_.window[kDepth].out * cols_.pieces() * stencil_.rows.extent;
  }
  int64_t SourceFloats() const { return conv_.InputPlaneFloats(); }
  int64_t Threads(const Workers& workers) const;

  // What a thread's bands point to.
  struct Room {
    std::vector<Slab> slabs;
    AlignedFloats stage;
  };

  // Calls body(band, offset of its depth in the target) for bands that cover these strips.
  template <class Body>
  void ForBands(const float* source, int64_t plane, Range strips, Room& room,
                const Body& body) const {
    const int64_t height = stencil_.rows.extent,
                  slice = stencil_.rows.room * stencil_.cols.room * kLanes;
    const int64_t blocks = Blocks(conv_.outputs);
    const int64_t target =
        plane / blocks * conv_.OutputExampleFloats() + plane % blocks * conv_.OutputPlaneFloats();
    while (strips.size() > 0) {
      const int64_t column = strips.begin / height, row = strips.begin % height;
      const int64_t depth = column / cols_.pieces(),
                    count = Min(Min(strips.size(), height - row), most_rows_);
      body(MakeBand(source, plane, depth, {row, row + count}, cols_[column % cols_.pieces()], room),
           target + depth * slice);
      strips.begin += count;
    }
  }

  // Calls body(block, band, offset) for bands that cover all planes.
  template <class Body>
  void ForEachBand(Workers& workers, const float* source, const Body& body) const {
    const int64_t threads = Threads(workers), strips = Strips();
    const EvenCut cut =
        EvenCut::Into(Planes() * strips, threads * ActiveTuning().band_tasks_per_thread);
    ParallelFor(workers, {threads, cut.pieces()}, [&, room = Room()](int64_t task) mutable {
      ForEachPart(cut[task], strips, [&](int64_t plane, Range own) {
        const int64_t block = plane % Blocks(conv_.outputs);
        ForBands(source, plane, own, room,
                 [&](const Band& band, int64_t offset) { body(block, band, offset); });
      });
    });
  }

  // The same for these rows of one example of two axes, on the calling thread.
  template <class Body>
  void ForRows(const float* source, int64_t example, Range rows, const Body& body) const {
    Room room;
    const int64_t blocks = Blocks(conv_.outputs);
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t first = 0; first < Strips(); first += stencil_.rows.extent) {
        ForBands(source, example * blocks + block, {first + rows.begin, first + rows.end}, room,
                 [&](const Band& band, int64_t offset) { body(block, band, offset); });
      }
    }
  }

 private:
  Band MakeBand(const float* source, int64_t plane, int64_t depth, Range rows, Range cols,
                Room& room) const;
  void StageInputs(int64_t block, Band& band, Room& room) const;

  const Conv& conv_;
  const PhasedWindow window_;
  const EvenCut cols_;  // The positions of each phase.
  int64_t most_rows_;   // Of a band.
  std::vector<Taps> row_taps_;
  Stencil stencil_;
};

}  // namespace jb::nn
