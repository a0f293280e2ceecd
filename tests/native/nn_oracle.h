// The network operations as naive loops in f64, and calls of their handlers on exactly sized
// buffers whose padding lanes hold NaN.
#pragma once

#include <cmath>
#include <cstring>
#include <deque>
#include <optional>
#include <vector>

#include "narrow.h"
#include "nn/stage.h"
#include "oracle.h"
#include "test_call.h"

namespace jb::testing {

using namespace nn;

// Images are held as (examples, pixels..., channels).
struct Values {
  explicit Values(Shape shape, bool blocked = false)
      : shape(shape), all(Product(shape)), blocked(blocked) {}

  int64_t size() const { return all.size(); }
  double& operator[](int64_t i) { return all[i]; }
  double operator[](int64_t i) const { return all[i]; }

  Shape Size() const { return {shape.begin() + 1, shape.end() - 1}; }
  Shape Room() const {
    Shape room = Size();
    for (size_t i = 1; i <= gaps.size(); ++i) room[room.size() - i] += gaps[gaps.size() - i];
    return room;
  }
  Shape StoredShape() const {
    if (blocked) return Joined(Joined({shape[0], Blocks(shape.back())}, Room()), {kLanes});
    return gaps.empty() ? shape : Joined(Joined({shape[0]}, Room()), {shape.back()});
  }
  std::vector<float> Stored(float padding, float absent) const {
    if (!blocked && gaps.empty()) return {all.begin(), all.end()};
    std::vector<float> stored(Product(StoredShape()), absent);
    const Shape size = Size(), room = Room();
    const int64_t pixels = Product(size), stored_pixels = Product(room), channels = shape.back();
    const int64_t lanes = blocked ? kLanes : channels, blocks = blocked ? Blocks(channels) : 1;
    const double* from = all.data();
    for (int64_t pixel = 0; pixel < shape[0] * pixels; ++pixel) {
      int64_t n = pixel, at = 0, pitch = 1;
      for (size_t axis = size.size(); axis-- > 0; pitch *= room[axis], n /= size[axis])
        at += n % size[axis] * pitch;
      for (int64_t c = 0; c < blocks * lanes; ++c) {
        stored[((n * blocks + c / lanes) * stored_pixels + at) * lanes + c % lanes] =
            c < channels ? *from++ : padding;
      }
    }
    return stored;
  }

  ElementType Type(ElementType of_images) const { return blocked || narrows ? of_images : kF32; }

  Shape shape;
  std::vector<double> all;
  bool blocked, narrows = false;  // A dense image does, and a kernel in pairs.
  Shape gaps;  // The absent positions that are stored along each spatial axis, if it is ragged.
};

inline Values ImageOf(int64_t examples, const Shape& size, int64_t channels, Shape gaps = {}) {
  Values image(Joined(Joined({examples}, size), {channels}), true);
  image.gaps = gaps;
  return image;
}

inline WindowAxis Same(int64_t in, int64_t taps, int64_t stride = 1) {
  return MakeWindowAxis(in, taps, stride, 1, 1, taps / 2, taps / 2);
}

inline Window WindowOf(std::vector<WindowAxis> axes) {
  Window window = {{}, static_cast<int>(axes.size())};
  std::copy_backward(axes.begin(), axes.end(), window.axes.end());
  return window;
}

inline Shape Extents(const Window& window, int64_t WindowAxis::* extent) {
  Shape extents;
  for (int axis = kAxes - window.rank; axis < kAxes; ++axis)
    extents.push_back(window[axis].*extent);
  return extents;
}

inline Values InputsOf(const Conv& conv) {
  const Shape size = Joined(Shape(conv.dense_input, 1), Extents(conv.window, &WindowAxis::in));
  Values x = ImageOf(conv.examples, size, conv.inputs, Extents(conv.window, &WindowAxis::in_gap));
  x.blocked = !conv.dense_input, x.narrows = true;
  return x;
}
inline Values OutputsOf(const Conv& conv) {
  return ImageOf(conv.examples, Extents(conv.window, &WindowAxis::out), conv.outputs,
                 Extents(conv.window, &WindowAxis::out_gap));
}
inline Values KernelOf(const Conv& conv) {
  return Values(
      Joined(Extents(conv.window, &WindowAxis::taps), {conv.inputs / conv.groups, conv.outputs}));
}

inline Values InBlocksOfOutputs(const Values& kernel) {
  const int64_t outputs = kernel.shape.back(), rows = kernel.size() / outputs;
  Values blocked(
      Joined(Joined({Blocks(outputs)}, {kernel.shape.begin(), kernel.shape.end() - 1}), {kLanes}));
  for (int64_t i = 0; i < kernel.size(); ++i) {
    blocked[(i % outputs / kLanes * rows + i / outputs) * kLanes + i % outputs % kLanes] =
        kernel[i];
  }
  return blocked;
}

// From blocks of outputs, with the weights of two inputs together.
inline Values InPairs(const Values& kernel) {
  const int64_t inputs = kernel.shape.end()[-2], terms = CeilDiv(inputs, 2);
  Shape shape = Joined(kernel.shape, {2});
  shape.end()[-3] = terms;
  Values pairs(shape);
  pairs.narrows = true;
  for (int64_t i = 0; i < kernel.size(); ++i) {
    const int64_t input = i / kLanes % inputs, term = i / kLanes / inputs * terms + input / 2;
    pairs[(term * kLanes + i % kLanes) * 2 + input % 2] = kernel[i];
  }
  return pairs;
}

// The attributes `window` and `channels`, with the least padding that gives the outputs.
inline TestCall CallOf(const Conv& conv) {
  TestCall call;
  for (int axis = kAxes - conv.window.rank; axis < kAxes; ++axis) {
    const WindowAxis& a = conv.window[axis];
    const int64_t high = (a.out + a.out_gap - 1) * a.stride + (a.taps - 1) * a.dilation - a.pad -
                         (a.in + a.in_gap - 1) * a.spread;
    call.sizes.insert(call.sizes.end(), {int32_t(a.in), int32_t(a.out), int32_t(a.pad)});
    if (a.in_gap || a.out_gap) call.scalars["ragged"] = conv.window.rank;
    call.arrays["window"] =
        Joined(call.arrays["window"], {a.taps, a.stride, a.dilation, a.spread, a.pad, high});
  }
  call.arrays["channels"] = {conv.inputs, conv.outputs, conv.groups};
  if (conv.may_transform) call.scalars["winograd"] = 1;
  if (conv.packed) call.scalars["packed"] = 1;
  return call;
}

inline int64_t BitsOf(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

using Operands = std::vector<const Values*>;

// A post-op with an operand, which repeats if it is no image.
struct TestArithmetic {
  double Applied(double x, int64_t i) const {
    const double other =
        values[values.shape.size() == 2 ? i / example_size * values.shape[1] + i % values.shape[1]
                                        : i % values.size()];
    return kind == PostOp::kAdd ? x + other : kind == PostOp::kSubtract ? x - other : x * other;
  }

  PostOp::Kind kind;
  Values values;
  int64_t example_size = 0;  // Of the image, if the operand is a vector for each example.
};

// An epilogue by JAX's formulas.
struct TestEpilogue {
  TestCall On(TestCall call) const {
    call.arrays["epilogue"] = {scale.has_value(), bias.has_value(), residual.has_value(),
                               static_cast<int64_t>(function), BitsOf(kSlope)};
    return call;
  }
  // For stages, which alone take `before` and `after`.
  TestCall ListedOn(TestCall call) const {
    Shape& fields = call.arrays["post_ops"];
    const auto add = [&](PostOp::Kind kind, const Values& values) {
      fields.insert(fields.end(), {kind, values.blocked ? 1 : values.shape.size() == 2 ? 2 : 0, 0});
    };
    for (const TestArithmetic& op : before) add(op.kind, op.values);
    if (scale) add(PostOp::kMultiply, *scale);
    if (bias) add(PostOp::kAdd, *bias);
    if (residual) add(PostOp::kAdd, *residual);
    if (function != Function::kNone)
      fields.insert(fields.end(), {PostOp::kActivate, int64_t(function), BitsOf(kSlope)});
    for (const TestArithmetic& op : after) add(op.kind, op.values);
    return call;
  }
  Operands After(Operands operands) const {
    for (const TestArithmetic& op : before) operands.push_back(&op.values);
    for (const auto* operand : {&scale, &bias, &residual}) {
      if (*operand) operands.push_back(&**operand);
    }
    for (const TestArithmetic& op : after) operands.push_back(&op.values);
    return operands;
  }
  double Tolerance() const {
    return function > Function::kLeakyRelu ? 1e-6 * (1 + 9 * after.size()) : 0;
  }

  double Argument(double sum, int64_t i) const {
    for (const TestArithmetic& op : before) sum = op.Applied(sum, i);
    if (scale) sum *= (*scale)[i % scale->size()];
    if (bias) sum += (*bias)[i % bias->size()];
    return residual ? sum + (*residual)[i] : sum;
  }

  Values Applied(Values sums) const {
    for (int64_t i = 0; i < sums.size(); ++i) {
      sums[i] = Activated(Argument(sums[i], i));
      for (const TestArithmetic& op : after) sums[i] = op.Applied(sums[i], i);
    }
    return sums;
  }

  double Activated(double x) const {
    const auto clamp = [](double value, double high) {
      return value < 0 ? 0 : value > high ? high : value;
    };
    switch (function) {
      case Function::kNone:
        return x;
      case Function::kRelu:
        return clamp(x, INFINITY);
      case Function::kRelu6:
        return clamp(x, 6);
      case Function::kLeakyRelu:
        return x >= 0 ? x : kSlope * x;
      case Function::kHardSwish:
        return x * clamp(x + 3, 6) / 6;
      case Function::kSigmoid:
        return 1 / (1 + std::exp(-x));
      case Function::kSilu:
        return x / (1 + std::exp(-x));
      case Function::kRint:
        return std::nearbyint(x);
      case Function::kRound:
        return std::isnan(x) ? 0 : std::nearbyint(x);
      case Function::kGelu:
        return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
      default:
        return x * std::erfc(-x * M_SQRT1_2) / 2;
    }
  }

  // Those that are smooth take finite arguments.
  double PulledBack(double x, double dy) const {
    switch (function) {
      case Function::kNone:
        return dy;
      case Function::kRelu:
        return x > 0 ? dy : 0;
      case Function::kRelu6:
        return x > 0 && x < 6 ? dy : 0;
      case Function::kLeakyRelu:
        return x >= 0 ? dy : kSlope * dy;
      case Function::kHardSwish:
        return x <= -3 ? 0 : x >= 3 ? dy : dy * (2 * x + 3) / 6;
      default:
        return dy * (Activated(x + 1e-5) - Activated(x - 1e-5)) / 2e-5;
    }
  }

  static constexpr float kSlope = -1.5;

  std::optional<Values> scale, bias, residual;
  Function function = Function::kNone;
  std::vector<TestArithmetic> before, after;
};

// Runs a call on every instruction set. Its results must be within `tolerance`, relative to their
// size if that is above 1, and then rounded once if images have a narrow `type`.
inline void ExpectResults(Workers& workers, const char* target, TestCall call,
                          const Operands& operands, const Operands& results, double tolerance = 0,
                          ElementType type = kF32) {
  const Narrow narrow(type);
  std::deque<std::vector<uint16_t>> halves;
  std::deque<Shape> shapes;
  std::deque<std::vector<float>> inputs, outputs, expected;
  const auto buffer = [&](const Values& values, std::vector<float>& floats) {
    const Shape& shape = shapes.emplace_back(values.StoredShape());
    if (values.Type(type) == kF32)
      return TypedBuffer{{reinterpret_cast<char*>(floats.data()), shape, sizeof(float)}, kF32};
    std::vector<uint16_t>& bits = halves.emplace_back(floats.size());
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = narrow.Bits(floats[i]);
    return TypedBuffer{{reinterpret_cast<char*>(bits.data()), shape, sizeof bits[0]}, type};
  };
  for (const Values* values : operands) {
    call.operands.push_back(buffer(*values, inputs.emplace_back(values->Stored(NAN, NAN))));
  }
  std::vector<int32_t> sizes;
  if (const auto rank = call.Scalar("ragged")) {
    const Shape& shape = shapes.emplace_back(Shape{operands[0]->shape[0], *rank, 3});
    for (int64_t n = 0; n < shape[0]; ++n)
      sizes.insert(sizes.end(), call.sizes.begin(), call.sizes.end());
    call.operands.push_back(
        {{reinterpret_cast<char*>(sizes.data()), shape, sizeof(int32_t)}, kS32});
  }
  // No sum of the tests comes to this, and adding to it leaves it there.
  constexpr float kUnwritten = 3e30f;
  const Ints stages = call.Array("stages").value_or(Ints());
  const bool clears = std::string(target) == "stages_v3" && stages[1] == Stage::kMaxPoolGradient;
  const float absent = clears ? 0 : kUnwritten;
  for (const Values* values : results) {
    const size_t size = expected.emplace_back(values->Stored(0, absent)).size();
    call.results.push_back(buffer(*values, outputs.emplace_back(size)));
  }
  ForEachIsa([&] {
    const auto narrow_result = [&](size_t i) {
      const auto& [buffer, its_type] = call.results[i];
      return its_type == kF32 ? nullptr : reinterpret_cast<uint16_t*>(buffer.data);
    };
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::fill(outputs[i].begin(), outputs[i].end(), kUnwritten);
      if (uint16_t* bits = narrow_result(i))
        std::fill_n(bits, outputs[i].size(), narrow.Bits(-1000));
    }
    const auto failure = call.Run(target, workers);
    Expect(!failure, failure ? failure->message : "");
    for (size_t result = 0; result < outputs.size(); ++result) {
      float *const got = outputs[result].data(), *const right = expected[result].data();
      const uint16_t* const bits = narrow_result(result);
      for (size_t i = 0, size = outputs[result].size(); i < size; ++i) {
        const double slack = tolerance * std::fmax(std::abs(right[i]), 1);
        if (bits) {
          got[i] = narrow.Value(bits[i]);
          // A narrow result may have anything where it is absent.
          if (right[i] == kUnwritten || (narrow.Rounded(right[i] - slack) <= got[i] &&
                                         got[i] <= narrow.Rounded(right[i] + slack)))
            continue;
        }
        if (got[i] == right[i] || (std::isnan(got[i]) && std::isnan(right[i]))) continue;
        if (std::abs(got[i] - right[i]) < slack) continue;
        Expect(false, target, " gives ", got[i], ", not ", right[i], ", at ", i, " of result ",
               result, ", for ", call.operands[0].buffer.shape, ", type ", type, ", stages ",
               stages);
      }
    }
  });
}

// The same for one stage, whose fields are the call's attributes. It runs in f32, and then, for
// every other one, in a narrow type that holds its images.
inline void ExpectResults(Workers& workers, Stage::Kind kind, TestCall call,
                          const Operands& operands, const Operands& results, double tolerance = 0) {
  const Values& image = *(operands[0]->blocked   ? operands[0]
                          : kind == Stage::kConv ? results[0]
                                                 : operands[1]);
  call.scalars["rank"] = image.Size().size();
  call.arrays.emplace("channels", Shape{image.shape.back(), image.shape.back(), 1});
  const auto run = [&](ElementType type) {
    TestCall typed = call;
    for (const Operands& side : {operands, results}) {
      for (const Values* values : side) typed.arrays["types"].push_back(values->Type(type));
    }
    typed.EndStage(kind);
    ExpectResults(workers, "stages_v3", typed, operands, results, tolerance, type);
  };
  if (operands.size() > 1 && operands[1]->narrows && !operands[1]->blocked) return run(kBf16);
  run(kF32);
  static int turn = 0;
  const ElementType type = ++turn % 4 == 0 ? kF16 : kBf16;
  const auto fits = [&](const Values* values) {
    const auto is_held = [&](double x) { return std::isnan(x) || Narrow(type).Rounded(x) == x; };
    return values->Type(type) == kF32 ||
           std::all_of(values->all.begin(), values->all.end(), is_held);
  };
  if (turn % 2 == 0 && std::all_of(operands.begin(), operands.end(), fits)) run(type);
}

// Small integers keep every sum exact, whatever its order.
inline Values Filled(Values values, Random& random, bool with_non_finite = false) {
  uint64_t state = random.Bits();
  for (double& value : values.all) {
    state = state * 6364136223846793005 + 1;
    value = static_cast<int>(state >> 40) % 5 - 2;
  }
  if (with_non_finite && values.size() && random.OneIn(2)) {
    for (int64_t left = random.Of({1, 1, 3, values.size()}); left > 0; --left) {
      const double kinds[] = {INFINITY, -INFINITY, -INFINITY, NAN};
      values[random.Between(0, values.size() - 1)] = kinds[random.Between(0, 3)];
    }
  }
  return values;
}

inline TestEpilogue RandomEpilogue(const Values& result, Random& random,
                                   bool with_non_finite = false) {
  const Values channels(Shape{result.shape.back()});
  TestEpilogue epilogue;
  if (random.OneIn(2)) epilogue.scale = Filled(channels, random, with_non_finite);
  if (random.OneIn(2)) epilogue.bias = Filled(channels, random, with_non_finite);
  if (random.OneIn(2)) epilogue.residual = Filled(result, random, with_non_finite);
  if (!random.OneIn(3)) epilogue.function = Function(random.Between(1, int(Function::kExactGelu)));
  return epilogue;
}

inline TestEpilogue RandomPostOps(const Values& result, Random& random,
                                  bool with_non_finite = false, bool with_images = true) {
  TestEpilogue epilogue = RandomEpilogue(result, random, with_non_finite);
  if (!with_images) epilogue.residual.reset();
  for (auto* list : {&epilogue.before, &epilogue.after}) {
    for (int64_t left = random.Of({0, 0, 1, 1, 2, 3}); left > 0; --left) {
      const Values shape =
          with_images && random.OneIn(4) ? result : Values(Shape{result.shape.back()});
      list->push_back({PostOp::Kind(random.Between(0, PostOp::kMultiply)), Filled(shape, random)});
    }
  }
  return epilogue;
}

// Calls visit(input pixel, output pixel, tap) over the whole batch, in the order of the taps. The
// input pixel is -1 for a zero.
template <class Visit>
void ForEachTap(const Conv& conv, Visit visit) {
  const int64_t pixels = conv.window.OutPixels(), taps = conv.window.Taps();
  for (int64_t out = 0; out < conv.examples * pixels; ++out) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      int64_t in = 0, pitch = 1, outs_left = out, taps_left = tap;
      bool within = true;
      for (int axis = kAxes - 1; axis >= 0; --axis) {
        const WindowAxis& a = conv.window[axis];
        const int64_t at = outs_left % a.out * a.stride + taps_left % a.taps * a.dilation - a.pad;
        within = within && at % a.spread == 0 && Within(at / a.spread, a.in);
        in += at / a.spread * pitch;
        pitch *= a.in, outs_left /= a.out, taps_left /= a.taps;
      }
      visit(within ? in + outs_left * pitch : -1, out, tap);
    }
  }
}

}  // namespace jb::testing
