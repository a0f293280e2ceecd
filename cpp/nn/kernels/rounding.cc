// The end of an epilogue whose result has 8 bits.
#include "nn/kernels/rounding.h"

namespace jb::JB_ISA {
namespace {

JB_INLINE float LowestOf(Number type) { return type == Number::kU8 ? 0 : -128; }

// One vector of lanes of a Rounding.
struct Rounder {
  Rounder() = default;
  JB_INLINE Rounder(const Epilogue& epilogue, int64_t lane, int64_t lanes)
      : channels(FirstFloats(lanes - lane)),
        divisor(channels ? Load(epilogue.rounding.divisor + lane) : Splat(1)),
        before(Keep(channels, Load(epilogue.rounding.before + lane))),
        after(Keep(channels, Load(epilogue.rounding.after + lane))),
        lowered(Splat(-128 - LowestOf(epilogue.type))) {}

  // By the definition. As in XLA's conversion, NaN gives 0.
  JB_INLINE Mask Exactly(Floats x, bool clears_nan) const {
    const Floats whole = NearestInteger(Keep(channels, x) / divisor + before);
    const Floats sum = (clears_nan ? Keep(whole == whole, whole) : whole) + after;
    return NearestWord(Capped(NearestInteger(Keep(sum == sum, sum)) + lowered, Splat(127)));
  }

  Mask channels;
  Floats divisor, before, after, lowered;
};

}  // namespace

// A product with the reciprocal rounds as the quotient does, unless it lies near a tie. So it is
// raised by a half and a margin, and taken to 16 binary places. Near a tie those are under twice
// the margin, and they are 0 for NaN and for any overflow that does not saturate.
void RoundPixels(const Epilogue& epilogue, int64_t lanes, int64_t pixels, const float* x, char* y,
                 int64_t step) {
  constexpr int kPlaces = 16, kOne = 1 << kPlaces;
  Rounder rounders[kBlockVectors];
  Floats reciprocals[kBlockVectors], offsets[kBlockVectors];
  Mask is_offset = {};
  JB_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    const Rounder& r = rounders[v] = Rounder(epilogue, v * kVectorFloats, lanes);
    is_offset |= (r.before != 0) | (r.after != 0);
  }
  // More than the errors of both ways, in units of the last place.
  const int margin = Any(is_offset) ? 16 : 4;
  JB_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    const Rounder& r = rounders[v];
    const Mask is_usual = (Magnitude(r.divisor) > 0x1p-100f) & (Magnitude(r.divisor) < 0x1p100f) &
                          (NearestInteger(r.after) == r.after) &
                          (Magnitude(r.before) + Magnitude(r.after) <= 256);
    reciprocals[v] = Keep(r.channels & is_usual, kOne / r.divisor);
    offsets[v] = Keep(is_usual, (r.before + (r.after + r.lowered)) * kOne + (kOne / 2.f + margin));
  }
  const Number type = epilogue.type;
  const SignedBytes low = SignedBytes{} + epilogue.rounding.low,
                    high = SignedBytes{} + epilogue.rounding.high;
  const auto round_unit = [&](const float* from, int64_t left) JB_INLINE_LAMBDA {
    const auto load = [&](int i) JB_INLINE_LAMBDA {
      return Load(from + Min(i / kBlockVectors, left - 1) * kLanes +
                  i % kBlockVectors * kVectorFloats);
    };
    auto least = ~Vector<uint16_t>{};
    SignedBytes bytes = Saturated([&](int i) JB_INLINE_LAMBDA {
      const Mask fixed =
          NearestWord(load(i) * reciprocals[i % kBlockVectors] + offsets[i % kBlockVectors]);
      const auto halves = Vector<uint16_t>(fixed);
      least = halves < least ? halves : least;
      return fixed >> kPlaces;
    });
    if (__builtin_expect(Any((Mask(least) & (kOne - 2 * margin)) == 0), false)) {
      bytes = Saturated([&](int i) JB_INLINE_LAMBDA {
        return rounders[i % kBlockVectors].Exactly(load(i), epilogue.rounding.clears_nan);
      });
    }
    StoreUnit(y, AsResult(Limited(bytes, low, high), type), left, step);
  };
  for (; pixels >= kUnitPixels;
       pixels -= kUnitPixels, x += kUnitPixels * kLanes, y += kUnitPixels * step) {
    JB_UNROLL
    for (int i = 0; i < kUnitPixels; ++i) Prefetch<kSecondLevel>(x, 2 * kLeadFloats + i * kLanes);
    round_unit(x, kUnitPixels);
  }
  if (pixels > 0) round_unit(x, pixels);
}

// The factors are so small that no step of the program could overflow, and the terms so small
// that they cancel no more than a thousandth of a step of the result.
bool FoldEpilogue(const Epilogue& e, int64_t lanes, float largest_sum, FoldedBlock* blocks) {
  Mask is_safe = ~Mask{};
  for (int64_t first = 0; first < lanes; first += kLanes, ++blocks) {
    Mask low[kBlockVectors], high[kBlockVectors];
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const int64_t lane = first + v * kVectorFloats;
      const Rounder r(e, lane, lanes);
      const auto load = [&](const float* vector)
                            JB_INLINE_LAMBDA { return Keep(r.channels, Load(vector + lane)); };
      const Floats one = load(e.factors[0]), other = load(e.factors[1]), scale = load(e.scale);
      const Floats lead = e.lead ? load(e.lead) : Floats{}, shift = load(e.shift),
                   bias = load(e.bias);
      const Floats slope = one * other * scale / r.divisor;
      const Floats terms =
          (Magnitude(lead) + Magnitude(shift)) * Magnitude(scale) + Magnitude(bias);
      is_safe &=
          (Magnitude(one) + Magnitude(other) + Magnitude(scale) < 0x1p24f) &
          (r.divisor > 0x1p-24f) & (r.divisor < 0x1p24f) &
          (Magnitude(slope) * largest_sum < 0x1p30f) & (NearestInteger(r.after) == r.after) &
          (terms + (Magnitude(r.before) + Magnitude(r.after)) * r.divisor < 0x1p14f * r.divisor);
      Store(blocks->slope + v * kVectorFloats, slope);
      Store(blocks->offset + v * kVectorFloats,
            ((lead + shift) * scale + bias) / r.divisor + (r.before + r.lowered));
      Store(blocks->after + v * kVectorFloats, NearestWord(r.after));
      low[v] = e.clamp == Function::kNone ? Mask{} - 128 : r.Exactly(Floats{}, false);
      high[v] = e.clamp == Function::kRelu6 ? r.Exactly(Splat(6), false) : Mask{} + 127;
      if (!e.residual) continue;
      const auto store = [&](float* vector, Mask result) JB_INLINE_LAMBDA {
        Store(vector + v * kVectorFloats, __builtin_convertvector(result, Floats) - r.after);
      };
      store(blocks->least, low[v]), store(blocks->most, high[v]);
      store(blocks->nan, r.Exactly(Splat(__builtin_nanf("")), e.rounding.clears_nan));
      low[v] = Mask{} - 128, high[v] = Mask{} + 127;
    }
    const auto clipped = [&](const Mask* bounds) JB_INLINE_LAMBDA {
      return Limited(Saturated([&](int i) JB_INLINE_LAMBDA { return bounds[i % kBlockVectors]; }),
                     SignedBytes{} + e.rounding.low, SignedBytes{} + e.rounding.high);
    };
    Store(blocks->low, clipped(low)), Store(blocks->high, clipped(high));
  }
  return !Any(~is_safe);
}

}  // namespace jb::JB_ISA
