// Seeded convolutions of 8-bit integers against naive loops: sums bit for bit, and their post-ops.
#include "nn/stage.h"
#include "typed_array.h"

namespace jb::testing {
namespace {

double LowestOf(ElementType type) { return type == kS8 ? -128 : 0; }

// One convolution, or a chain of them. Every scale is a power of two, so no float is rounded.
class RandomIntegers {
 public:
  explicit RandomIntegers(Random& random) : random_(random) {}

  void Check(Workers& workers, int stages) {
    const int64_t rank = stages > 1 ? 2 : random_.Of({1, 2, 2, 3});
    Shape size;
    for (int64_t i = rank; i > 0; --i)
      size.push_back(random_.Between(1, i > 1 ? 7 : 70 / rank / rank));
    ElementType type = AnyByte();
    Values x =
        ImageOf(random_.Of({1, 1, 2, 2, 3, 7}), size, random_.Of({1, 3, 16, 18, 24, 30, 36}));
    // As after a relu, or with one large input, which comes late.
    // Some problems have all that a convolution needs to read such inputs in place.
    is_plain_ = random_.OneIn(6);
    const bool is_small = is_plain_ || random_.OneIn(4);
    for (double& value : x.all) value = is_small ? random_.Of({0, 1, 90, 127}) : Drawn(type);
    if (!is_plain_ && random_.OneIn(2)) x.all.back() = type == kS8 ? -128 : 255;
    for (int left = stages; left > 0; --left) {
      const Conv conv = ConvOf(x, stages > 1);
      if (conv.dense_input) x.shape.insert(x.shape.begin() + 1, 1), x.blocked = false;
      if (left == stages) operands_.emplace_back(x, type, 77);
      const bool pools = stages > 1 && random_.OneIn(2);
      const ElementType result = pools      ? kF32
                                 : left > 1 ? AnyByte()
                                            : ElementType(random_.Of({kS32, kS32, kF32, kS8, kU8}));
      x = Add(conv, x, std::exchange(type, result), result, left == 1 && !pools);
      if (pools) x = AddRounding(AddMaxPool(x), type = AnyByte());
    }
    TypedArray expected(x, type, 0), found = expected;
    for (TypedArray& operand : operands_) call_.operands.push_back(operand.Buffer());
    call_.results = {found.Buffer()};
    const bool in_place = type == kF32 && image_ > 0 && !random_.OneIn(4);
    if (in_place) call_.operands[image_] = found.Buffer();
    ForEachIsa([&] {
      std::fill(found.bytes.begin(), found.bytes.end(), 0x55);
      if (in_place)
        std::copy_n(operands_[image_].bytes.begin(), found.bytes.size(), found.bytes.begin());
      const auto failure = call_.Run("stages_v3", workers);
      Expect(!failure, failure ? failure->message : "");
      for (size_t i = 0; i < found.bytes.size(); i += type == kF32 ? 4 : 1) {
        const auto number = [&](const TypedArray& side) {
          return type == kF32 ? *reinterpret_cast<const float*>(&side.bytes[i]) : side.bytes[i];
        };
        if (number(found) == number(expected)) continue;
        Expect(false, FindMicrokernel({Number::kU8, Number::kS8})->name, " gives ", number(found),
               ", not ", number(expected), ", at byte ", i, " for ", Ints(operands_[0].shape),
               ", stages ", Ints(call_.arrays["stages"]));
      }
    });
  }

 private:
  ElementType AnyByte() { return random_.OneIn(3) ? kU8 : kS8; }
  double Drawn(ElementType type) {
    return LowestOf(type) + random_.Of({0, 255, random_.Between(0, 255)});
  }

  Conv ConvOf(const Values& x, bool is_chained) {
    const bool spreads = !is_chained && random_.OneIn(4);
    const bool is_pointwise = is_plain_ || random_.OneIn(5);
    const bool has_squares = !is_chained && !is_plain_ && random_.OneIn(3);
    std::vector<WindowAxis> axes;
    for (const int64_t in : x.Size()) {
      const int64_t taps = random_.Of({1, 2, 3, 3, 3, 3, x.Size().size() < 3 ? 5 : 1});
      const int64_t dilation = random_.Of({1, 1, 1, 2, 5}), low = random_.Between(-1, 3);
      const int64_t spread = spreads ? random_.Between(1, 3) : 1;
      const int64_t high =
          Max((taps - 1) * dilation - (in - 1) * spread - low, -1) + random_.Between(0, 2);
      axes.push_back(is_pointwise ? WindowAxis{in, in}
                                  : MakeWindowAxis(in, taps, random_.Of({1, 1, 1, 2, 3}), dilation,
                                                   spread, low, high));
    }
    for (size_t i = Max(axes.size(), 2) - 2; has_squares && i < axes.size(); ++i) {
      const int64_t low = random_.Between(-1, 3), in = axes[i].in;
      axes[i] = MakeWindowAxis(in, 3, 1, 1, 1, low, Max(3 - in - low, -1) + random_.Between(0, 2));
    }
    const int64_t inputs = x.shape.back();
    int64_t groups = has_squares || is_plain_ ? 1 : random_.Of({1, 1, 2, 3, 8, inputs});
    while (inputs % groups != 0) --groups;
    const bool keeps = groups == inputs && !random_.OneIn(4);
    Conv conv{WindowOf(axes), x.shape[0], inputs,
              keeps ? inputs : groups * random_.Between(1, CeilDiv(60, groups)), groups};
    conv.packed = true;
    conv.dense_input =
        operands_.empty() && groups == 1 && 1 < inputs && inputs < kLanes && !spreads;
    return conv;
  }

  // As docs/format.md has it.
  static TypedArray Packed(const Conv& conv, const Values& kernel, ElementType type) {
    const int64_t taps = conv.window.Taps(), inputs = conv.GroupInputs();
    const auto first = [&](int64_t o) { return o / conv.GroupOutputs() * inputs; };
    const auto shift = [&](int64_t o) { return first(o) - first(o / kLanes * kLanes) / 4 * 4; };
    const bool is_stencil =
        conv.IsDepthwise() && conv.groups > 1 && conv.window.AllOnes(&WindowAxis::spread);
    int64_t rows = 0;
    for (int64_t o = 0; o < conv.outputs; ++o) rows = Max(rows, shift(o) + inputs);
    const int64_t terms = CeilDiv(is_stencil ? taps : rows, 4);
    const Shape shape =
        Joined(Joined({Blocks(conv.outputs)},
                      is_stencil ? Shape{} : Extents(conv.window, &WindowAxis::taps)),
               {terms, kLanes, 4});
    std::vector<double> packed(Product(shape));
    for (int64_t i = 0; i < kernel.size(); ++i) {
      const int64_t o = i % conv.outputs, tap = i / conv.outputs / inputs;
      const int64_t row = is_stencil ? tap : shift(o) + i / conv.outputs % inputs;
      const int64_t term = (is_stencil ? o / kLanes : o / kLanes * taps + tap) * terms + row / 4;
      packed[(term * kLanes + o % kLanes) * 4 + row % 4] = kernel[i];
    }
    return {shape, type, packed};
  }

  Values Add(const Conv& conv, const Values& x, ElementType type, ElementType result,
             bool is_last) {
    const size_t first = operands_.size();
    const ElementType kernel_type = is_plain_ ? kS8 : AnyByte();
    Values kernel = KernelOf(conv), y = OutputsOf(conv);
    for (double& weight : kernel.all) weight = Drawn(kernel_type);
    operands_.push_back(Packed(conv, kernel, kernel_type));
    const int64_t which = is_plain_ ? 0 : random_.Of({0, 0, 1, 2}), inputs = conv.GroupInputs();
    std::vector<double> zero_points(which == 2 ? conv.examples : 1);
    for (double& value : zero_points) value = which ? Drawn(type) : 0;
    if (which) operands_.emplace_back(Shape(which - 1, conv.examples), type, zero_points);
    ForEachTap(conv, [&](int64_t from, int64_t to, int64_t tap) {
      const double zero_point = zero_points[to / conv.window.OutPixels() % zero_points.size()];
      for (int64_t o = 0; from >= 0 && o < conv.outputs; ++o) {
        for (int64_t i = 0; i < inputs; ++i) {
          y[to * conv.outputs + o] +=
              (x[from * conv.inputs + o / conv.GroupOutputs() * inputs + i] - zero_point) *
              kernel[(tap * inputs + i) * conv.outputs + o];
        }
      }
    });
    TestCall stage = CallOf(conv);
    stage.scalars = {{"rank", conv.window.rank}, {"packed", 1}, {"zero_point", which}};
    const auto [least, most] = std::minmax_element(x.all.begin(), x.all.end());
    stage.scalars["small_inputs"] =
        !which && *least >= 0 && *most <= 127 && (is_plain_ || random_.OneIn(2));
    if (result != kS32) stage.arrays["post_ops"] = Finish(y, result, true, is_last);
    End(stage, Stage::kConv, first, type, result);
    return y;
  }

  Values AddMaxPool(const Values& x) {
    std::vector<WindowAxis> axes;
    for (const int64_t in : x.Size()) {
      const int64_t taps = random_.Between(1, 3), dilation = random_.OneIn(12) ? 2 : 1;
      const int64_t low = random_.Between(-1, taps - !random_.OneIn(12));
      const int64_t high =
          Max((taps - 1) * dilation + 1 - in - low, random_.Between(-1, taps - !random_.OneIn(12)));
      axes.push_back(MakeWindowAxis(in, taps, random_.Between(1, 3), dilation, 1, low, high));
    }
    const int64_t channels = x.shape.back();
    const Conv conv{WindowOf(axes), x.shape[0], channels, channels, channels};
    Values y = OutputsOf(conv);
    std::fill(y.all.begin(), y.all.end(), -INFINITY);
    ForEachTap(conv, [&](int64_t from, int64_t to, int64_t) {
      for (int64_t o = 0; from >= 0 && o < channels; ++o)
        y[to * channels + o] = std::max(y[to * channels + o], x[from * channels + o]);
    });
    TestCall stage = CallOf(conv);
    stage.scalars = {{"rank", 2}};
    const size_t first = operands_.size();
    if (random_.OneIn(3)) {
      operands_.emplace_back(Shape{channels}, kF32, std::vector(channels, 7.));
      stage.arrays["post_ops"] = {PostOp::kAdd, PostOp::kVector, 0};
      for (double& value : y.all) value = float(value + 7);
    }
    End(stage, Stage::kMaxPool, first, kF32, kF32);
    return y;
  }

  Values AddRounding(Values y, ElementType result) {
    const size_t first = operands_.size();
    TestCall stage;
    stage.scalars = {{"rank", 2}};
    stage.arrays["channels"] = {y.shape.back(), y.shape.back(), 1};
    stage.arrays["post_ops"] = Finish(y, result, random_.OneIn(6), false);
    End(stage, Stage::kIdentity, first, kF32, result);
    return y;
  }

  // Its operands after the image start at `first`.
  void End(TestCall& stage, Stage::Kind kind, size_t first, ElementType type, ElementType result) {
    Shape& types = stage.arrays["types"] = {type};
    for (size_t i = first; i < operands_.size(); ++i) types.push_back(operands_[i].type);
    types.push_back(result);
    stage.EndStage(kind);
    call_.arrays["stages"] = Joined(call_.arrays["stages"], stage.arrays["stages"]);
  }

  // Applies some post-ops, and returns their fields. Each step is rounded to f32.
  Shape Finish(Values& y, ElementType type, bool scales, bool takes_images) {
    Shape fields;
    const int64_t examples = y.shape[0], channels = y.shape.back();
    const auto change = [&](const auto& changed) {
      for (int64_t i = 0; i < y.size(); ++i) y[i] = float(changed(float(y[i]), i));
    };
    const auto apply = [&](PostOp::Kind kind, int64_t operand, std::initializer_list<int64_t> of,
                           double unit = 1) {
      const Shape shapes[] = {
          {channels}, y.shape, {examples, channels}, Joined({examples}, y.Size()), {}};
      Values other(shapes[operand], operand == PostOp::kImage);
      for (double& value : other.all) value = random_.Of(of) * unit;
      if (operand == PostOp::kImage) image_ = operands_.size();
      for (const double odd : {NAN, INFINITY, -INFINITY, 0x1p40f}) {
        if (operand == PostOp::kImage && type != kF32)
          other[random_.Between(0, other.size() - 1)] = odd;
      }
      operands_.emplace_back(other, kF32, NAN);
      fields.insert(fields.end(), {kind, operand, 0});
      change([&](double value, int64_t i) {
        const double b = other[operand == PostOp::kPerPixel ? i / channels
                               : operand == PostOp::kPerExample
                                   ? i / (y.size() / examples) * channels + i % channels
                                   : i % other.size()];
        return kind == PostOp::kAdd ? value + b : kind == PostOp::kDivide ? value / b : value * b;
      });
    };
    const auto activate = [&](Function function) {
      fields.insert(fields.end(),
                    {PostOp::kActivate, int64_t(function), BitsOf(TestEpilogue::kSlope)});
      TestEpilogue epilogue;
      epilogue.function = function;
      change([&](double value, int64_t) { return epilogue.Activated(value); });
    };
    const auto small = [&] {
      return random_.Of({PostOp::kVector, PostOp::kScalar, PostOp::kPerExample});
    };
    if (scales) {
      const bool by_pixel = takes_images && random_.OneIn(5);
      apply(PostOp::kMultiply, by_pixel ? int64_t{PostOp::kPerPixel} : small(), {1, 2}, 0x1p-6);
      if (!random_.OneIn(4)) apply(PostOp::kMultiply, PostOp::kVector, {1, 2, -1}, 0x1p-5);
      if (random_.OneIn(2)) apply(PostOp::kAdd, PostOp::kVector, {-9, 0, 3}, 0.5);
      if (takes_images && random_.OneIn(2)) apply(PostOp::kAdd, PostOp::kImage, {-20, 1, 7});
      if (!random_.OneIn(3)) activate(Function(random_.Between(1, int(Function::kLeakyRelu))));
    }
    if (takes_images && random_.OneIn(4)) apply(PostOp::kAdd, PostOp::kImage, {-5, 2, 11});
    if (type == kF32) return fields;
    if (!random_.OneIn(4))
      apply(PostOp::kDivide, small(), {1, 2, 8}, random_.OneIn(8) ? -0.5 : 0.5);
    if (random_.OneIn(3)) activate(random_.OneIn(2) ? Function::kRound : Function::kRint);
    if (random_.OneIn(2)) apply(PostOp::kAdd, small(), {-128, -3, 0, 100});
    double low = LowestOf(type), high = low + 255;
    if (random_.OneIn(3)) {
      low = random_.Between(low, 0), high = random_.Between(0, high);
      fields.insert(fields.end(), {PostOp::kClip, int64_t(low), int64_t(high)});
    }
    change([&](double value, int64_t) {
      return value == value ? std::clamp(std::nearbyint(value), low, high) : 0;
    });
    return fields;
  }

  Random& random_;
  bool is_plain_;
  TestCall call_;
  std::deque<TypedArray> operands_;
  size_t image_ = 0;  // The last operand that is a post-op's image, if any is.
};

const bool kIntegersAdded = AddSuite("integers", [] {
  Random random(23);
  ThreadPools pools;
  for (int i = 0; i < ScaledCount(600); ++i) {
    VaryTuning(random);
    SetTuning("winograd_percent", random.Of({0, 0, 0, 105}));
    RandomIntegers(random).Check(pools[random.Bits()], i % 4 == 0 ? 2 : 1);
  }
});

}  // namespace
}  // namespace jb::testing
