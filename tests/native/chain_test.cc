// Seeded chains against their stages' naive loops, one whole image after another.
#include "ffi/records.h"
#include "nn_oracle.h"

namespace jb::testing {
namespace {

class RandomChain {
 public:
  // With `shuffles` it resembles a ShuffleNet, where the stages after a shuffle absorb it.
  RandomChain(Random& random, bool shuffles)
      : random_(random),
        shuffles_(shuffles),
        non_finite_(random.OneIn(3)),
        type_(ElementType(random.Of({kF32, kF32, kF32, kBf16, kBf16, kF16}))) {}

  void Check(Workers& workers) {
    const int64_t count = random_.Between(2, 4);
    Values x = ImageOf(random_.Between(1, 3), {random_.Between(1, 19), random_.Between(1, 9)},
                       shuffles_ ? 6 * random_.Between(1, 10) : random_.Between(1, 36));
    for (int64_t i = 0; i < count; ++i) {
      auto kind =
          (Stage::Kind)random_.Of({Stage::kConv, Stage::kConv, Stage::kConv, Stage::kMaxPool,
                                   Stage::kSumPool, Stage::kShuffle, Stage::kIdentity});
      if (shuffles_)
        kind = i == 0 || random_.OneIn(8) ? Stage::kShuffle
               : random_.OneIn(6)         ? Stage::kSumPool
                                          : Stage::kConv;
      Conv conv = ConvOf(kind, x);
      if (i == 0) {
        conv.dense_input = kind == Stage::kConv && conv.groups == 1 && conv.inputs < kLanes;
        x.all = operands_.emplace_back(Drawn(InputsOf(conv))).all;
      }
      x = Add(kind, conv, x, i + 1 == count);
    }
    Operands operands;
    for (const Values& operand : operands_) operands.push_back(&operand);
    ExpectResults(workers, "stages_v3", call_, operands, {&x}, 3e-5, type_);
  }

 private:
  Values Drawn(const Values& values) { return Filled(values, random_, non_finite_); }

  Conv ConvOf(Stage::Kind kind, const Values& x) {
    const bool is_depthwise = shuffles_ && kind == Stage::kConv && random_.OneIn(2);
    const bool is_pointwise = kind >= Stage::kShuffle ||
                              (shuffles_ && kind == Stage::kConv && !is_depthwise) ||
                              random_.OneIn(3);
    std::vector<WindowAxis> axes;
    for (const int64_t in : x.Size()) {
      const int64_t taps = random_.Between(1, 4), dilation = random_.Of({1, 1, 2}),
                    low = random_.Between(-1, 4);
      const int64_t high = Max((taps - 1) * dilation + 1 - in - low, -1) + random_.Between(0, 3);
      axes.push_back(is_pointwise ? WindowAxis{in, in}
                                  : MakeWindowAxis(in, taps, random_.Of({1, 1, 2, 3}), dilation, 1,
                                                   low, high));
    }
    const int64_t inputs = x.shape.back();
    const bool is_pool = kind == Stage::kMaxPool || kind == Stage::kSumPool;
    int64_t groups = kind == Stage::kIdentity  ? 1
                     : is_pool || is_depthwise ? inputs
                                               : random_.Of({1, 3, 8, inputs});
    while (inputs % groups != 0) --groups;
    const bool keeps = kind != Stage::kConv || is_depthwise || random_.OneIn(2);
    return {WindowOf(axes), x.shape[0], inputs,
            keeps ? inputs : groups * random_.Between(1, CeilDiv(36, groups)), groups};
  }

  Values Add(Stage::Kind kind, Conv conv, Values x, bool is_last) {
    conv.paired = kind == Stage::kConv && type_ == kBf16 && conv.MayPair() && !random_.OneIn(4);
    if (conv.paired) {
      for (double& value : x.all) value = Narrow(kBf16).Rounded(value);
    }
    const size_t first = operands_.size();
    const Values sums = Sums(kind, conv, x);
    const bool is_bare = kind == Stage::kShuffle && !random_.OneIn(3);
    TestEpilogue epilogue =
        is_bare ? TestEpilogue() : RandomPostOps(sums, random_, non_finite_, is_last);
    if (!is_last && epilogue.function > Function::kRelu6) epilogue.function = Function::kRelu6;
    if (kind == Stage::kIdentity) {
      const Values gates = Drawn(Values(Shape{conv.examples, conv.outputs}));
      epilogue.before.push_back({PostOp::kMultiply, gates, conv.window.OutPixels() * conv.outputs});
    }
    for (const Values* operand : epilogue.After({})) operands_.push_back(*operand);
    TestCall stage = epilogue.ListedOn(CallOf(conv));
    stage.scalars = {{"rank", 2}, {"packed", kind == Stage::kConv}};
    if (!Stage::HasWindow(kind)) stage.arrays.erase("window");
    Shape& types = stage.arrays["types"] = {type_};
    for (size_t i = first; i < operands_.size(); ++i) types.push_back(operands_[i].Type(type_));
    types.push_back(type_);
    stage.EndStage(kind);
    call_.arrays["stages"] = Joined(call_.arrays["stages"], stage.arrays["stages"]);
    return epilogue.Applied(sums);
  }

  Values Sums(Stage::Kind kind, const Conv& conv, const Values& x) {
    Values y = OutputsOf(conv);
    const int64_t inputs = conv.GroupInputs(), channels = conv.outputs;
    const Values weights = Drawn(KernelOf(conv));
    if (kind == Stage::kConv) operands_.push_back(InBlocksOfOutputs(weights));
    if (conv.paired) operands_.back() = InPairs(operands_.back());
    ForEachTap(conv, [&](int64_t from, int64_t to, int64_t tap) {
      const auto input = [&](int64_t channel, double padding) {
        return from < 0 ? padding : x[from * conv.inputs + channel];
      };
      for (int64_t o = 0; o < channels; ++o) {
        double& sum = y[to * channels + o];
        if (kind == Stage::kShuffle) sum = input(o % conv.groups * inputs + o / conv.groups, 0);
        if (kind == Stage::kSumPool || kind == Stage::kIdentity) sum += input(o, 0);
        if (const double next = input(o % conv.inputs, -INFINITY);
            kind == Stage::kMaxPool && (tap == 0 || next > sum || std::isnan(next)))
          sum = next;
        for (int64_t i = 0; kind == Stage::kConv && i < inputs; ++i) {
          sum += input(o / conv.GroupOutputs() * inputs + i, 0) *
                 weights[(tap * inputs + i) * channels + o];
        }
      }
    });
    return y;
  }

  Random& random_;
  const bool shuffles_, non_finite_;
  const ElementType type_;
  TestCall call_;
  std::deque<Values> operands_;
};

void CheckChains() {
  Random random(13);
  ThreadPools pools;
  for (int i = 0; i < ScaledCount(540); ++i) {
    VaryTuning(random);
    if (random.OneIn(2)) SetTuning("strip_floats", random.Between(0, 4000));
    // Many threads then run it in parts.
    if (random.OneIn(3)) SetTuning("thread_operations", 1), SetTuning("shared_block_operations", 0);
    RandomChain(random, i % 4 == 0).Check(pools[random.Bits()]);
  }
}

// The values would be right without it, too.
void CheckAbsorption() {
  const Window still = WindowOf({{8, 8}, {8, 8}});
  const WindowAxis halving = MakeWindowAxis(8, 3, 2, 1, 1, 1, 1);
  Conv depthwise{WindowOf({halving, halving}), 1, 48, 48, 48};
  Conv pointwise{WindowOf({{4, 4}, {4, 4}}), 1, 48, 96, 3};
  depthwise.packed = pointwise.packed = true;
  std::vector<float> kernel(pointwise.KernelSize());
  std::vector<Stage> stages = {{Stage::kShuffle, {still, 1, 48, 48, 3}},
                               {Stage::kConv, depthwise},
                               {Stage::kConv, pointwise}};
  stages[1].kernel = stages[2].kernel = kernel.data();
  const auto weights = AbsorbShuffles(stages);
  Expect(stages.size() == 2 && stages[1].conv.shuffled_groups == 3, "the shuffle is still a stage");
}

void CheckParts() {
  const auto expect = [](int64_t examples, int64_t threads, const char* expected) {
    const Window still = WindowOf({{14, 14}, {14, 14}});
    const WindowAxis sliding = MakeWindowAxis(14, 3, 1, 1, 1, 1, 1);
    const std::vector<Stage> block = {
        {Stage::kConv, {still, examples, 96, 576, 1}},
        {Stage::kConv, {WindowOf({sliding, sliding}), examples, 576, 576, 576}},
        {Stage::kConv, {still, examples, 576, 96, 1}}};
    std::string found;  // The number of stages in strips, or * for one alone.
    for (const ChainPart part : PartsOfChain(block, threads))
      found += part.in_strips ? std::to_string(part.stages.size()) : "*";
    Expect(found == expected, threads, " threads run the parts ", found, ", not ", expected);
  };
  expect(1, 2, "3"), expect(16, 16, "3"), expect(1, 16, "12"), expect(1, 64, "***");
}

Shape RecordOf(Stage::Kind kind, Shape channels, int64_t taps = 1, Shape post_ops = {},
               bool dense = false) {
  TestCall call;
  call.scalars = {{"rank", 2}, {"dense", dense}};
  call.arrays = {{"channels", channels}, {"post_ops", post_ops}};
  if (Stage::HasWindow(kind)) call.arrays["window"] = {taps, 1, 1, 1, 0, 0, taps, 1, 1, 1, 0, 0};
  call.EndStage(kind);
  return call.arrays["stages"];
}

void CheckCuts() {
  const auto expect = [](int64_t length, const std::vector<Shape>& records, int64_t side = 56,
                         bool is_narrow = false) {
    Shape stages;
    for (const Shape& record : records) stages = Joined(stages, record);
    const int64_t found = ChainLength(stages, {side, side}, is_narrow);
    Expect(found == length, found, " stages are chained, not ", length, ", of ", Ints(stages));
  };
  const Shape widen = RecordOf(Stage::kConv, {16, 96, 1}),
              narrow = RecordOf(Stage::kConv, {96, 16, 1});
  const Shape depthwise = RecordOf(Stage::kConv, {96, 96, 96}, 3);
  expect(3, {widen, depthwise, narrow});
  expect(3, {widen, RecordOf(Stage::kSumPool, {96, 96, 96}, 2),
             RecordOf(Stage::kShuffle, {96, 96, 3})});
  // Small images, empty ones, and a window that does not fit.
  for (int64_t side : {7, 0, 2}) expect(1, {widen, depthwise, narrow}, side);
  // Without pairs, narrow images would have to be converted between calls.
  const bool has_pairs = FindMicrokernel({Number::kBf16, Number::kBf16});
  expect(has_pairs ? 1 : 3, {widen, depthwise, narrow}, 7, true);
  expect(2,
         {widen, RecordOf(Stage::kConv, {96, 16, 1}, 1, {PostOp::kAdd, PostOp::kImage, 0}), widen});
  expect(1, {widen, RecordOf(Stage::kLayerNorm, {96, 96, 1}), narrow});
  expect(1, {widen, RecordOf(Stage::kConv, {96, 2, 1})});
  // Winograd's algorithm takes no dense input.
  for (bool dense : {false, true})
    expect(1 + dense, {RecordOf(Stage::kConv, {3, 96, 1}, 3, {}, dense), narrow});
  expect(64, std::vector<Shape>(70, RecordOf(Stage::kIdentity, {16, 16, 1})));
}

const bool kChainsAdded = AddSuite("chains", CheckChains) && AddSuite("parts", CheckParts) &&
                          AddSuite("absorption", CheckAbsorption) && AddSuite("cuts", CheckCuts);

}  // namespace
}  // namespace jb::testing
