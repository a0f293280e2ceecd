// That integer layers take their quicker methods. Their values would be right without those, too.
#include "nn/conv/byte_squares.h"
#include "nn/conv/methods.h"
#include "typed_array.h"

namespace jb::testing {
namespace {

Conv IntegerConvOf(WindowAxis axis, int64_t channels = 32) {
  Conv conv{WindowOf({axis, axis}), 1, channels, channels, 1};
  conv.input_type = conv.kernel_type = Number::kS8;
  conv.microkernel = FindMicrokernel({Number::kU8, Number::kS8});
  return conv;
}

void CheckWhoTakesSquares() {
  ForEachIsa([&] {
    Conv conv = IntegerConvOf(Same(56, 3), 128);
    const bool has_dots = ActiveFeatures() & kArmDotProduct;
    Expect(ByteSquares::Suit(conv) != has_dots, "the wrong method for ", conv.microkernel->name);
    Conv small = conv;
    small.window = WindowOf({Same(8, 3), Same(8, 3)}), small.examples = 32;
    Expect(
        ByteSquares::Suit(small, 2) != has_dots && ByteSquares::ExamplesInChunk(small, 2, 1) == 16,
        "small images do not share a chunk");
    conv.inputs = 1828;
    const int64_t usual = ActiveTuning().winograd_percent;
    SetTuning("winograd_percent", 0);
    Expect(!ByteSquares::Suit(conv), "four times a sum could overflow");
    --conv.inputs;
    Expect(ByteSquares::Suit(conv) != has_dots, "four times a sum fits");
    SetTuning("winograd_percent", usual);
  });
}

void CheckRowsOfTaps() {
  for (const int64_t stride : {1, 2}) {
    const Conv conv{WindowOf({Same(32, 3), Same(32, 3, stride)}), 1, 16, 16, 1};
    const PhasedWindow window(conv.window);
    Expect(Sheets(conv, window, 1, 448, 1).HasRowsOfTaps() == (stride == 1),
           "the wrong taps share their loads at a stride of ", stride);
  }
}

// Runs a chain on zeros, and keeps the last product that the first stage's microkernel was given.
class WatchedChain {
 public:
  explicit WatchedChain(std::vector<Stage> stages) : stages_(std::move(stages)) {
    Microkernel row = *stages_[0].conv.microkernel;
    row.MultiplySheets = [](const SheetProduct& product) { seen_ = product; };
    stages_[0].conv.microkernel = &row;
    stages_[0].x = x_.data(), stages_[0].kernel = kernel_.data(), stages_.back().y = y_.data();
    seen_ = {};
    ThreadPool one(1);
    RunChain(one, stages_);
    Expect(seen_.source, "nothing was multiplied");
  }

  SheetProduct::Way way() const { return seen_.way; }
  bool has_small_inputs() const { return seen_.small_inputs; }
  bool ReadsImage() const {
    return uintptr_t(seen_.source) - uintptr_t(x_.data()) < x_.size() * sizeof(float);
  }

  static constexpr int kFloats = 8 * 8 * 32;

 private:
  static inline SheetProduct seen_;
  std::vector<Stage> stages_;
  std::vector<float> x_ = std::vector<float>(kFloats), y_ = x_,
                     kernel_ = std::vector(9 * kFloats, 0.f);
};

PostOp PostOpOf(PostOp::Kind kind, PostOp::Operand operand, float* values) {
  PostOp op = {kind, operand};
  op.values = values;
  return op;
}

void CheckWhoReadsImages() {
  ForEachIsa([&] {
    Stage pointwise = {Stage::kConv, IntegerConvOf({8, 8})},
          wide = {Stage::kConv, IntegerConvOf(Same(8, 3))};
    const Microkernel& row = *pointwise.conv.microkernel;
    Expect(WatchedChain({pointwise}).ReadsImage() == (row.matches_signs && !row.splits_bytes),
           "the wrong choice for signed inputs on ", row.name);
    pointwise.conv.small_inputs = wide.conv.small_inputs = true;
    const WatchedChain small({pointwise});
    Expect(row.vector_lanes < 8 || (small.ReadsImage() && small.has_small_inputs()), row.name,
           " makes no use of small inputs");
    Expect(!WatchedChain({wide}).ReadsImage(), "padding needs a copy");
  });
}

void CheckWhoRoundsAfterResiduals() {
  std::vector<float> residual(WatchedChain::kFloats);
  for (float divisor : {2.f, -2.f}) {
    Stage stage = {Stage::kConv, IntegerConvOf({8, 8})};
    stage.conv.output_type = Number::kS8;
    stage.post_ops.push_back(PostOpOf(PostOp::kAdd, PostOp::kImage, residual.data()));
    stage.post_ops.push_back(PostOpOf(PostOp::kDivide, PostOp::kScalar, &divisor));
    Expect(
        WatchedChain({stage}).way() == (divisor > 0 ? SheetProduct::kRounded : SheetProduct::kHeld),
        "the wrong rounding after a residual, under a divisor of ", divisor);
  }
}

void CheckWhoRoundsBeforePools() {
  const auto rounds_early = [](WindowAxis axis, PostOp op, int additions = 0) {
    const WindowAxis same = {axis.out, axis.out};
    std::vector<Stage> stages = {{Stage::kConv, IntegerConvOf({8, 8})},
                                 {Stage::kMaxPool, {WindowOf({axis, axis}), 1, 32, 32, 32}},
                                 {Stage::kIdentity, {WindowOf({same, same}), 1, 32, 32, 1}}};
    for (int i = 0; i < additions; ++i)
      stages[0].post_ops.push_back(PostOpOf(PostOp::kAdd, PostOp::kScalar, op.values));
    stages[2].post_ops.push_back(op), stages[2].conv.output_type = Number::kS8;
    return WatchedChain(stages).way() != SheetProduct::kStored;
  };
  std::vector<float> twos(WatchedChain::kFloats, 2);
  float negative = -2;
  const PostOp halved = PostOpOf(PostOp::kDivide, PostOp::kScalar, twos.data());
  const WindowAxis usual = Same(8, 3, 2);
  Expect(rounds_early(usual, halved), "a pool takes floats");
  Expect(!rounds_early(usual, PostOpOf(PostOp::kDivide, PostOp::kScalar, &negative)) &&
             !rounds_early(usual, PostOpOf(PostOp::kMultiply, PostOp::kScalar, &negative)),
         "a negative scale turns the order round");
  Expect(!rounds_early(usual, PostOpOf(PostOp::kAdd, PostOp::kImage, twos.data())),
         "a residual has the pool's pixels");
  Expect(!rounds_early(usual, halved, kMostPostOps), "the post-ops do not fit one stage");
  Expect(!rounds_early(MakeWindowAxis(8, 2, 2, 1, 1, 2, 0), halved) &&
             !rounds_early(MakeWindowAxis(8, 2, 2, 1, 1, 0, 2), halved),
         "a window in the padding has no byte to take");
  Expect(!rounds_early(MakeWindowAxis(8, 2, 2, 2, 1, 0, 0), halved), "a window is dilated");
}

const bool kIntegerMethodsAdded = AddSuite("integer_methods", [] {
  CheckWhoTakesSquares(), CheckRowsOfTaps(), CheckWhoReadsImages();
  CheckWhoRoundsAfterResiduals(), CheckWhoRoundsBeforePools();
});

}  // namespace
}  // namespace jb::testing
