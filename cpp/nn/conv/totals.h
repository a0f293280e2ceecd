// Keeps long sums from drifting: f32 sums are drained into f64 totals now and then.
#pragma once

#include <cstddef>
#include <vector>

namespace jb::nn {

// It allocates nothing until the first Drain. `for_each_sum(f)`
// calls f(float& sum) for the same sums in the same order each time.
class Totals {
 public:
  bool empty() const { return totals_.empty(); }

  // Adds the sums to the totals, and zeros them.
  template <class ForEachSum>
  void Drain(const ForEachSum& for_each_sum) {
    if (empty()) {
      size_t count = 0;
      for_each_sum([&](float&) { ++count; });
      totals_.resize(count);
    }
    double* total = totals_.data();
    for_each_sum([&](float& sum) {
      *total++ += sum;
      sum = 0;
    });
  }

  // Adds the totals back to the sums.
  template <class ForEachSum>
  void Restore(const ForEachSum& for_each_sum) const {
    const double* total = totals_.data();
    if (!empty()) for_each_sum([&](float& sum) { sum += *total++; });
  }

 private:
  std::vector<double> totals_;
};

}  // namespace jb::nn
