#include "nn/conv/non_finite.h"

#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/workload.h"
#include "nn/image.h"

namespace jb::nn {
namespace {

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

bool IsPlainAdjoint(const ConvPass& pass) {
  const auto& [rows, cols] = pass.conv.window;
  return !pass.forward() && pass.conv.groups == 1 && rows.dilation == 1 && cols.dilation == 1 &&
         (rows.stride > 1 || cols.stride > 1);
}

// The position that a tap reads for one of the target, or -1 for a zero.
int64_t SourceOf(const WindowAxis& axis, Direction direction, int64_t position, int64_t tap) {
  const int64_t shift = tap * axis.dilation - axis.pad;
  if (direction == Direction::kForward) {
    const int64_t in = position * axis.stride + shift;
    return Within(in, axis.in) ? in : -1;
  }
  const int64_t distance = position - shift;
  return distance % axis.stride == 0 && Within(distance / axis.stride, axis.out)
             ? distance / axis.stride
             : -1;
}

Range TapsWithin(const WindowAxis& axis, int64_t out) {
  return StepsWithin(out * axis.stride - axis.pad, axis.dilation, axis.taps, axis.in);
}

bool HasWindowInPadding(const WindowAxis& axis) {
  for (int64_t out = 0; out < axis.out; ++out) {
    if (TapsWithin(axis, out).size() == 0) return true;
  }
  return false;
}

// Offsets into a blocked image.
struct Image {
  int64_t At(int64_t example, int64_t channel, int64_t row, int64_t col) const {
    const int64_t plane = example * Blocks(channels) + channel / kLanes;
    return ((plane * height + row) * width + col) * kLanes + channel % kLanes;
  }

  int64_t channels, height, width;
};

Image Inputs(const Conv& conv) { return {conv.inputs, conv.window.rows.in, conv.window.cols.in}; }
Image Outputs(const Conv& conv) {
  return {conv.outputs, conv.window.rows.out, conv.window.cols.out};
}

// One channel of a pass's target, by the definition.
class ChannelOfPass {
 public:
  ChannelOfPass(const ConvPass& pass, int64_t channel)
      : pass_(pass),
        conv_(pass.conv),
        channel_(channel),
        source_(pass.forward() ? Inputs(conv_) : Outputs(conv_)),
        target_(pass.forward() ? Outputs(conv_) : Inputs(conv_)),
        depth_(source_.channels / conv_.groups),
        first_source_(channel / (target_.channels / conv_.groups) * depth_) {}

  bool HasFiniteWeights() const {
    for (int64_t tap = 0; tap < conv_.Taps(); ++tap) {
      for (int64_t i = 0; i < depth_; ++i) {
        if (!std::isfinite(Weight(tap, i))) return false;
      }
    }
    return true;
  }

  void Write() const {
    for (int64_t example = 0; example < conv_.examples; ++example) {
      for (int64_t row = 0; row < target_.height; ++row) {
        for (int64_t col = 0; col < target_.width; ++col) {
          pass_.target[target_.At(example, channel_, row, col)] =
              Activate(Sum(example, row, col), pass_.epilogue.activation);
        }
      }
    }
  }

 private:
  float Weight(int64_t tap, int64_t i) const {
    const int64_t inputs = conv_.inputs / conv_.groups;
    const int64_t input = pass_.forward() ? i : channel_ % inputs;
    const int64_t output = pass_.forward() ? channel_ : first_source_ + i;
    return pass_.kernel[(tap * inputs + input) * conv_.outputs + output];
  }

  // Stopping at NaN keeps a network that has diverged from being much slower.
  double Sum(int64_t example, int64_t row, int64_t col) const {
    const auto& [rows, cols] = conv_.window;
    double sum = pass_.epilogue.bias ? pass_.epilogue.bias[channel_] : 0;
    for (int64_t row_tap = 0; row_tap < rows.taps; ++row_tap) {
      const int64_t r = SourceOf(rows, pass_.direction, row, row_tap);
      for (int64_t col_tap = 0; col_tap < cols.taps; ++col_tap) {
        const int64_t c = SourceOf(cols, pass_.direction, col, col_tap);
        const bool zero = r < 0 || c < 0;
        if (zero && IsPlainAdjoint(pass_)) continue;
        for (int64_t i = 0; i < depth_; ++i) {
          const double value =
              zero ? 0 : pass_.source[source_.At(example, first_source_ + i, r, c)];
          sum += value * Weight(row_tap * cols.taps + col_tap, i);
          if (std::isnan(sum)) return sum;
        }
      }
    }
    return sum;
  }

  const ConvPass& pass_;
  const Conv& conv_;
  const int64_t channel_;
  const Image source_, target_;
  const int64_t depth_, first_source_;  // The source's channels in this one's group.
};

// The taps that meet the input at every pixel of `channel` where dy is not finite.
std::pair<Range, Range> TapsClearOfPadding(const Conv& conv, const float* dy, int64_t channel) {
  const auto& [rows, cols] = conv.window;
  const auto narrow = [](Range& taps, const WindowAxis& axis, int64_t out) {
    const Range met = TapsWithin(axis, out);
    taps = {Max(taps.begin, met.begin), Min(taps.end, met.end)};
  };
  Range row_taps = {0, rows.taps}, col_taps = {0, cols.taps};
  for (int64_t example = 0; example < conv.examples; ++example) {
    for (int64_t row = 0; row < rows.out; ++row) {
      const float* line = dy + Outputs(conv).At(example, channel, row, 0);
      for (int64_t col = 0; col < cols.out; ++col) {
        if (std::isfinite(line[col * kLanes])) continue;
        narrow(row_taps, rows, row);
        narrow(col_taps, cols, col);
      }
    }
  }
  return {row_taps, col_taps};
}

// Tasks take whole blocks, so that they share no cache line.
template <class Visit>
void ForEachChannel(Workers& workers, const Conv& conv, int64_t channels, const Visit& visit) {
  const double pixels = conv.examples * conv.window.rows.out * conv.window.cols.out;
  ParallelFor(workers, {ThreadsFor(workers, pixels * channels), Blocks(channels)},
              [&](int64_t block) {
                for (int64_t lane = 0; lane < LanesOf(block, channels); ++lane)
                  visit(block * kLanes + lane);
              });
}

}  // namespace

void MendNonFinite(Workers& workers, const ConvPass& pass) {
  const Conv& conv = pass.conv;
  if (!conv.IsDepthwise() && !IsPlainAdjoint(pass)) return;
  if (AllFinite(pass.kernel, conv.KernelFloats())) return;
  ForEachChannel(workers, conv, pass.TargetChannels(), [&](int64_t channel) {
    const ChannelOfPass own(pass, channel);
    if (!own.HasFiniteWeights()) own.Write();
  });
}

void MendNonFinite(Workers& workers, const Conv& conv, const float* dy, float* dkernel) {
  if (!conv.IsDepthwise()) return;
  // This saves a pass over dy: a non-finite value shows in the result if its window meets x at all.
  const auto& [rows, cols] = conv.window;
  if (AllFinite(dkernel, conv.KernelFloats()) && !HasWindowInPadding(rows) &&
      !HasWindowInPadding(cols))
    return;
  // The sums lack only the products with the padding's zeros, each of which is 0 or NaN.
  ForEachChannel(workers, conv, conv.outputs, [&](int64_t channel) {
    const auto [row_taps, col_taps] = TapsClearOfPadding(conv, dy, channel);
    for (int64_t tap = 0; tap < conv.Taps(); ++tap) {
      const int64_t row = tap / conv.window.cols.taps, col = tap % conv.window.cols.taps;
      const bool clear = row >= row_taps.begin && row < row_taps.end && col >= col_taps.begin &&
                         col < col_taps.end;
      if (!clear) dkernel[tap * conv.outputs + channel] = NAN;
    }
  });
}

}  // namespace jb::nn
