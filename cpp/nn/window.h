// How a kernel or a pool slides over an image. It is always described in its forward direction.
#pragma once

#include <cstdint>

namespace jb::nn {

// Tap t of output o reads input o * stride + t * dilation - pad, or padding if there is none.
struct WindowAxis {
  int64_t in, out, taps, stride, dilation, pad;
};

// Refuses values out of range, and derives `out`.
WindowAxis MakeWindowAxis(int64_t in, int64_t taps, int64_t stride, int64_t dilation, int64_t low,
                          int64_t high);

struct Window {
  WindowAxis rows, cols;
};

// Forward reads the inputs and writes the outputs. Backward reads the outputs' gradient and writes
// the inputs'. What is read is the source, and what is written the target.
enum class Direction { kForward, kBackward };

}  // namespace jb::nn
