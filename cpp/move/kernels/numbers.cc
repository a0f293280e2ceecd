// Converts runs of numbers to another type.
#include <utility>

#include "move/kernels/runs.h"
#include "simd/convert.h"

namespace jb::JB_ISA {
namespace {

template <Number kFrom, Number kTo, bool kScaled>
JB_INLINE void ConvertVector(char* dst, const char* src, Floats scale, Floats zero_point) {
  Floats value = LoadNumbers<kFrom>(src);
  const Floats low = Splat(kTo == Number::kS8 ? -128 : 0), high = low + 255;
  if constexpr (kScaled && IsInteger(kTo)) {
    // Adding this rounds to even, and leaves the integer in the low bits.
    constexpr float kRounder = 0x1.8p23f;
    value /= scale;
    value = Clamped(Keep(value == value, value), low - zero_point, high - zero_point);
    return StoreNarrowed<uint8_t>(dst, (Words)(value + kRounder) + (Words)(zero_point + kRounder));
  } else if constexpr (kScaled) {
    value = (value - zero_point) * scale;
  } else if constexpr (IsInteger(kTo) && !IsInteger(kFrom)) {
    value = Clamped(Keep(value == value, value), low, high);
  }
  StoreNumbers<kTo>(dst, value);
}

// Runs are a vector long at least. The last vector of each overlaps the one before.
template <Number kFrom, Number kTo, Scaling kScaling>
void ConvertRuns(const NumberRuns runs, Prefetcher& outer) {
  constexpr int kFromBytes = WidthOf(kFrom), kToBytes = WidthOf(kTo), kStep = kVectorFloats;
  const int64_t last = runs.length - kStep, period = runs.period;
  const int64_t last_phase = kScaling == Scaling::kPeriodic ? last % period : 0;
  Prefetcher prefetcher = outer;
  for (int64_t run = 0; run < runs.count; ++run) {
    const char* src = runs.src + run * runs.src_stride;
    char* dst = runs.dst + run * runs.dst_stride;
    Floats scale = {}, zero_point = {};
    if constexpr (kScaling == Scaling::kEachRun) {
      scale = Splat(runs.scale[run]);
      zero_point = Splat(runs.zero_point[run]);
    }
    for (int64_t at = 0, phase = 0; at < runs.length;) {
      if (at > last) at = last, phase = last_phase;
      const int64_t end = Min(at + kPaceBytes / sizeof(float), last + 1);
      prefetcher.Written((end - at) * sizeof(float));
      do {
        if constexpr (kScaling == Scaling::kPeriodic) {
          scale = Load(runs.scale + phase);
          zero_point = Load(runs.zero_point + phase);
          phase += phase + kStep < period ? kStep : kStep - period;
        }
        ConvertVector<kFrom, kTo, kScaling != Scaling::kNone>(
            dst + at * kToBytes, src + at * kFromBytes, scale, zero_point);
      } while ((at += kStep) < end);
    }
  }
  outer = prefetcher;
}

using NumberKernel = void(NumberRuns, Prefetcher&);

template <int... kIndex>
NumberKernel* KernelOf(const NumberRuns& runs, std::integer_sequence<int, kIndex...>) {
  static constexpr NumberKernel* kKernels[] = {
      ConvertRuns<Number(kIndex / kScalings / kNumbers), Number(kIndex / kScalings % kNumbers),
                  Scaling(kIndex % kScalings)>...};
  return kKernels[(int(runs.from) * kNumbers + int(runs.to)) * kScalings + int(runs.scaling)];
}

}  // namespace

void ConvertNumbers(const NumberRuns& runs, Lookahead& lookahead) {
  NumberKernel* const kernel =
      KernelOf(runs, std::make_integer_sequence<int, kNumbers * kNumbers * kScalings>());
  Prefetcher prefetcher(lookahead);
  if (runs.length >= kVectorFloats) return kernel(runs, prefetcher);
  char from[kVectorBytes] = {}, to[kVectorBytes];
  NumberRuns one = runs;
  one.src = from;
  one.dst = to;
  one.length = kVectorFloats;
  one.count = 1;
  for (int64_t run = 0; run < runs.count; ++run) {
    __builtin_memcpy(from, runs.src + run * runs.src_stride, runs.length * WidthOf(runs.from));
    kernel(one, prefetcher);
    __builtin_memcpy(runs.dst + run * runs.dst_stride, to, runs.length * WidthOf(runs.to));
    if (runs.scaling == Scaling::kEachRun) ++one.scale, ++one.zero_point;
  }
}

}  // namespace jb::JB_ISA
