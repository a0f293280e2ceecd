// How a kernel or a pool slides over an image.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "nn/area.h"
#include "nn/kernels/arguments.h"

namespace jb::nn {

// The inputs stand `spread` apart, with zeros between and around them. Tap t of output o reads
// position o * stride + t * dilation - pad.
struct WindowAxis {
  int64_t in = 1, out = 1, taps = 1, stride = 1, dilation = 1, spread = 1, pad = 0;
  int64_t in_gap = 0, out_gap = 0;  // The absent positions that are stored after those.
};

// Refuses values out of range, and derives `out`.
WindowAxis MakeWindowAxis(int64_t in, int64_t taps, int64_t stride, int64_t dilation,
                          int64_t spread, int64_t low, int64_t high);

// Leaves only so many of its positions present, with this padding. Refuses more than it has.
void Crop(WindowAxis& axis, int64_t in, int64_t out, int64_t pad);

// Whether each output reads just the input at its own position, and no position is absent.
bool IsIdentity(const WindowAxis& axis);

// The input that a tap of an output reads, or -1 for a zero.
int64_t InputAt(const WindowAxis& axis, int64_t out, int64_t tap);

struct Window {
  const WindowAxis& operator[](int axis) const { return axes[axis]; }
  int64_t Taps() const { return Product(&WindowAxis::taps); }
  int64_t InPixels() const { return Product(&WindowAxis::in); }
  int64_t OutPixels() const { return Product(&WindowAxis::out); }
  Area In() const { return AreaOf(&WindowAxis::in, &WindowAxis::in_gap); }
  Area Out() const { return AreaOf(&WindowAxis::out, &WindowAxis::out_gap); }
  bool AllOnes(int64_t WindowAxis::* field) const {
    return axes[kDepth].*field == 1 && axes[kHeight].*field == 1 && axes[kWidth].*field == 1;
  }
  int64_t Product(int64_t WindowAxis::* field) const {
    return axes[kDepth].*field * axes[kHeight].*field * axes[kWidth].*field;
  }
  Area AreaOf(int64_t WindowAxis::* size, int64_t WindowAxis::* gap) const {
    Area area;
    for (int axis = 0; axis < kAxes; ++axis)
      area.room[axis] = (area.size[axis] = axes[axis].*size) + axes[axis].*gap;
    return area;
  }

  std::array<WindowAxis, kAxes> axes;
  int rank;
};

// The window that connects the same positions from outputs to inputs, with its taps in reverse.
Window Adjoint(Window window);

// The same window on the same memory, with the longest rows that it can have.
Window WithLongRows(Window window);

// The same window with at least one input along each axis. One that it gains is never read.
Window WithSomeInput(Window window);

// One axis of a window as plain convolutions, which read none of the zeros between the inputs.
struct PhasedAxis {
  explicit PhasedAxis(const WindowAxis& axis);

  Steps steps;
  std::vector<Phase> phases;
};

struct PhasedWindow {
  explicit PhasedWindow(const Window& window)
      : axes{PhasedAxis(window[kDepth]), PhasedAxis(window[kHeight]), PhasedAxis(window[kWidth])} {}
  const PhasedAxis& operator[](int axis) const { return axes[axis]; }
  int64_t Phases() const {
    return axes[kDepth].phases.size() * axes[kHeight].phases.size() * axes[kWidth].phases.size();
  }

  PhasedAxis axes[kAxes];
};

}  // namespace jb::nn
