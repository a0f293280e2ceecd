#include "nn/widened.h"

#include <cstring>

#include "cpu/workload.h"

namespace jb::nn {

float* Widened::Room(int64_t count) {
  memory_.push_back(std::unique_ptr<float[]>(new float[count + kLanes]));
  return StartOfLine(memory_.back().get());
}

float* Widened::Add(float* image, int64_t count, Number type, bool is_result) {
  float* const wide = Room(count);
  Stage& stage =
      conversions_.emplace_back(Stage{Stage::kIdentity, {{{}, 1}, 1, kLanes, kLanes, 1}});
  stage.conv.window.axes[kWidth] = {count / kLanes, count / kLanes};
  (is_result ? stage.conv.output_type : stage.conv.input_type) = type;
  stage.x = is_result ? wide : image, stage.y = is_result ? image : wide;
  if (!is_result && count > 0) ApplyPostOps(workers_, stage);
  return wide;
}

void Widened::RoundResults() {
  for (Stage& stage : conversions_) {
    const bool is_result = stage.conv.output_type != Number::kF32;
    if (is_result && stage.conv.window.OutPixels() > 0) ApplyPostOps(workers_, stage);
  }
}

void Widened::Unpair(Stage& stage) {
  Conv& conv = stage.conv;
  const int64_t inputs = conv.GroupInputs();
  conv.paired = false, conv.microkernel = FindMicrokernel({Number::kF32, Number::kF32});
  const int64_t size = conv.KernelSize(), run = inputs * kLanes;
  const float* const pairs = std::exchange(stage.kernel, Room(size));
  ParallelFor(workers_, {ThreadsFor(workers_, size / 4), size / run}, [&](int64_t i) {
    conv.kernels->WidenPairs(pairs + i * CeilDiv(inputs, 2) * kLanes, run, stage.kernel + i * run);
  });
  if (!conv.dense_input) return;
  const auto* const halves = reinterpret_cast<const uint16_t*>(stage.x);
  const int64_t count = conv.examples * conv.InputExampleSize();
  stage.x = Room(count), conv.input_type = Number::kF32;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = uint32_t{halves[i]} << 16;
    std::memcpy(stage.x + i, &bits, sizeof bits);
  }
}

void ConvolveUnpaired(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  Widened widened(workers);
  // A dense layer would take longer to copy its weights than to use them.
  if (conv.window.Taps() == 1 && conv.groups == 1 && conv.PairsFitPatches()) {
    conv.paired = false, conv.stored_type = Number::kBf16, conv.stored_in_pairs = true;
  } else {
    widened.Unpair(stage);
  }
  Convolve(workers, stage);
}

void ConvolveWidened(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  Widened widened(workers);
  widened.Unpair(stage);
  const int64_t outputs = conv.examples * conv.OutputExampleSize();
  stage.x = widened.Add(stage.x, conv.examples * conv.InputExampleSize(), Number::kBf16, false);
  stage.y = widened.Add(stage.y, outputs, Number::kBf16, true);
  for (PostOp& op : stage.post_ops) {
    if (op.operand == PostOp::kImage)
      op.values = widened.Add(op.values, outputs, Number::kBf16, false);
  }
  conv.input_type = conv.output_type = Number::kF32;
  Convolve(workers, stage);
  widened.RoundResults();
}

}  // namespace jb::nn
