// Run-time sizes: their validation, and the examples of a ragged batch.
#pragma once

#include <cstdint>

#include "base/even_cut.h"
#include "base/parallel.h"
#include "cpu/workload.h"
#include "layout/tensor.h"

namespace jb {

// The sizes operand of a tensor, checked against it.
class Sizes {
 public:
  // `operand` is int32, or null for a tensor without run-time axes. Only a reshape has example
  // axes.
  Sizes(const Tensor& tensor, const Buffer* operand, bool allow_example_axes = false);
  // For two tensors with the same run-time axes.
  Sizes(const Tensor& source, const Buffer* operand, const Tensor& target)
      : Sizes(source, operand) {
    if (operand) Sizes(target, operand);
  }

  // The run-time axes, as numbered in a view.
  const SmallVector<int, kMaxRank>& axes() const { return axes_; }
  // Whether examples differ in their sizes.
  bool ragged() const { return ragged_; }
  // Of all batch indices together.
  int64_t examples() const { return examples_; }

  // `whole` with the sizes that all examples share.
  View Shared(const View& whole) const;
  // One example of `whole`.
  View Example(const View& whole, int64_t example) const;
  // The same for examples of the same sizes, and only for those. `whole` must be small.
  int64_t Key(const View& whole, int64_t example) const;
  int64_t ElementsOfExample(const View& whole, int64_t example) const;

 private:
  const int32_t* values_ = nullptr;
  SmallVector<int, kMaxRank> axes_;
  int example_rank_ = 0;
  int64_t examples_ = 0;
  bool ragged_ = false;
};

// Calls visit(example, workers) for each example. Threads share out the examples, or where those
// are few, the work within each. Each thread has its own copy of `visit`.
template <class Visit>
void ForEachExample(Workers& workers, int64_t examples, int64_t total_bytes, Visit visit) {
  if (examples < ActiveTuning().examples_per_thread * workers.Threads()) {
    for (int64_t example = 0; example < examples; ++example) visit(example, workers);
    return;
  }
  const Workload workload = WorkloadOfMove(workers, examples, total_bytes);
  const EvenCut cut = EvenCut::Into(examples, workload.tasks);
  ParallelFor(workers, workload, [&, visit](int64_t task) mutable {
    for (int64_t i = cut[task].begin; i < cut[task].end; ++i) visit(i, CallingThread());
  });
}

// Calls visit(select, first example, workers) for each ragged example, or once for all that are
// alike. select(view) gives those examples of a view.
template <class Visit>
void ForEachShape(Workers& workers, const Sizes& sizes, int64_t total_bytes, const Visit& visit) {
  if (!sizes.ragged()) {
    return visit([&](const View& view) { return sizes.Shared(view); }, 0, workers);
  }
  ForEachExample(workers, sizes.examples(), total_bytes, [&](int64_t example, Workers& helpers) {
    visit([&](const View& view) { return sizes.Example(view, example); }, example, helpers);
  });
}

// The check target, on int32: quotient = value / divisor, unless a value is out of range or not
// divisible.
void CheckSizes(int64_t kind, int64_t axis, const Buffer& value, const Buffer& low,
                const Buffer& high, const Buffer& divisor, const Buffer& quotient);

}  // namespace jb
