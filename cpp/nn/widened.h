// Copies of narrow images in f32, for the stages that take no other type.
#pragma once

#include <memory>
#include <vector>

#include "cpu/number_runs.h"
#include "nn/stage.h"

namespace jb::nn {

// How many examples of this size to copy at a time. Each such run reads all the weights again.
int64_t WidenedExamples(int64_t example_size, int64_t weights);
// A conversion of `count` numbers.
NumberRuns RunOf(Number from, const float* source, Number to, float* target, int64_t count);

class Widened {
 public:
  explicit Widened(Workers& workers) : workers_(workers) {}

  // Gives the copy of an operand, or the room for that of a result.
  float* Add(float* image, int64_t count, Number type, bool is_result);
  // These make a convolution's x, or its y and the images of its post-ops, f32 if they are not.
  void AddInput(Stage& stage);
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

}  // namespace jb::nn
