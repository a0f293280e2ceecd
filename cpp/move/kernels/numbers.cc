// Converts runs of numbers to another type.
#include <utility>

#include "move/kernels/arguments.h"
#include "simd/convert.h"

namespace jb::JB_ISA {
namespace {

// Adding this rounds to even, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Quantizes one vector without dividing. Gives false where that might round otherwise: near a tie,
// and for whatever is huge or not finite.
template <Number kTo, class Read, class Reciprocal, class ZeroPoint>
JB_INLINE bool QuantizeByProduct([[maybe_unused]] char* dst, [[maybe_unused]] const Read& load,
                                 [[maybe_unused]] const Reciprocal& reciprocal,
                                 [[maybe_unused]] const ZeroPoint& zero_point) {
#if defined(__FMA__)
  Mask farthest = {};
  StoreNarrowed<Integer<kTo>>(dst, [&](int i) JB_INLINE_LAMBDA {
    const Floats x = load(i), factor = reciprocal(i);
    const Floats rounded = Floored(FusedMultiplyAdd(x, factor, Splat(kRounder)), Floats{});
    const auto distance = Mask(Magnitude(FusedMultiplyAdd(x, factor, kRounder - rounded)));
    farthest = distance > farthest ? distance : farthest;
    return Words(rounded) - Words(kRounder - zero_point(i));  // Packing saturates.
  });
  // A quotient that does not saturate is below 512, so it and the product differ by under 2^-14.
  return !Any(farthest > Mask(Splat(0.5f - 0x1p-13f)));
#else
  return false;
#endif
}

// Writes one vector. scale(i) and the others give those of the i-th vector of floats in it, which
// starts no later than the element `last`.
template <Number kFrom, Number kTo, bool kScaled, class Scale>
JB_INLINE void ConvertVector(char* dst, const char* src, int64_t last, const Scale& scale,
                             const Scale& zero_point, const Scale& reciprocal) {
  const auto load = [&](int i) JB_INLINE_LAMBDA {
    return LoadNumbers<kFrom>(src + Min(i * kVectorFloats, last) * WidthOf(kFrom));
  };
  const Floats low = Splat(kTo == Number::kS8 ? -128 : 0), high = low + 255;
  if constexpr (kScaled && IsInteger(kTo)) {
    if (__builtin_expect(QuantizeByProduct<kTo>(dst, load, reciprocal, zero_point), true)) return;
    StoreNarrowed<Integer<kTo>>(dst, [&](int i) JB_INLINE_LAMBDA {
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

// Runs fill a vector at least, or one of floats if each has its scale. The last vector of each
// overlaps the one before.
template <Number kFrom, Number kTo, Scaling kScaling>
void ConvertRuns(const NumberRuns runs) {
  constexpr int kFromBytes = WidthOf(kFrom), kToBytes = WidthOf(kTo),
                kStep = kVectorBytes / kToBytes;
  const int64_t last = runs.length - kStep, period = runs.period;
  const int64_t last_phase = kScaling == Scaling::kPeriodic ? last % period : 0;
  for (int64_t run = 0; run < runs.count; ++run) {
    const char* src = runs.src + run * runs.src_stride;
    char* dst = runs.dst + run * runs.dst_stride;
    Floats scale = {}, zero_point = {}, reciprocal = {};
    if constexpr (kScaling == Scaling::kEachRun) {
      scale = Splat(runs.scale[run]);
      zero_point = Splat(runs.zero_point[run]);
      reciprocal = Splat(runs.reciprocal[run]);
      if (kStep > kVectorFloats && last < 0) {
        const auto same = [](Floats one) JB_INLINE_LAMBDA {
          return [=](int) JB_INLINE_LAMBDA { return one; };
        };
        const int64_t last_floats = runs.length - kVectorFloats;
        char out[kVectorBytes];
        ConvertVector<kFrom, kTo, true>(out, src, last_floats, same(scale), same(zero_point),
                                        same(reciprocal));
        JB_UNROLL
        for (int at = 0; at < kStep; at += kVectorFloats)
          __builtin_memcpy(dst + Min(at, last_floats) * kToBytes, out + at * kToBytes,
                           kVectorFloats * kToBytes);
        continue;
      }
    }
    for (int64_t at = 0, phase = 0; at < runs.length;) {
      if (at > last) at = last, phase = last_phase;
      const int64_t end = Min(kScaling == Scaling::kPeriodic ? at + kLeastPeriod : runs.length,
                              last + 1),
                    shift = phase - at;
      const auto convert = [&](auto vectors) JB_INLINE_LAMBDA {
        const auto either = [&](Floats one, const float* periodic) JB_INLINE_LAMBDA {
          return [=](int i) JB_INLINE_LAMBDA {
            return kScaling == Scaling::kPeriodic
                       ? Load(periodic + (at + shift) + i * kVectorFloats)
                       : one;
          };
        };
        if (runs.lead.src) {
          JB_UNROLL
          for (int i = 0; i < vectors.value * kStep * kFromBytes; i += kLineBytes)
            Prefetch(src + at * kFromBytes, runs.lead.src + i);
        }
        if (runs.lead.dst) {
          JB_UNROLL
          for (int i = 0; i < vectors.value * kVectorBytes; i += kLineBytes)
            Prefetch(dst + at * kToBytes, runs.lead.dst + i);
        }
        JB_UNROLL
        for (int i = 0; i < vectors.value; ++i, at += kStep) {
          ConvertVector<kFrom, kTo, kScaling != Scaling::kNone>(
              dst + at * kToBytes, src + at * kFromBytes, kStep, either(scale, runs.scale),
              either(zero_point, runs.zero_point), either(reciprocal, runs.reciprocal));
        }
      };
      // A vector of wide numbers is too little work to pay for the loop.
      if constexpr (kToBytes > 1)
        while (at + (kToBytes - 1) * kStep < end) convert(Constant<kToBytes>{});
      while (at < end) convert(Constant<1>{});
      phase += phase + kLeastPeriod < period ? kLeastPeriod : kLeastPeriod - period;
    }
  }
}

using NumberKernel = void(NumberRuns);

template <int... kIndex>
NumberKernel* KernelOf(const NumberRuns& runs, std::integer_sequence<int, kIndex...>) {
  static constexpr NumberKernel* kKernels[] = {
      ConvertRuns<Number(kIndex / kScalings / kNumbers), Number(kIndex / kScalings % kNumbers),
                  Scaling(kIndex % kScalings)>...};
  return kKernels[(int(runs.from) * kNumbers + int(runs.to)) * kScalings + int(runs.scaling)];
}

}  // namespace

void ConvertNumbers(const NumberRuns& runs) {
  NumberKernel* const kernel =
      KernelOf(runs, std::make_integer_sequence<int, kNumbers * kNumbers * kScalings>());
  const int64_t least = kVectorBytes / WidthOf(runs.to);
  if (runs.length >= least || runs.scaling == Scaling::kEachRun) return kernel(runs);
  char from[sizeof(float) * kVectorBytes] = {}, to[kVectorBytes];
  NumberRuns one = runs;
  one.src = from;
  one.dst = to;
  one.length = least;
  one.count = 1;
  for (int64_t run = 0; run < runs.count; ++run) {
    __builtin_memcpy(from, runs.src + run * runs.src_stride, runs.length * WidthOf(runs.from));
    kernel(one);
    __builtin_memcpy(runs.dst + run * runs.dst_stride, to, runs.length * WidthOf(runs.to));
  }
}

}  // namespace jb::JB_ISA
