// Copies of narrow images in f32, for the stages that take no other type.
#pragma once

#include <memory>
#include <vector>

#include "nn/stage.h"

namespace jb::nn {

class Widened {
 public:
  explicit Widened(Workers& workers) : workers_(workers) {}

  // Gives the copy of an operand, or the room for that of a result.
  float* Add(float* image, int64_t count, Number type, bool is_result);
  void RoundResults();
  // Makes a convolution of pairs one in f32, with copies of its kernel and of a dense input.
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

// For a CPU that cannot multiply pairs. The images are in f32 already, unless the input is dense.
void ConvolveUnpaired(Workers& workers, Stage& stage);
// Runs a convolution of pairs in f32, which can mend what is not finite.
void ConvolveWidened(Workers& workers, Stage& stage);

}  // namespace jb::nn
