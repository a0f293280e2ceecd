#include "nn/widened.h"

#include "cpu/number_runs.h"
#include "cpu/workload.h"

namespace jb::nn {

int64_t WidenedExamples(int64_t example_size, int64_t weights) {
  return CeilDiv(Max(ActiveTuning().widened_floats, kWidenedPerWeight * weights), example_size);
}

namespace {

NumberRuns RunOf(Number from, const float* source, Number to, float* target, int64_t count) {
  NumberRuns runs = {};
  runs.from = from, runs.to = to, runs.scaling = Scaling::kNone;
  runs.src = reinterpret_cast<const char*>(source), runs.dst = reinterpret_cast<char*>(target);
  runs.length = count, runs.count = 1;
  return runs;
}

}  // namespace

EvenCut RunsOfExamples(const Conv& conv) {
  const int64_t size = conv.InputExampleSize() + conv.OutputExampleSize();
  return EvenCut::AtMost(conv.examples, WidenedExamples(size, conv.KernelSize()));
}

Stage ExamplesOf(Stage stage, Range examples) {
  Conv& conv = stage.conv;
  const int64_t result = conv.OutputAt(examples.begin, 0);
  stage.x = Advanced(stage.x, conv.InputAt(examples.begin, 0), conv.input_type);
  stage.y = Advanced(stage.y, result, conv.output_type);
  stage.dy = Advanced(stage.dy, result, conv.output_type);
  for (PostOp& op : stage.post_ops) {
    if (op.operand == PostOp::kImage) op.values = Advanced(op.values, result, conv.output_type);
  }
  conv.examples = examples.size();
  return stage;
}

void WidenRuns(const Kernels& kernels, const float* source, Number type, int64_t count,
               float* target, int64_t runs, int64_t source_step, int64_t target_step) {
  NumberRuns all = RunOf(type, source, Number::kF32, target, count);
  all.count = runs;
  all.src_stride = source_step * WidthOf(type), all.dst_stride = target_step * sizeof(float);
  kernels.ConvertNumbers(all);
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

void Widened::AddGradient(Stage& stage) {
  Conv& conv = stage.conv;
  stage.dy = Add(stage.dy, conv.examples * conv.OutputExampleSize(),
                 std::exchange(conv.output_type, Number::kF32), false);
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
