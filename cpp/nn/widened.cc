#include "nn/widened.h"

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

}  // namespace jb::nn
