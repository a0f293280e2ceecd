#include "nn/stencil.h"

#include <numeric>

namespace jb::nn {
namespace {

// Gives the axis, and replaces `phases` with its own.
StencilAxis PlanAxis(const WindowAxis& window, Direction direction, std::vector<Phase>& phases) {
  const auto [in, out, taps, stride, dilation, pad] = window;
  if (direction == Direction::kForward) {
    phases.assign(1, {0, out, {0, -pad, taps}});
    return {out, in, taps, 1, stride, 1, dilation};
  }
  // Inputs that are a stride apart meet the same taps, and those are a period apart.
  const int64_t shared = std::gcd(stride, dilation), period = stride / shared;
  phases.clear();
  for (int64_t first = 0; first < Min(stride, in); ++first) {
    phases.push_back({first, CeilDiv(in - first, stride), {}});
  }
  for (int64_t tap = 0; tap < Min(taps, period); ++tap) {
    const int64_t first = ((tap * dilation - pad) % stride + stride) % stride;
    if (first >= in) continue;
    // The last tap reads the lowest position.
    const int64_t count = CeilDiv(taps - tap, period), last = tap + (count - 1) * period;
    phases[first].taps = {last, (first + pad - last * dilation) / stride, count};
  }
  return {in, out, taps, stride, 1, -period, dilation / shared};
}

}  // namespace

StencilPlan::StencilPlan(const Window& window, Direction direction, int64_t examples,
                         int64_t channels, const float* source)
    : source_(source), channels_(channels), planes_(examples * Blocks(channels)) {
  const StencilAxis rows = PlanAxis(window.rows, direction, phases_);
  row_taps_.resize(rows.extent);
  for (const Phase& phase : phases_) {
    for (int64_t j = 0; j < phase.count; ++j) {
      row_taps_[phase.first + j * rows.step] = TapsAt(rows, phase, j, 1);
    }
  }
  const StencilAxis cols = PlanAxis(window.cols, direction, phases_);
  stencil_ = {rows,
              cols,
              row_taps_.data(),
              phases_.data(),
              static_cast<int64_t>(phases_.size()),
              ActiveTuning().float_sum_terms};
}

int64_t StencilPlan::Threads(const Workers& workers) const {
  const double taps = stencil_.rows.taps * stencil_.cols.taps;
  return ThreadsFor(workers, planes_ * TargetFloats() / kLanes *
                                 (taps + ActiveTuning().stencil_pixel_operations));
}

}  // namespace jb::nn
