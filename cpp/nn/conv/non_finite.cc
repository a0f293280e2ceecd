#include "nn/conv/non_finite.h"

#include <cmath>
#include <cstring>
#include <vector>

#include "cpu/workload.h"
#include "nn/image.h"

namespace jb::nn {
namespace {

using Position = std::array<int64_t, kAxes>;

// Calls visit(position, where it is stored) until it returns false.
template <class Visit>
void ForEachPosition(const Area& area, const Visit& visit) {
  for (int64_t depth = 0; depth < area.size[kDepth]; ++depth) {
    for (int64_t row = 0; row < area.size[kHeight]; ++row) {
      const int64_t first = (depth * area.room[kHeight] + row) * area.room[kWidth];
      for (int64_t col = 0; col < area.size[kWidth]; ++col) {
        if (!visit(Position{depth, row, col}, first + col)) return;
      }
    }
  }
}

Area TapsOf(const Window& window) {
  const Position taps = {window[kDepth].taps, window[kHeight].taps, window[kWidth].taps};
  return {taps, taps};
}

// The offset of a channel's first pixel in a blocked image.
int64_t ChannelStart(int64_t example, int64_t channel, int64_t channels, int64_t pixels) {
  return (example * Blocks(channels) + channel / kLanes) * pixels * kLanes + channel % kLanes;
}

// One channel of the output, by the definition.
class OutputChannel {
 public:
  OutputChannel(const Conv& conv, const float* kernel, int64_t channel)
      : conv_(conv),
        strides_(conv.Strides()),
        group_(channel / conv.GroupOutputs()),
        inputs_(conv.GroupInputs()),
        weights_(kernel + strides_.At(0, group_, 0, channel % conv.GroupOutputs())) {}

  bool HasFiniteWeights() const {
    for (int64_t tap = 0; tap < conv_.window.Taps(); ++tap) {
      for (int64_t input = 0; input < inputs_; ++input) {
        if (!std::isfinite(Weight(tap, input))) return false;
      }
    }
    return true;
  }

  // Stopping at NaN keeps a network that has diverged from being much slower.
  double Sum(const float* x, int64_t example, const Position& out, bool multiplies_zeros) const {
    const Window& window = conv_.window;
    double sum = 0;
    ForEachPosition(TapsOf(window), [&](const Position& taps, int64_t tap) {
      int64_t pixel = 0;
      for (int axis = 0; axis < kAxes && pixel >= 0; ++axis) {
        const int64_t in = InputAt(window[axis], out[axis], taps[axis]);
        pixel = in < 0 ? -1 : pixel * (window[axis].in + window[axis].in_gap) + in;
      }
      if (pixel < 0 && !multiplies_zeros) return true;
      for (int64_t input = 0; input < inputs_ && !std::isnan(sum); ++input) {
        const int64_t channel = group_ * inputs_ + input;
        const int64_t start =
            ChannelStart(example, channel, conv_.inputs, window.In().StoredPixels());
        sum += (pixel < 0 ? 0. : x[start + pixel * kLanes]) * Weight(tap, input);
      }
      return !std::isnan(sum);
    });
    return sum;
  }

 private:
  float Weight(int64_t tap, int64_t input) const {
    return weights_[tap * strides_.tap + input * strides_.input];
  }

  const Conv& conv_;
  const KernelStrides strides_;
  const int64_t group_, inputs_;
  const float* const weights_;
};

// Of the windows along an axis: whether any meets a zero, and whether any meets nothing else.
struct Zeros {
  void Add(const PhasedAxis& axis) {
    for (const Phase& phase : axis.phases) {
      for (int64_t j = 0; j < phase.count; ++j) {
        const int64_t met = TapsAt(axis.steps, phase, j, 1).count;
        some |= met < axis.steps.taps;
        only |= met == 0;
      }
    }
  }

  bool some = false, only = false;
};

// Sets the gradient to NaN for the taps that meet a zero where this channel of dy is not finite.
void MendChannel(const Conv& conv, const float* dy, int64_t channel, float* dkernel) {
  const Window& window = conv.window;
  std::vector<char> poisoned[kAxes], meets_zero[kAxes];
  for (int axis = 0; axis < kAxes; ++axis) poisoned[axis].resize(window[axis].out);
  for (int64_t example = 0; example < conv.examples; ++example) {
    const float* own =
        dy + ChannelStart(example, channel, conv.outputs, window.Out().StoredPixels());
    ForEachPosition(window.Out(), [&](const Position& out, int64_t pixel) {
      if (std::isfinite(own[pixel * kLanes])) return true;
      for (int axis = 0; axis < kAxes; ++axis) poisoned[axis][out[axis]] = true;
      return true;
    });
  }
  for (int axis = 0; axis < kAxes; ++axis) {
    meets_zero[axis].resize(window[axis].taps);
    for (int64_t out = 0; out < window[axis].out; ++out) {
      for (int64_t tap = 0; poisoned[axis][out] && tap < window[axis].taps; ++tap) {
        meets_zero[axis][tap] |= InputAt(window[axis], out, tap) < 0;
      }
    }
  }
  const KernelStrides strides = conv.Strides();
  const int64_t group = channel / conv.GroupOutputs(), output = channel % conv.GroupOutputs();
  ForEachPosition(TapsOf(window), [&](const Position& taps, int64_t tap) {
    for (int axis = 0; axis < kAxes; ++axis) {
      for (int64_t input = 0; meets_zero[axis][taps[axis]] && input < conv.GroupInputs(); ++input) {
        dkernel[strides.At(tap, group, input, output)] = NAN;
      }
    }
    return true;
  });
}

// Tasks take whole blocks, so that they share no cache line.
template <class Visit>
void ForEachOutputBlock(Workers& workers, const Conv& conv, double operations, const Visit& visit) {
  ParallelFor(workers, {ThreadsFor(workers, operations), Blocks(conv.outputs)}, [&](int64_t block) {
    visit(block, Range{block * kLanes, block * kLanes + LanesOf(block, conv.outputs)});
  });
}

}  // namespace

bool MultipliesZeros(const Conv& conv) {
  const Window& window = conv.window;
  return window.rank > 2 || conv.groups > 1 || window.AllOnes(&WindowAxis::spread) ||
         !window.AllOnes(&WindowAxis::stride) || !window.AllOnes(&WindowAxis::dilation);
}

bool GradientMultipliesZeros(const Conv& conv) {
  return conv.window.AllOnes(&WindowAxis::spread) || !conv.window.AllOnes(&WindowAxis::stride);
}

// On the bits, and without leaving early, so that it vectorizes.
bool AllFinite(const float* values, int64_t count) {
  uint32_t carries = 0;
  for (int64_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    carries |= (bits & 0x7f800000) + 0x00800000;
  }
  return carries >> 31 == 0;
}

void MendOutputs(Workers& workers, const Conv& conv, bool multiplies_zeros, const float* x,
                 const float* kernel, float* y) {
  const int64_t pixels = conv.window.OutPixels();
  ForEachOutputBlock(
      workers, conv, conv.examples * pixels * conv.outputs, [&](int64_t block, Range channels) {
        for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
          const OutputChannel own(conv, kernel, channel);
          if (own.HasFiniteWeights()) continue;
          for (int64_t example = 0; example < conv.examples; ++example) {
            float* sums = y + example * conv.OutputExampleFloats() +
                          block * conv.OutputPlaneFloats() + channel % kLanes;
            ForEachPosition(conv.window.Out(), [&](const Position& out, int64_t pixel) {
              sums[pixel * conv.OutputPixelFloats()] = own.Sum(x, example, out, multiplies_zeros);
              return true;
            });
          }
        }
      });
}

void MendKernelGradient(Workers& workers, const Conv& conv, const float* dy, float* dkernel) {
  Zeros zeros;
  for (const WindowAxis& axis : conv.window.axes) zeros.Add(PhasedAxis(axis));
  if (!zeros.some) return;
  // A value of dy shows in the result if its window meets x at all, so either may be looked at.
  const Area area = conv.window.Out();
  const int64_t blocks = Blocks(conv.outputs),
                floats = conv.examples * blocks * area.Pixels() * kLanes;
  if (!zeros.only && conv.KernelFloats() < floats && AllFinite(dkernel, conv.KernelFloats()))
    return;
  ForEachOutputBlock(workers, conv, floats / 4, [&](int64_t block, Range channels) {
    bool finite = true;
    for (int64_t example = 0; example < conv.examples && finite; ++example) {
      const float* const plane = dy + (example * blocks + block) * conv.OutputPlaneFloats();
      for (int64_t pixel = 0; pixel < area.Pixels() && finite;) {
        const Range run = area.RunFrom(pixel);
        finite = AllFinite(plane + run.begin * kLanes, run.size() * kLanes);
        pixel += run.size();
      }
    }
    for (int64_t channel = channels.begin; !finite && channel < channels.end; ++channel) {
      MendChannel(conv, dy, channel, dkernel);
    }
  });
}

}  // namespace jb::nn
