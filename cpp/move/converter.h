// Converts every slot of a view into another that is laid out alike.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"
#include "layout/tensor.h"
#include "move/kernels/arguments.h"

namespace jb {

// Scales and zero points that broadcast over a view.
struct Scales {
  const float *scale = nullptr, *zero_point = nullptr;  // Null for a plain cast.
  int64_t count = 0;
  SmallVector<int64_t, kMaxRank + 2> steps;  // For each axis.
};

// Each thread needs its own.
class Converter {
 public:
  Converter(Number from, Number to, const Scales& scales) : scales_(scales) {
    runs_.from = from;
    runs_.to = to;
  }

  // The views have the same digits, but for their strides.
  void Plan(const View& source, const View& target, Lead lead);
  // For views like the planned ones. The first slot has the scale `first`.
  void Run(const View& source, const View& target, int64_t first) {
    Visit(loops_.size(), source.data, target.data, first);
  }

 private:
  struct Loop {
    int64_t extent, src_stride, dst_stride, scale_step;
  };

  void ChooseRuns();
  void Visit(int depth, const char* src, char* dst, int64_t first);
  void TakeScales(int64_t first);

  const Kernels& kernels_ = ActiveKernels();
  const Scales& scales_;
  SmallVector<Loop, kMaxRank + kMaxBlocks + 4> loops_;  // Innermost first.
  NumberRuns runs_ = {};
  // For each scale that a kernel call takes, its distance from the first. Then their values.
  std::vector<int64_t> offsets_;
  std::vector<CacheLine> tables_;  // Aligned, since a load from two lines takes twice as long.
  int64_t taken_;
};

}  // namespace jb
