// What the handlers of network operations share. Each names its buffers' shapes, and then runs
// every problem.
#pragma once

#include <functional>

#include "base/small_vector.h"
#include "ffi/call.h"
#include "nn/window.h"

namespace jb {

// An image has axes for its examples, its blocks and its lanes, beside the spatial ones.
inline constexpr int kOtherImageAxes = 3;
using OwnShape = SmallVector<int64_t, nn::kAxes + kOtherImageAxes>;

// An extent counted from the last, which is 1.
int64_t FromEnd(Ints shape, int64_t position);
// Attributes hold a float as its bits.
float FloatOfBits(int64_t bits);

// One array for each problem, or none at all.
struct Arrays {
  float* operator[](int64_t problem) const { return data + problem * size; }

  float* data = nullptr;
  int64_t size = 0;
};

// The independent problems of a call: the axes of its first operand before the image's.
class Problems {
 public:
  Problems(Call& call, int spatial_axes);

  Call& call() const { return call_; }
  int64_t examples() const { return examples_; }

  Arrays Operand(const char* name, const OwnShape& own);
  Arrays Result(const char* name, const OwnShape& own);

  // Accepts the call, and calls solve(workers, problem) for each problem.
  void Run(const std::function<void(Workers&, int64_t)>& solve) const;

 private:
  Arrays Shaped(const char* name, const Buffer& buffer, const OwnShape& own);

  Call& call_;
  const int64_t examples_;
  const Ints batch_;
  double floats_ = 0;  // Of one problem's buffers.
};

// A call's attribute `epilogue` and the operands that it names.
class Epilogues {
 public:
  // For calls of version 1, which have a fixed set of operands and at most an `activation`.
  struct Fixed {
    bool scale, bias, activation;
  };

  Epilogues(Problems& problems, const OwnShape& result, int64_t channels,
            std::optional<Fixed> fixed = {});
  // With the attribute's five entries from elsewhere.
  Epilogues(Problems& problems, const OwnShape& result, int64_t channels, Ints given);

  bool empty() const { return empty_; }
  bool has_residual() const { return has_residual_; }
  nn::Epilogue operator[](int64_t i) const {
    return {scale_[i], bias_[i], residual_[i], activation_};
  }

 private:
  void Take(Problems& problems, const OwnShape& result, int64_t channels, Ints given);

  nn::Activation activation_;
  Arrays scale_, bias_, residual_;
  bool empty_, has_residual_;
};

// `fixed`, if the call is of version 1.
std::optional<Epilogues::Fixed> InVersion1(const Call& call, Epilogues::Fixed fixed);

}  // namespace jb
