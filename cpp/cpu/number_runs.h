// The argument of ConvertNumbers, the one kernel that both moves and networks call.
#pragma once

#include "cpu/kernels.h"

namespace jb {

// From what a kernel reads and writes to what it will soon. It prefetches that, unless both are 0.
struct Lead {
  int64_t src, dst;
};

// Which scale and zero point each number of a run has. With them, an integer result is quantized
// and a floating one dequantized.
enum class Scaling {
  kNone,
  kEachRun,   // One for each run.
  kPeriodic,  // Those of its position in the run, modulo the period.
};
inline constexpr int kScalings = 3;
// A period is at least this long, and its arrays repeat as many of their first values.
inline constexpr int64_t kLeastPeriod = 128;

// For ConvertNumbers: `count` runs of `length` numbers.
struct NumberRuns {
  Number from, to;
  const char* src;
  char* dst;
  int64_t length, count, src_stride, dst_stride;
  Scaling scaling;
  const float *scale, *zero_point, *reciprocal;
  int64_t period;
  Lead lead;
};

}  // namespace jb
