// Working memory.
#pragma once

#include <utility>
#include <vector>

#include "nn/image.h"

namespace jb::nn {

// The first, among the next 16 floats.
inline float* StartOfLine(float* floats) {
  return floats + -reinterpret_cast<uintptr_t>(floats) / sizeof(float) % kLanes;
}

// It starts on a cache line, so that no block in it lies in two.
class AlignedFloats {
 public:
  // Both end the use of what they gave before.
  float* Room(int64_t count) {
    floats_.resize(Max(floats_.size(), (Blocks(count) + 1) * kLanes));
    return StartOfLine(floats_.data());
  }
  float* Zeros(int64_t count) {
    floats_.clear();
    return Room(count);
  }

 private:
  std::vector<float> floats_;  // An aligned allocation would take several times as long.
};

// Keeps long sums from drifting: f32 sums are drained into f64 totals now and then.
// `for_each_sum(f)` calls f(float& sum) for the same sums in the same order each time.
class Totals {
 public:
  // Adds the sums to the totals, and zeros them. Only this allocates.
  template <class ForEachSum>
  void Drain(const ForEachSum& for_each_sum) {
    if (totals_.empty()) for_each_sum([&](float&) { totals_.push_back(0); });
    double* total = totals_.data();
    for_each_sum([&](float& sum) { *total++ += std::exchange(sum, 0.f); });
  }

  // Adds the totals back to the sums.
  template <class ForEachSum>
  void Restore(const ForEachSum& for_each_sum) const {
    const double* total = totals_.data();
    if (!totals_.empty()) for_each_sum([&](float& sum) { sum += *total++; });
  }

 private:
  std::vector<double> totals_;
};

}  // namespace jb::nn
