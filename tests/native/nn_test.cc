// Seeded sweeps of the network handlers against naive loops, under varied tunings.
#include "nn_oracle.h"

namespace jb::testing {
namespace {

Random generator(6);
int64_t Between(int64_t low, int64_t high) { return generator.Between(low, high); }
Activation RandomActivation() { return static_cast<Activation>(Between(0, 2)); }

// Whether Filled sometimes puts in a few values that are not finite.
bool with_non_finite = false;

// Small integers keep every sum exact, whatever its order.
Values Filled(Values values) {
  uint64_t state = generator.Bits();
  for (double& value : values.all) {
    state = state * 6364136223846793005 + 1;
    value = static_cast<int>(state >> 40) % 5 - 2;
  }
  if (with_non_finite && values.size() && generator.OneIn(2)) {
    for (int64_t left = generator.Of({1, 1, 3, values.size()}); left > 0; --left) {
      const double kinds[] = {INFINITY, -INFINITY, -INFINITY, NAN};
      values[Between(0, values.size() - 1)] = kinds[Between(0, 3)];
    }
  }
  return values;
}

void CheckConv(Workers& workers, const Conv& conv) {
  const int64_t inputs = conv.inputs / conv.groups, outputs = conv.outputs / conv.groups;
  const Activation activation = RandomActivation();
  Conv blocked = conv;
  blocked.dense_input = false;
  const Values x = Filled(InputsOf(conv)), dy = Filled(OutputsOf(conv));
  const Values kernel = Filled(KernelOf(conv)), bias = Filled(Values(Shape{conv.outputs}));
  Values y = OutputsOf(conv), dx = InputsOf(blocked), dkernel = KernelOf(conv);
  // Calls visit(input, output, weight) for the channels that a tap connects.
  const auto for_each_weight = [&](int64_t tap, const auto& visit) {
    for (int64_t o = 0; o < conv.outputs; ++o) {
      const int64_t first = o / outputs * inputs;
      for (int64_t i = 0; i < inputs; ++i)
        visit(first + i, o, (tap * inputs + i) * conv.outputs + o);
    }
  };
  const int64_t pixels = x.size() / conv.inputs;
  std::vector<bool> met(pixels * conv.Taps());
  ForEachTap(conv, [&](int64_t from, int64_t to, int64_t tap) {
    if (from >= 0) met[tap * pixels + from] = true;
    for_each_weight(tap, [&](int64_t i, int64_t o, int64_t weight) {
      const int64_t in = from * conv.inputs + i, out = to * conv.outputs + o;
      const double value = from < 0 ? 0 : x[in];
      y[out] += value * kernel[weight];
      dkernel[weight] += value * dy[out];
      if (from >= 0) dx[in] += dy[out] * kernel[weight];
    });
  });
  // lax's input gradient multiplies zeros too, unless it is the plain adjoint.
  const auto& [rows, cols] = conv.window;
  const bool plain =
      conv.groups == 1 && rows.dilation * cols.dilation == 1 && rows.stride * cols.stride > 1;
  for (size_t pair = 0; with_non_finite && !plain && pair < met.size(); ++pair) {
    if (met[pair]) continue;
    for_each_weight(pair / pixels, [&](int64_t i, int64_t, int64_t weight) {
      dx[pair % pixels * conv.inputs + i] += 0 * kernel[weight];
    });
  }
  for (int64_t i = 0; i < y.size(); ++i)
    y[i] = Activated(y[i] + bias[i % conv.outputs], activation);

  ExpectResults(workers, "conv", With(CallOf(conv), activation), {&x, &kernel, &bias}, {&y});
  ExpectResults(workers, "conv_input_grad", CallOf(conv), {&dy, &kernel}, {&dx});
  ExpectResults(workers, "conv_kernel_grad", CallOf(conv), {&x, &dy}, {&dkernel});
}

void CheckMaxPool(Workers& workers, const Conv& conv) {
  const int64_t channels = conv.inputs;
  const Values x = Filled(InputsOf(conv)), dy = Filled(OutputsOf(conv));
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
  ExpectResults(workers, "max_pool", CallOf(conv), {&x}, {&y});
  ExpectResults(workers, "max_pool_grad", CallOf(conv), {&x, &dy}, {&dx});
}

void CheckNormalization(Workers& workers, int64_t examples, int64_t channels, int64_t pixels) {
  const Values image(examples, 1, pixels, channels), zeros(Shape{channels});
  const Values x = Filled(image), dy = Filled(image), center = Filled(zeros), scale = Filled(zeros);
  const Values bias = Filled(zeros), slope = Filled(zeros), offset = Filled(zeros);
  const Activation activation = RandomActivation();
  Values y = image, dx = image, sums = zeros, squares = zeros, dscale = zeros, dbias = zeros;
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t c = i % channels;
    const double centered = x[i] - center[c], value = centered * scale[c] + bias[c];
    const double passed = PassesGradient(value, activation) ? dy[i] : 0;
    y[i] = Activated(value, activation);
    dx[i] = passed * scale[c] + (slope[c] ? centered * slope[c] : 0) + offset[c];
    sums[c] += centered;
    squares[c] += centered * centered;
    dscale[c] += passed * centered;
    dbias[c] += passed;
  }
  const TestCall call = With({}, activation);
  ExpectResults(workers, "moments", {}, {&x, &center}, {&sums, &squares});
  ExpectResults(workers, "normalize", call, {&x, &center, &scale, &bias}, {&y});
  ExpectResults(workers, "normalize_sums", call, {&x, &dy, &center, &scale, &bias},
                {&dscale, &dbias});
  ExpectResults(workers, "normalize_grad", call, {&x, &dy, &center, &scale, &bias, &slope, &offset},
                {&dx, &dscale, &dbias});
}

WindowAxis RandomAxis(int64_t longest) {
  const int64_t taps = Between(1, 4), dilation = Between(0, 3) ? 1 : Between(2, 3);
  const int64_t low = Between(0, 3), high = Between(0, 3);
  const int64_t shortest = Max(1, (taps - 1) * dilation + 1 - low - high);
  return MakeWindowAxis(shortest + Between(0, longest), taps, Between(1, 3), dilation, low, high);
}

// Mostly padding, with strides and dilations that may exceed the input.
WindowAxis SparseAxis() {
  const int64_t taps = Between(1, 9), dilation = Between(1, 6), reach = (taps - 1) * dilation;
  const int64_t low = Between(0, reach + 4), high = Max(reach - low, 0) + Between(0, 9);
  return MakeWindowAxis(Between(1, 6), taps, Between(1, 8), dilation, low, high);
}

WindowAxis Same(int64_t in, int64_t taps, int64_t stride = 1) {
  return MakeWindowAxis(in, taps, stride, 1, taps / 2, taps / 2);
}

void CheckAll(Workers& workers, const Conv& conv) {
  CheckConv(workers, conv);
  if (conv.IsDepthwise()) CheckMaxPool(workers, conv);
}

void CheckRandom(Workers& workers, int kind) {
  Conv conv{{RandomAxis(4), RandomAxis(18)},
            Between(0, 9) ? Between(1, 2) : 0,
            Between(1, 36),
            Between(1, 52),
            1,
            false};
  switch (kind) {
    case 0:
      conv.dense_input = true;
      conv.inputs = Between(1, 7);
      break;
    case 1:
      conv.window = {Same(Between(1, 9), 1), Same(Between(1, 15), 1)};
      conv.groups = Between(1, 2);
      conv.inputs *= conv.groups;
      conv.outputs *= conv.groups;
      break;
    case 2:
      conv.groups = Between(2, 5);
      conv.inputs = conv.groups * Between(1, 10);
      conv.outputs = conv.groups * Between(1, 19);
      break;
    case 3:
    case 4:
      conv.window.cols = RandomAxis(50);
      conv.groups = conv.outputs = conv.inputs;
      break;
    case 5:
      conv.window = {SparseAxis(), SparseAxis()};
      conv.inputs = conv.outputs = Between(1, 5);
      conv.groups = generator.OneIn(3) ? 1 : conv.inputs;
      break;
    default:
      CheckNormalization(workers, conv.examples, conv.inputs, Between(1, 700));
  }
  CheckAll(workers, conv);
}

// Large enough for several threads, chunks, slices and pieces of channels with the usual tuning.
void CheckLarge() {
  ThreadPool workers(3);
  for (const Conv& conv : {Conv{{Same(3, 1), Same(5, 1)}, 2, 530, 300, 1, false},
                           Conv{{Same(21, 1), Same(23, 1)}, 3, 58, 40, 1, false},
                           Conv{{Same(13, 3), Same(11, 3)}, 1, 70, 36, 1, false},
                           Conv{{Same(5, 5), Same(9, 5)}, 1, 42, 42, 2, false},
                           Conv{{Same(40, 7, 2), Same(41, 7, 2)}, 1, 3, 24, 1, true},
                           Conv{{Same(30, 3), Same(28, 3)}, 3, 40, 40, 40, false},
                           Conv{{Same(57, 3, 2), Same(56, 3, 2)}, 3, 24, 24, 24, false}}) {
    CheckAll(workers, conv);
  }
  CheckNormalization(workers, 3, 40, 1500);
}

const bool kNetworkAdded = AddSuite("large_layers", CheckLarge) && AddSuite("layers", [] {
                             ThreadPool pools[] = {ThreadPool(1), ThreadPool(2), ThreadPool(3)};
                             for (int i = 0; i < ScaledCount(700); ++i) {
                               VaryTuning(generator);
                               with_non_finite = generator.OneIn(2);
                               CheckRandom(pools[Between(0, 2)], i % 7);
                             }
                           });

}  // namespace
}  // namespace jb::testing
