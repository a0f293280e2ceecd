// A small kernel has too few pieces for the threads, so its gradient is summed for shares of the
// batch apart. They are added in a fixed order, which keeps the result repeatable.
#pragma once

#include <algorithm>
#include <memory>

#include "base/even_cut.h"
#include "cpu/workload.h"

namespace jb::nn {

struct GradientShares {
  GradientShares(int64_t threads, int64_t pieces, int64_t most_shares)
      : threads(threads), pieces(pieces) {
    const int64_t tasks = threads == 1 ? 1 : threads * ActiveTuning().gradient_tasks_per_thread;
    count = Min(CeilDiv(tasks, Max(pieces, 1)), most_shares);
  }

  // Calls sum(piece, share, a kernel to write that piece of). Unless the pieces `cover` the kernel,
  // the rest is zeros.
  template <class Sum>
  void Run(Workers& workers, int64_t size, bool cover, float* dkernel, const Sum& sum) const {
    const std::unique_ptr<float[]> others(new float[(count - 1) * size]);
    if (!cover) {
      std::fill_n(dkernel, size, 0.f);
      std::fill_n(others.get(), (count - 1) * size, 0.f);
    }
    ParallelFor(workers, {threads, count * pieces}, [&](int64_t task) {
      const int64_t share = task / pieces;
      sum(task % pieces, share, share ? &others[(share - 1) * size] : dkernel);
    });
    const EvenCut floats = EvenCut::Into(size, ThreadsFor(workers, (count - 1) * size / 4));
    ParallelFor(workers, {floats.pieces(), floats.pieces()}, [&](int64_t task) {
      const Range own = floats[task];
      for (int64_t share = 0; share + 1 < count; ++share) {
        for (int64_t i = own.begin; i < own.end; ++i) dkernel[i] += others[share * size + i];
      }
    });
  }

  int64_t threads, pieces, count;
};

// Copies sums for consecutive outputs into a row of the kernel.
inline void WriteKernelRow(const float* sums, int64_t count, float* row, int64_t stride) {
  if (stride == 1) return void(std::copy_n(sums, count, row));
  for (int64_t i = 0; i < count; ++i) row[i * stride] = sums[i];
}

}  // namespace jb::nn
