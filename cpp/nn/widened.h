// Copies of narrow images in f32, for the methods that take no other type.
#pragma once

#include <memory>
#include <vector>

#include "base/even_cut.h"
#include "nn/stage.h"

namespace jb::nn {

// How many examples of this size to copy at a time. Each such run reads all the weights again.
int64_t WidenedExamples(int64_t example_size, int64_t weights);
EvenCut RunsOfExamples(const Conv& conv);
// The same convolution of only these examples.
Stage ExamplesOf(Stage stage, Range examples);

// Copies `runs` of `count` numbers to f32, on this thread. The steps lie between the runs.
void WidenRuns(const Kernels& kernels, const float* source, Number type, int64_t count,
               float* target, int64_t runs = 1, int64_t source_step = 0, int64_t target_step = 0);

class Widened {
 public:
  explicit Widened(Workers& workers) : workers_(workers) {}

  // Gives the copy of an operand, or the room for that of a result.
  float* Add(float* image, int64_t count, Number type, bool is_result);
  // These make a convolution's x, its dy, or its y and the images of its post-ops, f32.
  void AddInput(Stage& stage);
  void AddGradient(Stage& stage);
  void AddResult(Stage& stage);
  void RoundResults();
  // Makes a convolution of pairs one in f32, with a copy of its kernel.
  void Unpair(Stage& stage);

 private:
  struct Conversion {
    Number from, to;
    float *source, *target;
    int64_t count;
  };

  float* Room(int64_t count);
  void Convert(const Conversion& conversion);

  Workers& workers_;
  std::vector<std::unique_ptr<float[]>> memory_;
  std::vector<Conversion> roundings_;
};

// Calls run(a convolution of some of the examples). The images that are asked for are f32 in it.
template <class Run>
void WithCopies(Workers& workers, Stage& stage, bool of_input, bool of_result, const Run& run) {
  of_input &= stage.conv.input_type != Number::kF32;
  of_result &= stage.conv.output_type != Number::kF32;
  if (!of_input && !of_result) return run(stage);
  for (const Range examples : RunsOfExamples(stage.conv)) {
    Stage some = ExamplesOf(stage, examples);
    Widened widened(workers);
    if (of_input) widened.AddInput(some);
    if (of_result) widened.AddResult(some);
    run(some);
    widened.RoundResults();
  }
}

}  // namespace jb::nn
