// Puts non-finite values where lax's convolution has them on a CPU.
//
// lax mostly multiplies the zeros around and between its inputs, so 0 * inf gives NaN. The kernels
// skip or multiply those as suits them, which shows only where the other factor is not finite.
#include <atomic>
#include <cmath>
#include <cstring>

#include "nn/conv/methods.h"

namespace jb::nn {
namespace {

// The sum of one output by the definition. Stopping at NaN keeps a network that has diverged from
// being much slower.
double SumAt(const Stage& stage, int64_t example, int64_t channel, const Position& out,
             bool multiplies_zeros) {
  const Conv& conv = stage.conv;
  const KernelStrides strides = conv.Strides();
  const int64_t group = channel / conv.GroupOutputs(), output = channel % conv.GroupOutputs();
  const int64_t inputs = conv.GroupInputs();
  double sum = 0;
  conv.window.TapArea().AllPositions([&](const Position& taps, int64_t tap) {
    int64_t pixel = 0;
    for (int axis = 0; axis < kAxes && pixel >= 0; ++axis) {
      const int64_t in = InputAt(conv.window[axis], out[axis], taps[axis]);
      pixel = in < 0 ? -1 : pixel * (conv.window[axis].in + conv.window[axis].in_gap) + in;
    }
    for (int64_t i = 0; i < inputs && (pixel >= 0 || multiplies_zeros) && !std::isnan(sum); ++i) {
      const int64_t at = conv.InputAt(example, group * inputs + i) + pixel * kLanes;
      sum += (pixel < 0 ? 0. : stage.x[at]) * stage.kernel[strides.At(tap, group, i, output)];
    }
    return !std::isnan(sum);
  });
  return sum;
}

// Calls visit(tap, weight) for those of one output.
template <class Visit>
void ForEachWeight(const Stage& stage, int64_t channel, const Visit& visit) {
  const KernelStrides strides = stage.conv.Strides();
  const int64_t inputs = stage.conv.GroupInputs(), outputs = stage.conv.GroupOutputs();
  stage.conv.window.TapArea().AllPositions([&](const Position& taps, int64_t tap) {
    float* const first = stage.kernel + strides.At(tap, channel / outputs, 0, channel % outputs);
    for (int64_t input = 0; input < inputs; ++input) visit(taps, first[input * strides.input]);
    return true;
  });
}

// The bits of a float's exponent, in its upper 16.
uint32_t ExponentOf(Number type) { return type == Number::kF16 ? 0x7c00 : 0x7f80; }

bool IsFinite(const float* number, Number type) {
  uint32_t word = 0;
  std::memcpy(&word, number, WidthOf(type));
  return (word >> (8 * WidthOf(type) - 16) & ExponentOf(type)) != ExponentOf(type);
}

// Sets the gradient to NaN for the taps that meet a zero where this channel of dy is not finite.
void MendChannel(const Stage& stage, int64_t channel) {
  const Window& window = stage.conv.window;
  std::vector<char> poisoned[kAxes], meets_zero[kAxes];
  for (int axis = 0; axis < kAxes; ++axis) poisoned[axis].resize(window[axis].out);
  for (int64_t example = 0; example < stage.conv.examples; ++example) {
    const int64_t first = stage.conv.OutputAt(example, channel);
    const Number type = stage.conv.output_type;
    window.Out().AllPositions([&](const Position& out, int64_t pixel) {
      const bool is_finite = IsFinite(Advanced(stage.dy, first + pixel * kLanes, type), type);
      for (int axis = 0; axis < kAxes; ++axis) poisoned[axis][out[axis]] |= !is_finite;
      return true;
    });
  }
  for (int axis = 0; axis < kAxes; ++axis) {
    meets_zero[axis].resize(window[axis].taps);
    for (int64_t out = 0; out < window[axis].out; ++out) {
      for (int64_t tap = 0; poisoned[axis][out] && tap < window[axis].taps; ++tap)
        meets_zero[axis][tap] |= InputAt(window[axis], out, tap) < 0;
    }
  }
  ForEachWeight(stage, channel, [&](const Position& taps, float& sum) {
    for (int axis = 0; axis < kAxes; ++axis) sum = meets_zero[axis][taps[axis]] ? NAN : sum;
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
bool AllFinite(Workers& workers, const float* values, int64_t count, Number type) {
  const uint32_t each = type == Number::kF32 ? 0x10000 : 0x10001;
  const uint32_t exponents = ExponentOf(type) * each, ones = (0x8000 - ExponentOf(type)) * each;
  const EvenCut cut = EvenCut::Into(count, ThreadsFor(workers, count / 2));
  std::atomic<uint32_t> carries{0};
  ParallelFor(workers, {cut.pieces(), cut.pieces()}, [&, values, exponents, ones](int64_t task) {
    uint32_t own = 0;
    for (auto [i, end] = cut[task]; i < end; ++i) {
      uint32_t bits;
      std::memcpy(&bits, values + i, sizeof bits);
      own |= (bits & exponents) + ones;
    }
    carries |= own;
  });
  return (carries & 0x8000 * each) == 0;
}

// Here and below, tasks take whole blocks, so that they share no cache line.
void MendOutputs(Workers& workers, const Stage& stage, bool multiplies_zeros) {
  const Conv& conv = stage.conv;
  const int64_t threads =
      ThreadsFor(workers, conv.examples * conv.window.OutPixels() * conv.outputs);
  ParallelFor(workers, {threads, Blocks(conv.outputs)}, [&](int64_t block) {
    for (int64_t channel = block * kLanes; channel < Min(block * kLanes + kLanes, conv.outputs);
         ++channel) {
      bool finite = true;
      ForEachWeight(stage, channel, [&](auto&, float weight) { finite &= std::isfinite(weight); });
      for (int64_t n = 0; !finite && n < conv.examples; ++n) {
        float* const sums = stage.y + conv.OutputAt(n, channel);
        conv.window.Out().AllPositions([&](const Position& out, int64_t pixel) {
          sums[pixel * conv.OutputPixelSize()] = SumAt(stage, n, channel, out, multiplies_zeros);
          return true;
        });
      }
    }
  });
}

void MendKernelGradient(Workers& workers, const Stage& stage) {
  const Conv& conv = stage.conv;
  bool some_meet_zeros = false, some_meet_only_zeros = false;
  for (const PhasedAxis& axis : PhasedWindow(conv.window).axes) {
    for (const Phase& phase : axis.phases) {
      for (int64_t j = 0; j < phase.count; ++j) {
        const int64_t met = TapsAt(axis.steps, phase, j, 1).count;
        some_meet_zeros |= met < axis.steps.taps, some_meet_only_zeros |= met == 0;
      }
    }
  }
  if (!some_meet_zeros) return;
  // A value of dy shows in the result if its window meets x at all, so either may be looked at.
  const int64_t blocks = Blocks(conv.outputs), weights = conv.KernelSize();
  const int64_t size = conv.examples * blocks * conv.window.OutPixels() * kLanes;
  if (!some_meet_only_zeros && weights < size && AllFinite(workers, stage.kernel, weights)) return;
  ParallelFor(workers, {ThreadsFor(workers, size / 4), blocks}, [&](int64_t block) {
    const auto is_finite = [&](int64_t at, int64_t pixels) {
      const Number type = conv.output_type;
      return AllFinite(CallingThread(), Advanced(stage.dy, at, type),
                       pixels * kLanes * WidthOf(type) / sizeof(float), type);
    };
    if (conv.AllOutputRuns(block, INT64_MAX, is_finite)) return;
    for (int64_t lane = 0; lane < LanesOf(block, conv.outputs); ++lane)
      MendChannel(stage, block * kLanes + lane);
  });
}

}  // namespace jb::nn
