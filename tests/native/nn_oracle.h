// The network operations as naive loops in f64, and calls of their handlers on exactly sized
// buffers whose padding lanes hold NaN.
#pragma once

#include <cmath>
#include <deque>
#include <vector>

#include "nn/conv/conv.h"
#include "nn/image.h"
#include "oracle.h"
#include "test_call.h"

namespace jb::testing {

using namespace nn;

// Images are held as (examples, H, W, channels).
struct Values {
  explicit Values(Shape shape, double fill = 0) : shape(shape), all(Product(shape), fill) {}
  Values(int64_t examples, int64_t height, int64_t width, int64_t channels, bool blocked = true)
      : Values(Shape{examples, height, width, channels}) {
    this->blocked = blocked;
    if (!blocked) shape = {examples, 1, height, width, channels};
  }

  int64_t size() const { return all.size(); }
  double& operator[](int64_t i) { return all[i]; }
  double operator[](int64_t i) const { return all[i]; }

  Shape StoredShape() const {
    return blocked ? Shape{shape[0], Blocks(shape[3]), shape[1], shape[2], kLanes} : shape;
  }
  std::vector<float> Stored(float padding) const {
    if (!blocked) return {all.begin(), all.end()};
    std::vector<float> stored(Product(StoredShape()), padding);
    const int64_t pixels = shape[1] * shape[2], channels = shape[3], blocks = Blocks(channels);
    const double* from = all.data();
    float* to = stored.data();
    for (int64_t n = 0; n < shape[0]; ++n) {
      for (int64_t p = 0; p < pixels; ++p) {
        for (int64_t c = 0; c < channels; ++c) {
          to[((n * blocks + c / kLanes) * pixels + p) * kLanes + c % kLanes] = *from++;
        }
      }
    }
    return stored;
  }

  Shape shape;
  std::vector<double> all;
  bool blocked = false;
};

inline Values InputsOf(const Conv& conv) {
  return {conv.examples, conv.window.rows.in, conv.window.cols.in, conv.inputs, !conv.dense_input};
}
inline Values OutputsOf(const Conv& conv) {
  return {conv.examples, conv.window.rows.out, conv.window.cols.out, conv.outputs};
}
inline Values KernelOf(const Conv& conv) {
  return Values(
      Shape{conv.window.rows.taps, conv.window.cols.taps, conv.inputs / conv.groups, conv.outputs});
}

// The attributes `window` and `channels`, with the least padding that gives the outputs.
inline TestCall CallOf(const Conv& conv) {
  const auto& [rows, cols] = conv.window;
  const auto high = [](const WindowAxis& a) {
    return Max((a.out - 1) * a.stride + (a.taps - 1) * a.dilation + 1 - a.pad - a.in, 0);
  };
  TestCall call;
  call.arrays["window"] = {rows.taps,     cols.taps, rows.stride, cols.stride, rows.dilation,
                           cols.dilation, rows.pad,  high(rows),  cols.pad,    high(cols)};
  call.arrays["channels"] = {conv.inputs, conv.outputs, conv.groups};
  return call;
}

inline TestCall With(TestCall call, Activation activation) {
  call.scalars["activation"] = static_cast<int64_t>(activation);
  return call;
}

// Runs a call on every instruction set. Its results must be within `tolerance`, relatively.
inline void ExpectResults(Workers& workers, const char* target, TestCall call,
                          std::initializer_list<const Values*> operands,
                          std::initializer_list<const Values*> results, double tolerance = 0) {
  std::deque<Shape> shapes;
  std::deque<std::vector<float>> inputs, outputs, expected;
  const auto buffer = [&](const Values& values, std::vector<float>& floats) {
    char* data = reinterpret_cast<char*>(floats.data());
    return TypedBuffer{{data, shapes.emplace_back(values.StoredShape()), sizeof(float)}, kF32};
  };
  for (const Values* values : operands) {
    call.operands.push_back(buffer(*values, inputs.emplace_back(values->Stored(NAN))));
  }
  for (const Values* values : results) {
    call.results.push_back(
        buffer(*values, outputs.emplace_back(expected.emplace_back(values->Stored(0)).size())));
  }
  ForEachIsa([&] {
    // No sum of the tests comes to this, and adding to it leaves it there.
    for (std::vector<float>& output : outputs) std::fill(output.begin(), output.end(), 3e30f);
    const auto failure = call.Run(target, workers);
    Expect(!failure, failure ? failure->message : "");
    for (size_t result = 0; result < outputs.size(); ++result) {
      const float *got = outputs[result].data(), *right = expected[result].data();
      for (size_t i = 0, size = outputs[result].size(); i < size; ++i) {
        if (got[i] == right[i] || (std::isnan(got[i]) && std::isnan(right[i]))) continue;
        if (std::abs(got[i] / right[i] - 1) < tolerance) continue;
        Expect(false, target, " gives ", got[i], ", not ", right[i], ", at ", i, " of result ",
               result, ", for ", call.operands[0].buffer.shape, ", window ",
               call.Array("window").value_or(Ints()), ", channels ",
               call.Array("channels").value_or(Ints()));
      }
    }
  });
}

inline double Activated(double value, Activation activation) {
  if (activation != Activation::kNone && value < 0) return 0;
  return activation == Activation::kRelu6 && value > 6 ? 6 : value;
}

inline bool PassesGradient(double value, Activation activation) {
  return activation == Activation::kNone ||
         (value > 0 && (activation == Activation::kRelu || value < 6));
}

// Calls visit(input pixel, output pixel, tap) over the whole batch, in the order of the taps. The
// input pixel is -1 in padding.
template <class Visit>
void ForEachTap(const Conv& conv, Visit visit) {
  const auto& [rows, cols] = conv.window;
  for (int64_t out = 0; out < conv.examples * rows.out * cols.out; ++out) {
    const int64_t top = out / cols.out % rows.out * rows.stride - rows.pad;
    const int64_t left = out % cols.out * cols.stride - cols.pad,
                  example = out / cols.out / rows.out;
    for (int64_t tap = 0; tap < conv.Taps(); ++tap) {
      const int64_t row = top + tap / cols.taps * rows.dilation,
                    col = left + tap % cols.taps * cols.dilation;
      const bool within = Within(row, rows.in) && Within(col, cols.in);
      visit(within ? (example * rows.in + row) * cols.in + col : -1, out, tap);
    }
  }
}

}  // namespace jb::testing
