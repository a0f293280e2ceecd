#include "nn/widened.h"

#include "base/even_cut.h"
#include "cpu/number_runs.h"
#include "cpu/workload.h"

namespace jb::nn {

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
    NumberRuns runs = {};
    runs.from = c.from, runs.to = c.to, runs.scaling = Scaling::kNone;
    runs.src = reinterpret_cast<char*>(Advanced(c.source, part.begin, c.from));
    runs.dst = reinterpret_cast<char*>(Advanced(c.target, part.begin, c.to));
    runs.length = part.size(), runs.count = 1;
    kernels.ConvertNumbers(runs);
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
