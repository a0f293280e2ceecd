// Converts runs of numbers to another type.
#include "move/kernels/runs.h"
#include "simd/convert.h"

namespace jb::JB_ISA {
namespace {

template <Number kTo>
JB_INLINE Floats Saturated(Floats value) {
  const Floats low = Splat(kTo == Number::kS8 ? -128 : 0), high = low + 255;
  value = value > low ? value : low;
  return value < high ? value : high;
}

template <Number kFrom, Number kTo, bool kScaled>
JB_INLINE void ConvertVector(char* dst, const char* src, Floats scale, Floats zero_point) {
  Floats value = LoadNumbers<kFrom>(src);
  if constexpr (kScaled && IsInteger(kTo)) {
    // Adding this leaves no bits for a fraction.
    constexpr float kRounder = 0x1.8p23f;
    value /= scale;
    value = Saturated<kTo>(Keep(value == value, value) + kRounder - kRounder + zero_point);
  } else if constexpr (kScaled) {
    value = (value - zero_point) * scale;
  } else if constexpr (IsInteger(kTo) && !IsInteger(kFrom)) {
    value = Saturated<kTo>(Keep(value == value, value));
  }
  StoreNumbers<kTo>(dst, value);
}

// The last vector of a run overlaps the one before.
template <Number kFrom, Number kTo, Scaling kScaling>
[[gnu::noinline]] void ConvertRuns(const NumberRuns runs, Lookahead& lookahead) {
  constexpr int kFromBytes = WidthOf(kFrom), kToBytes = WidthOf(kTo), kStep = kVectorFloats;
  constexpr int kPaceSteps = kPaceBytes / kVectorBytes;
  const int64_t length = runs.length, period = runs.period;
  const int64_t last_phase = kScaling == Scaling::kPeriodic ? Max(length - kStep, 0) % period : 0;
  Prefetcher prefetcher(lookahead);
  for (int64_t run = 0; run < runs.count; ++run) {
    const char* src = runs.src + run * runs.src_stride;
    char* dst = runs.dst + run * runs.dst_stride;
    Floats scale = {}, zero_point = {};
    if constexpr (kScaling == Scaling::kEachRun) {
      scale = Splat(runs.scale[run]);
      zero_point = Splat(runs.zero_point[run]);
    }
    int64_t phase = 0;
    const auto convert = [&](char* to, const char* from) JB_INLINE_LAMBDA {
      if constexpr (kScaling == Scaling::kPeriodic) {
        scale = Load(runs.scale + phase);
        zero_point = Load(runs.zero_point + phase);
        phase += phase + kStep < period ? kStep : kStep - period;
      }
      ConvertVector<kFrom, kTo, kScaling != Scaling::kNone>(to, from, scale, zero_point);
    };
    if (length < kStep) {
      char from[kVectorBytes] = {}, to[kVectorBytes];
      __builtin_memcpy(from, src, length * kFromBytes);
      convert(to, from);
      __builtin_memcpy(dst, to, length * kToBytes);
      continue;
    }
    for (int64_t at = 0; at < length - kStep;) {
      const int64_t end = Min(at + kPaceSteps * kStep, length - kStep);
      prefetcher.Written((end - at) * Max(kFromBytes, kToBytes));
      for (; at < end; at += kStep) convert(dst + at * kToBytes, src + at * kFromBytes);
    }
    phase = last_phase;
    convert(dst + (length - kStep) * kToBytes, src + (length - kStep) * kFromBytes);
  }
}

}  // namespace

void ConvertNumbers(const NumberRuns& runs, Lookahead& lookahead) {
  WithConstant<kNumbers>(static_cast<int>(runs.from) + 1, [&](auto from) {
    WithConstant<kNumbers>(static_cast<int>(runs.to) + 1, [&](auto to) {
      WithConstant<kScalings>(static_cast<int>(runs.scaling) + 1, [&](auto scaling) {
        ConvertRuns<Number(decltype(from)::value - 1), Number(decltype(to)::value - 1),
                    Scaling(scaling.value - 1)>(runs, lookahead);
      });
    });
  });
}

}  // namespace jb::JB_ISA
