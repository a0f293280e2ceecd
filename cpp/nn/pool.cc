#include "nn/pool.h"

#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "nn/stencil.h"

namespace jb::nn {
namespace {

// The most windows that hold any one position.
int64_t Overlap(const WindowAxis& axis) {
  return std::min({axis.out, axis.taps, CeilDiv((axis.taps - 1) * axis.dilation + 1, axis.stride)});
}

void RouteThroughTotals(Workers& workers, const StencilPlan& plan, const float* dy, float* dx) {
  const auto route = [&, totals = std::vector<double>()](int64_t plane) mutable {
    totals.assign(plan.SourceFloats(), 0);
    ActiveKernels().RouteBandToTotals(plan.stencil(),
                                      plan.BandOf(plane, {0, plan.stencil().rows.extent}),
                                      dy + plane * plan.TargetFloats(), totals.data());
    std::copy(totals.begin(), totals.end(), dx + plane * plan.SourceFloats());
  };
  ParallelFor(workers, {plan.Threads(workers), plan.planes()}, route);
}

}  // namespace

void MaxPool(Workers& workers, const Pooling& pooling, const float* x, float* y) {
  const Kernels& kernels = ActiveKernels();
  const StencilPlan plan(pooling.window, Direction::kForward, pooling.examples, pooling.channels,
                         x);
  plan.ForEachBand(workers, [&](int64_t plane, const Band& band) {
    kernels.MaximizeBand(plan.stencil(), band, y + plane * plan.TargetFloats());
  });
}

void MaxPoolGradient(Workers& workers, const Pooling& pooling, const float* x, const float* dy,
                     float* dx) {
  const Kernels& kernels = ActiveKernels();
  const StencilPlan plan(pooling.window, Direction::kForward, pooling.examples, pooling.channels,
                         x);
  const WindowAxis& rows = pooling.window.rows;
  if (Overlap(rows) * Overlap(pooling.window.cols) > plan.stencil().float_sum_terms) {
    return RouteThroughTotals(workers, plan, dy, dx);
  }
  const int64_t row_floats = pooling.window.cols.in * kLanes;
  ParallelFor(workers, {plan.Threads(workers), plan.planes()}, [&](int64_t plane) {
    float* sums = dx + plane * plan.SourceFloats();
    // Rows are cleared just before their first window, while they will stay in cache.
    for (int64_t row = 0, cleared = 0; row < rows.out; ++row) {
      const int64_t reached = row * rows.stride + (rows.taps - 1) * rows.dilation + 1 - rows.pad;
      const int64_t needed = row + 1 < rows.out ? std::clamp(reached, cleared, rows.in) : rows.in;
      std::fill(sums + cleared * row_floats, sums + needed * row_floats, 0.f);
      cleared = needed;
      kernels.RouteBand(plan.stencil(), plan.BandOf(plane, {row, row + 1}),
                        dy + plane * plan.TargetFloats(), sums);
    }
  });
}

}  // namespace jb::nn
