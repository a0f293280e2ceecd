// Converts runs of numbers to another type.
#include <utility>

#include "move/kernels/runs.h"
#include "simd/convert.h"

namespace jb::JB_ISA {
namespace {

// Writes one vector. scale(i) and zero_point(i) give those of the i-th vector of floats in it.
template <Number kFrom, Number kTo, bool kScaled, class Scale, class ZeroPoint>
JB_INLINE void ConvertVector(char* dst, const char* src, const Scale& scale,
                             const ZeroPoint& zero_point) {
  const auto load = [&](int i) JB_INLINE_LAMBDA {
    return LoadNumbers<kFrom>(src + i * kVectorFloats * WidthOf(kFrom));
  };
  const Floats low = Splat(kTo == Number::kS8 ? -128 : 0), high = low + 255;
  if constexpr (kScaled && IsInteger(kTo)) {
    StoreNarrowed<Integer<kTo>>(dst, [&](int i) JB_INLINE_LAMBDA {
      // Adding this rounds to even, and leaves the integer in the low bits.
      constexpr float kRounder = 0x1.8p23f;
      const Floats quotient = load(i) / scale(i), zero = zero_point(i);
      const Floats value = Clamped(Keep(quotient == quotient, quotient), low - zero, high - zero);
      return (Words)(value + kRounder) - (Words)(kRounder - zero);
    });
  } else if constexpr (!kScaled && IsInteger(kFrom) && IsInteger(kTo)) {
    Store(dst, Load(src));
  } else {
    StoreNumbers<kTo>(dst, [&](int i) JB_INLINE_LAMBDA {
      const Floats value = load(i);
      if constexpr (kScaled) return (value - zero_point(i)) * scale(i);
      return IsInteger(kTo) ? Clamped(Keep(value == value, value), low, high) : value;
    });
  }
}

// Runs fill a vector at least. The last vector of each overlaps the one before.
template <Number kFrom, Number kTo, Scaling kScaling>
void ConvertRuns(const NumberRuns runs, Prefetcher& outer) {
  constexpr int kFromBytes = WidthOf(kFrom), kToBytes = WidthOf(kTo),
                kStep = kVectorBytes / kToBytes;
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
      const int64_t end = Min(at + kLeastPeriod, last + 1), shift = phase - at;
      prefetcher.Written((end - at) * kConvertedPaceBytes);
      do {
        const auto either = [&](Floats one, const float* periodic) JB_INLINE_LAMBDA {
          return [=](int i) JB_INLINE_LAMBDA {
            return kScaling == Scaling::kPeriodic
                       ? Load(periodic + (at + shift) + i * kVectorFloats)
                       : one;
          };
        };
        ConvertVector<kFrom, kTo, kScaling != Scaling::kNone>(
            dst + at * kToBytes, src + at * kFromBytes, either(scale, runs.scale),
            either(zero_point, runs.zero_point));
      } while ((at += kStep) < end);
      phase += phase + kLeastPeriod < period ? kLeastPeriod : kLeastPeriod - period;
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
  const int64_t least = kVectorBytes / WidthOf(runs.to);
  if (runs.length >= least) return kernel(runs, prefetcher);
  char from[sizeof(float) * kVectorBytes] = {}, to[kVectorBytes];
  NumberRuns one = runs;
  one.src = from;
  one.dst = to;
  one.length = least;
  one.count = 1;
  for (int64_t run = 0; run < runs.count; ++run) {
    __builtin_memcpy(from, runs.src + run * runs.src_stride, runs.length * WidthOf(runs.from));
    kernel(one, prefetcher);
    __builtin_memcpy(runs.dst + run * runs.dst_stride, to, runs.length * WidthOf(runs.to));
    if (runs.scaling == Scaling::kEachRun) ++one.scale, ++one.zero_point;
  }
}

}  // namespace jb::JB_ISA
