// One row of a resized image, for one block of channels.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

// Sums weights[i] times the vector at base + offsets[i] * unit.
template <Number kType = Number::kF32>
JB_INLINE Floats WeightedSum(const float* base, const int64_t* offsets, int64_t unit,
                             const float* weights, int64_t count) {
  const auto sum_from = [&](int64_t first) JB_INLINE_LAMBDA {
    Floats sum = -Floats{};
    for (int64_t i = first; i < Min(count, first + kResampledTerms); ++i)
      sum += weights[i] * LoadFloats<kType>(base, offsets[i] * unit);
    return sum;
  };
  if (__builtin_expect(count <= kResampledTerms, true)) return count ? sum_from(0) : Floats{};
  double totals[kVectorFloats] = {};
  for (int64_t first = 0; first < count; first += kResampledTerms) {
    Floats sum = sum_from(first);
    Drain(sum, totals);
  }
  return Rounded(totals);
}

template <Number kType>
JB_INLINE void ResampleNumbers(const ResampledRow row, const Epilogue& epilogue, float* target) {
  const float* line = row.mixed;
  if (kType == Number::kF32 && row.line_count == 1 && *row.line_weights == 1) {
    line = row.source + *row.lines;
  } else {
    for (int64_t at = 0; at < row.source_width * kLanes; at += kVectorFloats) {
      Store(row.mixed + at, WeightedSum<kType>(Advanced(row.source, at, kType), row.lines, 1,
                                               row.line_weights, row.line_count));
    }
  }
  const bool has_bf16 = epilogue.has_bf16;
  for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
    const Finisher finish(epilogue, lane);
    const Mask channels = FirstFloats(row.lanes - lane);
    for (int64_t col = 0, at = lane; col < row.width; ++col, at += kLanes) {
      const int64_t first = row.cols.starts[col];
      const Floats sum = WeightedSum(line + lane, row.cols.sources + first, kLanes,
                                     row.cols.weights + first, row.cols.starts[col + 1] - first);
      Prefetch(Advanced(target, at, kType), kLeadFloats);
      StoreFloats<kType>(target, at, Keep(channels, finish(sum, at)), has_bf16);
    }
  }
  FinishPixels(epilogue, {0, 0, row.width, row.lanes}, target);
}

}  // namespace

void ResampleRow(const ResampledRow& row, const Epilogue& epilogue, float* target) {
  WithFloatType(epilogue.type,
                [&](auto type) { ResampleNumbers<type.value>(row, epilogue, target); });
}

}  // namespace jb::JB_ISA
