#include "nn/window.h"

#include "base/error.h"

namespace jb::nn {

WindowAxis MakeWindowAxis(int64_t in, int64_t taps, int64_t stride, int64_t dilation, int64_t low,
                          int64_t high) {
  constexpr int64_t kLimit = int64_t{1} << 28;  // No product of two, times a block, overflows.
  for (int64_t value : {in, taps, stride, dilation}) {
    Require(value >= 1 && value <= kLimit, "an extent, window size, stride or dilation is ", value,
            ", outside 1..", kLimit);
  }
  for (int64_t value : {low, high}) {
    Require(value >= 0 && value <= kLimit, "a padding is ", value, ", outside 0..", kLimit);
  }
  const int64_t reach = (taps - 1) * dilation + 1, padded = low + in + high;
  Require(reach <= padded, "a window of ", reach, " exceeds the padded extent ", padded);
  return {in, (padded - reach) / stride + 1, taps, stride, dilation, low};
}

}  // namespace jb::nn
