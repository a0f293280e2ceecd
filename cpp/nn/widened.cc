#include "nn/widened.h"

#include <cstring>

namespace jb::nn {

float* Widened::Add(float* image, int64_t count, Number type, bool is_result) {
  Copy& copy = copies_.emplace_back(Copy{std::unique_ptr<float[]>(new float[count + kLanes]),
                                         {Stage::kIdentity, {{{}, 1}, 1, kLanes, kLanes, 1}}});
  float* const wide = StartOfLine(copy.memory.get());
  Stage& stage = copy.conversion;
  stage.conv.window.axes[kWidth] = {count / kLanes, count / kLanes};
  (is_result ? stage.conv.output_type : stage.conv.input_type) = type;
  stage.x = is_result ? wide : image, stage.y = is_result ? image : wide;
  if (!is_result && count > 0) ApplyPostOps(workers_, stage);
  return wide;
}

void Widened::RoundResults() {
  for (auto& [memory, stage] : copies_) {
    const bool is_result = stage.conv.output_type != Number::kF32;
    if (is_result && stage.conv.window.OutPixels() > 0) ApplyPostOps(workers_, stage);
  }
}

void Widened::Unpair(Stage& stage) {
  Conv& conv = stage.conv;
  const int64_t inputs = conv.GroupInputs();
  conv.paired = false, conv.microkernel = FindMicrokernel({Number::kF32, Number::kF32});
  const auto* const pairs = reinterpret_cast<const uint32_t*>(stage.kernel);
  stage.kernel = others_.emplace_back().Room(conv.KernelSize());
  for (int64_t row = 0; row * kLanes < conv.KernelSize(); ++row) {
    const int64_t input = row % inputs, term = row / inputs * CeilDiv(inputs, 2) + input / 2;
    uint32_t bits[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      bits[lane] = pairs[term * kLanes + lane] >> input % 2 * 16 << 16;
    std::memcpy(stage.kernel + row * kLanes, bits, sizeof bits);
  }
  if (!conv.dense_input) return;
  const auto* const halves = reinterpret_cast<const uint16_t*>(stage.x);
  const int64_t count = conv.examples * conv.InputExampleSize();
  stage.x = others_.emplace_back().Room(count), conv.input_type = Number::kF32;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = uint32_t{halves[i]} << 16;
    std::memcpy(stage.x + i, &bits, sizeof bits);
  }
}

void ConvolveWidened(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  Widened widened(workers);
  widened.Unpair(stage);
  // A dense input's product rounds its own sums.
  if (conv.dense_input) return Convolve(workers, stage);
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
