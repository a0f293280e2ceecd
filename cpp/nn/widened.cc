#include "nn/widened.h"

#include "base/even_cut.h"
#include "cpu/workload.h"

namespace jb::nn {

int64_t WidenedExamples(int64_t example_size, int64_t weights) {
  return CeilDiv(Max(ActiveTuning().widened_floats, kWidenedPerWeight * weights), example_size);
}

NumberRuns RunOf(Number from, const float* source, Number to, float* target, int64_t count) {
  NumberRuns runs = {};
  runs.from = from, runs.to = to, runs.scaling = Scaling::kNone;
  runs.src = reinterpret_cast<const char*>(source), runs.dst = reinterpret_cast<char*>(target);
  runs.length = count, runs.count = 1;
  return runs;
}

float* Widened::Room(int64_t count) {
  memory_.push_back(std::unique_ptr<float[]>(new float[count + kLanes]));
  return StartOfLine(memory_.back().get());
}

void Widened::Convert(const Conversion& c) {
  const Kernels& kernels = ActiveKernels();
  const int64_t threads = ThreadsFor(workers_, c.count);
  const EvenCut cut = EvenCut::Into(c.count, TasksFor(threads, kSumTasksPerThread), kLineBytes);
  ParallelFor(workers_, {threads, cut.pieces()}, [&](int64_t task) {
    const Range part = cut[task];
    kernels.ConvertNumbers(RunOf(c.from, Advanced(c.source, part.begin, c.from), c.to,
                                 Advanced(c.target, part.begin, c.to), part.size()));
  });
}

float* Widened::Add(float* image, int64_t count, Number type, bool is_result) {
  float* const wide = Room(count);
  is_result ? roundings_.push_back({Number::kF32, type, wide, image, count})
            : Convert({type, Number::kF32, image, wide, count});
  return wide;
}

void Widened::AddInput(Stage& stage) {
  Conv& conv = stage.conv;
  const Number type = std::exchange(conv.input_type, Number::kF32);
  if (type != Number::kF32)
    stage.x = Add(stage.x, conv.examples * conv.InputExampleSize(), type, false);
}

void Widened::AddResult(Stage& stage) {
  const Number type = std::exchange(stage.conv.output_type, Number::kF32);
  if (type == Number::kF32) return;
  const int64_t count = stage.conv.examples * stage.conv.OutputExampleSize();
  stage.y = Add(stage.y, count, type, true);
  for (PostOp& op : stage.post_ops) {
    if (op.operand == PostOp::kImage) op.values = Add(op.values, count, type, false);
  }
}

void Widened::RoundResults() {
  for (const Conversion& rounding : roundings_) Convert(rounding);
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
}

}  // namespace jb::nn
