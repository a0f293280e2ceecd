// The plan for operations that treat each plane alone: depthwise convolution and pooling.
#pragma once

#include <vector>

#include "base/even_cut.h"
#include "base/parallel.h"
#include "cpu/workload.h"
#include "nn/kernels/arguments.h"
#include "nn/window.h"

namespace jb::nn {

// A Stencil with the lists that it points to, and the planes that it runs over. Its size grows with
// the target's height and the stride, never with the taps.
class StencilPlan {
 public:
  StencilPlan(const Window& window, Direction direction, int64_t examples, int64_t channels,
              const float* source);
  StencilPlan(const StencilPlan&) = delete;

  const Stencil& stencil() const { return stencil_; }
  int64_t planes() const { return planes_; }
  int64_t SourceFloats() const {
    return stencil_.rows.source_extent * stencil_.cols.source_extent * kLanes;
  }
  int64_t TargetFloats() const { return stencil_.rows.extent * stencil_.cols.extent * kLanes; }
  int64_t Threads(const Workers& workers) const;

  Band BandOf(int64_t plane, Range rows) const {
    return {source_ + plane * SourceFloats(), rows, LanesOf(plane % Blocks(channels_), channels_)};
  }

  // Calls body(plane, band) for bands that cover all planes.
  template <class Body>
  void ForEachBand(Workers& workers, const Body& body) const {
    const int64_t threads = Threads(workers), height = stencil_.rows.extent;
    const EvenCut rows =
        EvenCut::Into(planes_ * height, threads * ActiveTuning().band_tasks_per_thread);
    ParallelFor(workers, {threads, rows.pieces()}, [&](int64_t task) {
      for (auto [row, end] = rows[task]; row < end;) {
        const int64_t plane = row / height, first = row % height;
        const int64_t count = Min(end - row, height - first);
        body(plane, BandOf(plane, {first, first + count}));
        row += count;
      }
    });
  }

 private:
  const float* const source_;
  const int64_t channels_, planes_;
  std::vector<Taps> row_taps_;
  std::vector<Phase> phases_;
  Stencil stencil_;
};

}  // namespace jb::nn
