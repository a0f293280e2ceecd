// Seeded sweeps of convolution and pooling against naive loops, under varied tunings.
#include <algorithm>
#include <utility>

#include "nn_oracle.h"

namespace jb::testing {
namespace {

Random generator(6);
int64_t Between(int64_t low, int64_t high) { return generator.Between(low, high); }

// Whether the operands sometimes get a few values that are not finite.
bool with_non_finite = false;
Values Drawn(const Values& values) { return Filled(values, generator, with_non_finite); }

void ExpectFinished(Workers& workers, Stage::Kind kind, const Conv& conv, const Operands& operands,
                    const Values& sums) {
  const TestEpilogue epilogue =
      sums.blocked ? RandomPostOps(sums, generator, with_non_finite) : TestEpilogue();
  const Values result = epilogue.Applied(sums);
  ExpectResults(workers, kind, epilogue.ListedOn(CallOf(conv)), epilogue.After(operands), {&result},
                epilogue.Tolerance());
}

void CheckConv(Workers& workers, Conv conv) {
  const bool is_blocked = std::exchange(conv.packed, false) || generator.OneIn(3);
  const int64_t inputs = conv.inputs / conv.groups, outputs = conv.outputs / conv.groups;
  Values x = Drawn(InputsOf(conv)), dy = Drawn(OutputsOf(conv)), kernel = Drawn(KernelOf(conv));
  if (conv.may_transform) {
    // A sum of few terms becomes 0 if the search for their signs misses one.
    for (Values* image : {&x, &dy}) {
      const int64_t rarity = generator.Of({1, 1, 5, 40});
      for (double& value : image->all) value = generator.OneIn(rarity) ? value : 0;
    }
    // A zero sends its block of outputs to the direct method, so at most one stays.
    std::replace(kernel.all.begin(), kernel.all.end(), 0., 3.);
    if (generator.OneIn(3)) kernel[Between(0, kernel.size() - 1)] = 0;
  }
  Values y = OutputsOf(conv), dx = InputsOf(conv), dkernel = KernelOf(conv);
  // Calls visit(input, output, weight) for the channels that a tap connects.
  const auto for_each_weight = [&](int64_t tap, const auto& visit) {
    for (int64_t o = 0; o < conv.outputs; ++o) {
      const int64_t first = o / outputs * inputs;
      for (int64_t i = 0; i < inputs; ++i)
        visit(first + i, o, (tap * inputs + i) * conv.outputs + o);
    }
  };
  // Where lax multiplies no zeros, as in docs/kernels.md.
  const auto above_1 = [&](int64_t WindowAxis::* field) {
    return Product(Extents(conv.window, field)) > 1;
  };
  const bool strided = above_1(&WindowAxis::stride), spread = above_1(&WindowAxis::spread);
  const bool plain = conv.groups == 1 && conv.window.rank < 3 && !above_1(&WindowAxis::dilation);
  const bool transposed = spread && !strided;
  const int64_t pixels = x.size() / conv.inputs;
  std::vector<bool> met(pixels * conv.window.Taps());
  ForEachTap(conv, [&](int64_t from, int64_t to, int64_t tap) {
    if (from >= 0) met[tap * pixels + from] = true;
    if (from < 0 && !with_non_finite) return;
    for_each_weight(tap, [&](int64_t i, int64_t o, int64_t weight) {
      const int64_t in = from * conv.inputs + i, out = to * conv.outputs + o;
      const double value = from < 0 ? 0 : x[in];
      if (from >= 0 || !(plain && transposed)) y[out] += value * kernel[weight];
      if (from >= 0 || !transposed) dkernel[weight] += value * dy[out];
      if (from >= 0) dx[in] += dy[out] * kernel[weight];
    });
  });
  for (size_t pair = 0; with_non_finite && !(plain && strided && !spread) && pair < met.size();
       ++pair) {
    if (met[pair]) continue;
    for_each_weight(pair / pixels, [&](int64_t i, int64_t, int64_t weight) {
      dx[pair % pixels * conv.inputs + i] += 0 * kernel[weight];
    });
  }
  Conv forward = conv;
  forward.packed = is_blocked;
  const Values weights = forward.packed ? InBlocksOfOutputs(kernel) : kernel;
  ExpectFinished(workers, Stage::kConv, forward, {&x, &weights}, y);
  if (forward.packed && forward.MayPair()) {
    const Values pairs = InPairs(weights);
    ExpectFinished(workers, Stage::kConv, forward, {&x, &pairs}, y);
  }
  if (forward.packed && conv.groups == 1 && conv.Adjoint().MayPair()) {
    Values turned = KernelOf(conv.Adjoint());
    for (int64_t i = 0; i < kernel.size(); ++i) {
      const int64_t tap = i / outputs / inputs;
      turned[(tap * outputs + i % outputs) * inputs + i / outputs % inputs] = kernel[i];
    }
    const Values pairs = InPairs(InBlocksOfOutputs(turned));
    ExpectFinished(workers, Stage::kInputGradient, forward, {&dy, &pairs}, dx);
  }
  if (forward.packed && conv.groups == 1 && !conv.dense_input && conv.window.Taps() == 1 &&
      !strided && !spread)
    ExpectFinished(workers, Stage::kInputGradient, forward, {&dy, &weights}, dx);
  ExpectFinished(workers, Stage::kInputGradient, conv, {&dy, &kernel}, dx);
  ExpectResults(workers, Stage::kKernelGradient, CallOf(conv), {&x, &dy}, {&dkernel});
}

void CheckMaxPool(Workers& workers, const Conv& conv) {
  const int64_t channels = conv.inputs;
  const Values x = Drawn(InputsOf(conv)), dy = Drawn(OutputsOf(conv));
  Values y = OutputsOf(conv), dx = InputsOf(conv);
  std::vector<double> current(y.size());
  std::vector<int64_t> chosen(y.size(), -1);
  ForEachTap(conv, [&](int64_t from, int64_t to, int64_t tap) {
    for (int64_t c = 0, at = to * channels; c < channels; ++c, ++at) {
      const double next = from < 0 ? -INFINITY : x[from * channels + c];
      if (tap == 0 || next > y[at] || std::isnan(next)) y[at] = next;
      if (tap > 0 && current[at] >= next) continue;
      current[at] = next;
      chosen[at] = from < 0 ? -1 : from * channels + c;
    }
  });
  for (int64_t i = 0; i < y.size(); ++i) {
    if (chosen[i] >= 0) dx[chosen[i]] += dy[i];
  }
  ExpectFinished(workers, Stage::kMaxPool, conv, {&x}, y);
  ExpectResults(workers, Stage::kMaxPoolGradient, CallOf(conv), {&x, &dy}, {&dx});
}

void CheckSumPool(Workers& workers, const Conv& conv) {
  const int64_t channels = conv.inputs;
  const Values x = Drawn(InputsOf(conv)), dy = Drawn(OutputsOf(conv));
  Values y = OutputsOf(conv), dx = InputsOf(conv);
  ForEachTap(conv, [&](int64_t from, int64_t to, int64_t) {
    for (int64_t c = 0; from >= 0 && c < channels; ++c) {
      y[to * channels + c] += x[from * channels + c];
      dx[from * channels + c] += dy[to * channels + c];
    }
  });
  ExpectFinished(workers, Stage::kSumPool, conv, {&x}, y);
  ExpectFinished(workers, Stage::kSumPoolGradient, conv, {&dy}, dx);
}

WindowAxis RandomAxis(int64_t longest, int64_t most_taps, bool spreads) {
  const int64_t taps = Between(1, most_taps), dilation = Between(0, 3) ? 1 : Between(2, 3);
  const int64_t low = Between(-1, 3), high = Between(-1, 3), spread = spreads ? Between(1, 4) : 1;
  const int64_t shortest = 1 + CeilDiv(Max(0, (taps - 1) * dilation - low - high), spread);
  const int64_t stride = spreads && Between(0, 2) ? 1 : generator.Of({1, 1, 2, 3, 4});
  return MakeWindowAxis(shortest + Between(0, longest / spread), taps, stride, dilation, spread,
                        low, high);
}

// Mostly zeros, with strides and dilations that may exceed the input.
WindowAxis SparseAxis(bool spreads) {
  const int64_t taps = Between(1, 9), dilation = Between(1, 6), reach = (taps - 1) * dilation;
  const int64_t low = Between(0, reach + 4), high = Max(reach - low, 0) + Between(0, 9);
  return MakeWindowAxis(Between(1, 6), taps, Between(1, 8), dilation, spreads ? Between(1, 9) : 1,
                        low, high);
}

Window RandomWindow(int64_t width, int64_t width_taps, bool spreads) {
  std::vector<WindowAxis> axes;
  const int64_t rank = generator.Of({1, 2, 2, 3});
  for (int64_t axis = 1; axis < rank; ++axis)
    axes.push_back(RandomAxis(8 / rank, 6 - rank, spreads && (axis > 1 || rank < 3)));
  axes.push_back(RandomAxis(rank < 3 ? width : width / 3, width_taps, spreads));
  // Axes that the window leaves alone are merged.
  for (WindowAxis& axis : axes) {
    if (generator.OneIn(8)) axis = Same(Between(1, 3), 1);
  }
  return WindowOf(axes);
}

// Sometimes stores its images in larger ones, and sometimes then with an empty axis.
Conv MaybeRagged(Conv conv) {
  if (!generator.OneIn(3)) return conv;
  for (int i = kAxes - conv.window.rank; i < kAxes; ++i) {
    WindowAxis& axis = conv.window.axes[i];
    axis.in_gap = generator.Of({0, 1, 5}), axis.out_gap = generator.Of({0, 1, 3});
    if (generator.OneIn(20)) axis.in_gap += std::exchange(axis.in, 0);
    if (generator.OneIn(20)) axis.out_gap += std::exchange(axis.out, 0);
  }
  return conv;
}

void CheckAll(Workers& workers, Conv conv) {
  CheckConv(workers, conv);
  conv.packed = false;
  if (!conv.IsDepthwise()) return;
  CheckSumPool(workers, conv);
  if (conv.window.AllOnes(&WindowAxis::spread)) CheckMaxPool(workers, conv);
}

enum Kind {
  kStem,
  kPointwise,
  kGrouped,
  kSmallGroups,
  kFewOutputs,
  kDepthwise,
  kWide,
  kSparse,
  kPlain,
  kKinds
};

void CheckRandom(Workers& workers, Kind kind) {
  const bool spreads = kind != kStem && generator.OneIn(3);
  Conv conv{RandomWindow(18, 4, spreads), Between(0, 9) ? Between(1, 2) : 0, Between(1, 36),
            Between(1, 52), 1};
  switch (kind) {
    case kStem:
      conv.dense_input = true;
      conv.inputs = generator.OneIn(8) ? Between(17, 40) : Between(1, 7);
      break;
    case kPointwise:
      conv.window = WindowOf({Same(Between(1, 9), 1), Same(Between(1, 15), 1)});
      conv.groups = Between(1, 3);
      conv.inputs *= conv.groups;
      conv.outputs *= conv.groups;
      conv.packed = generator.OneIn(2);
      if (generator.OneIn(3)) conv.window = WindowOf({Same(Between(1, 5), 1)});
      break;
    case kGrouped:
    case kSmallGroups:
      conv.groups = kind == kGrouped ? Between(2, 3) : Between(2, 12);
      conv.inputs = conv.groups * Between(1, kind == kGrouped ? 25 : 4);
      conv.outputs = conv.groups * Between(1, kind == kGrouped ? 25 : 4);
      break;
    case kFewOutputs:
      conv.groups = generator.Of({1, 1, 2, 3});
      conv.inputs = conv.groups * Between(12, 40);
      conv.outputs = conv.groups * Between(1, 7);
      break;
    case kDepthwise:
    case kWide:
      conv.window = RandomWindow(50, kind == kWide ? 17 : 4, spreads);
      conv.groups = conv.outputs = conv.inputs;
      break;
    case kSparse:
      conv.window = WindowOf({SparseAxis(spreads), SparseAxis(spreads)});
      conv.inputs = conv.outputs = Between(1, 5);
      conv.groups = generator.OneIn(3) ? 1 : conv.inputs;
      break;
    default:
      break;
  }
  CheckAll(workers, MaybeRagged(conv));
}

// Large enough for several threads, chunks, slices and pieces of channels with the usual tuning.
void CheckLarge() {
  ThreadPools pools;
  int turn = 0;
  for (const Conv& conv : {Conv{WindowOf({Same(3, 1), Same(5, 1)}), 2, 530, 300, 1},
                           Conv{WindowOf({Same(21, 1), Same(23, 1)}), 3, 58, 40, 1},
                           Conv{WindowOf({Same(13, 3), Same(11, 3)}), 1, 70, 36, 1},
                           Conv{WindowOf({Same(5, 5), Same(9, 5)}), 1, 42, 42, 2},
                           Conv{WindowOf({Same(40, 7, 2), Same(41, 7, 2)}), 1, 3, 24, 1, true},
                           Conv{WindowOf({Same(30, 3), Same(28, 3)}), 3, 40, 40, 40},
                           Conv{WindowOf({Same(1100, 3)}), 1, 24, 24, 6},
                           Conv{WindowOf({Same(57, 3, 2), Same(56, 3, 2)}), 3, 24, 24, 24}}) {
    CheckAll(pools[2 + turn++ % 4], conv);
  }
}

void CheckPointwise() {
  ThreadPools pools;
  int turn = 0;
  const auto check = [&](Conv conv) {
    conv.packed = true;
    CheckConv(pools[2 + turn++ % 4], conv);
  };
  const Window small = WindowOf({Same(3, 1), Same(5, 1)});
  // Threads share the channels of the first, and the pixels of the second.
  check({small, 2, 200, 300, 4});
  check({WindowOf({Same(21, 1), Same(23, 1)}), 2, 150, 40, 2});
  // Several spans with prefetched weights, and a few rows.
  check({small, 1, 600, 230, 1});
  for (int i = 0; i < 4; ++i) check({small, 1, 1040, 40, 2});  // In each type.
  for (int rows = 1; rows <= 9; ++rows)
    check({WindowOf({Same(1 + rows % 2 * (rows - 1), 1)}), rows % 2 ? 1 : rows, 500 + 3 * rows, 20,
           1});
  // Each activation meets blocks that groups share, and padding.
  for (int i = 0; i < 40; ++i) check({small, 1, 51, 3 * Between(1, 13), 3});
  // A stride that skips just the zeros between the inputs.
  check({WindowOf({Same(1, 1, 2), MakeWindowAxis(5, 1, 2, 1, 2, 0, 0)}), 2, 20, 20, 1});
  // These keep their size, but do not read adjacent pixels of blocks.
  check({small, 1, 3, 20, 1, true});
  for (const WindowAxis& axis :
       {MakeWindowAxis(5, 1, 1, 1, 1, 1, -1), MakeWindowAxis(5, 1, 2, 1, 1, 0, 4),
        MakeWindowAxis(5, 1, 1, 1, 2, 0, -4)}) {
    check({WindowOf({Same(2, 1), axis}), 1, 20, 20, 1});
  }
}

void CheckLayers() {
  ThreadPools pools;
  for (int i = 0; i < ScaledCount(720); ++i) {
    VaryTuning(generator);
    with_non_finite = generator.OneIn(2);
    CheckRandom(pools[generator.Bits()], Kind(i % kKinds));
  }
}

void CheckWinograd() {
  ThreadPools pools;
  for (int i = 0; i < ScaledCount(120); ++i) {
    VaryTuning(generator);
    SetTuning("winograd_percent", 0);
    with_non_finite = generator.OneIn(3);
    std::vector<WindowAxis> axes;
    const int64_t rank = generator.Of({1, 2, 2, 3});
    for (int64_t left = rank; left > 0; --left) {
      const int64_t low = Between(-1, 3), high = Between(-1, 3),
                    step = generator.Of({1, 1, 1, 2, 3});
      const int64_t in = Max(2 * step + 1 - low - high, 1) +
                         Between(0, left == 1 && generator.OneIn(4) ? 80 : 24 / rank / left);
      axes.push_back(left > 1 && generator.OneIn(5) ? RandomAxis(2, 3, false)
                                                    : MakeWindowAxis(in, 3, 1, step, 1, low, high));
    }
    const int64_t most = rank < 3 && generator.OneIn(4) ? 300 / rank / rank : 36;
    Conv conv{WindowOf(axes), Between(1, 2), Between(1, most), Between(1, most), 1};
    conv.may_transform = true;
    CheckConv(pools[generator.Bits()], MaybeRagged(conv));
  }
}

const bool kLayersAdded = AddSuite("large_layers", CheckLarge) && AddSuite("layers", CheckLayers) &&
                          AddSuite("pointwise", CheckPointwise) &&
                          AddSuite("winograd", CheckWinograd);

}  // namespace
}  // namespace jb::testing
