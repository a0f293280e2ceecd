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

void ConvolveWidened(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  const int64_t inputs = conv.GroupInputs(), outputs = conv.examples * conv.OutputExampleSize();
  const auto* const halves = reinterpret_cast<const uint16_t*>(stage.kernel);
  conv.paired = false, conv.microkernel = FindMicrokernel({Number::kF32, Number::kF32});
  std::vector<float> kernel(conv.KernelSize());
  for (size_t i = 0; i < kernel.size(); ++i) {
    const int64_t row = i / kLanes % inputs,
                  term = i / kLanes / inputs * CeilDiv(inputs, 2) + row / 2;
    const uint32_t bits = uint32_t{halves[(term * kLanes + i % kLanes) * 2 + row % 2]} << 16;
    std::memcpy(&kernel[i], &bits, sizeof bits);
  }
  stage.kernel = kernel.data();
  Widened widened(workers);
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
