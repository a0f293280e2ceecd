// What the kernels on sheets share: each kind of term, and the way of their sums to the target.
#pragma once

#include "nn/kernels/rounding.h"
#include "nn/kernels/typed.h"

namespace jb::JB_ISA {

// Sums wrap around, as lax's do.
JB_INLINE Words SplatWord(const char* term) {
  uint32_t bits;
  __builtin_memcpy(&bits, term, sizeof bits);
  return bits + Words{};
}

// Multiplies four bytes in each lane at once. The inputs are unsigned.
struct QuadBytes {
  static constexpr int kHalves = 1;
  static constexpr bool kTakesUnsigned = true;  // Of the weights.
  static constexpr bool kOfIntegers = true;

  JB_INLINE static Words Factor(const char* term) { return SplatWord(term); }

  template <bool kSigned>
  JB_INLINE static Words Half(Words bytes, int) {
    return bytes;
  }

  // With unsigned weights, the inputs are signed instead.
  template <bool kSignedWeights>
  JB_INLINE static Words Add(Words sum, Words inputs, Words weights) {
    return kSignedWeights ? x86::AddByteQuads(sum, inputs, weights)
                          : x86::AddByteQuads(sum, weights, inputs);
  }
};

// Multiplies the even bytes and then the odd ones, as pairs of int16. No sum saturates.
struct PairedBytes : QuadBytes {
  static constexpr int kHalves = 2;

  template <bool kSigned>
  JB_INLINE static Words Half(Words bytes, int half) {
    const auto pairs = Vector<uint16_t>(bytes);
    if constexpr (kSigned) return Words(Vector<int16_t>(half ? pairs : pairs << 8) >> 8);
    return Words(half ? pairs >> 8 : pairs & 0xff);
  }

  template <bool>
  JB_INLINE static Words Add(Words sum, Words inputs, Words weights) {
#if defined(__AVX2__)
    return x86::AddInt16Pairs(sum, inputs, weights);
#elif defined(__SSE2__)
    return sum + Words(_mm_madd_epi16(__m128i(inputs), __m128i(weights)));
#else
    const int16x8_t a = int16x8_t(inputs), b = int16x8_t(weights);
    return sum +
           Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#endif
  }
};

// The same in fewer steps, for inputs of at most 127. The sum of two products then fits int16.
struct SmallBytes : QuadBytes {
  static constexpr bool kTakesUnsigned = false;

  template <bool>
  JB_INLINE static Words Add(Words sum, Words inputs, Words weights) {
    return x86::AddSaturatedQuads(sum, inputs, weights);
  }
};

// For weights that are pairs of int16 already.
struct Int16Pairs : SmallBytes {
  template <bool>
  JB_INLINE static Words Add(Words sum, Words inputs, Words weights) {
    return PairedBytes::Add<true>(sum, inputs, weights);
  }
};

// The same in one instruction, where there is VNNI.
struct DotInt16Pairs : SmallBytes {
  template <bool>
  JB_INLINE static Words Add(Words sum, Words inputs, Words weights) {
    return x86::AddDotInt16Pairs(sum, inputs, weights);
  }
};

#if defined(__AVX512F__)
// Its sums are the bits of floats.
struct Bf16Pairs : SmallBytes {
  static constexpr bool kOfIntegers = false;

  template <bool>
  JB_INLINE static Words Add(Words sum, Words inputs, Words weights) {
    return x86::AddBf16Pairs(sum, inputs, weights);
  }
};
#elif defined(__aarch64__)
// Arm's dot products, whose inputs are signed if the weights are. A term is a lane of a register.
struct DotBytes : QuadBytes {
  JB_INLINE static float Factor(const char* term) {
    float bits;
    __builtin_memcpy(&bits, term, sizeof bits);
    return bits;
  }

  template <bool kSigned>
  JB_INLINE static Words Add(Words sum, Words inputs, Words weights) {
    return kSigned ? arm::AddSignedQuads(sum, weights, inputs)
                   : arm::AddUnsignedQuads(sum, weights, inputs);
  }
  template <bool kSigned>
  JB_INLINE static Words Add(Words sum, float inputs, Words weights) {
    return AddByLane<kSigned, 0>(sum, inputs, weights);
  }
  template <bool kSigned, int kLane, class Inputs>
  JB_INLINE static Words AddByLane(Words sum, Inputs inputs, Words weights) {
    return kSigned ? arm::AddSignedQuadsByLane<kLane>(sum, weights, inputs)
                   : arm::AddUnsignedQuadsByLane<kLane>(sum, weights, inputs);
  }
};

struct Bf16Pairs : DotBytes {
  static constexpr bool kTakesUnsigned = false, kOfIntegers = false;

  template <bool, class Inputs>
  JB_INLINE static Words Add(Words sum, Inputs inputs, Words weights) {
    return AddByLane<true, 0>(sum, inputs, weights);
  }
  template <bool, int kLane, class Inputs>
  JB_INLINE static Words AddByLane(Words sum, Inputs inputs, Words weights) {
    return arm::AddBf16PairsByLane<kLane>(sum, weights, inputs);
  }
};
#endif

// For inputs that have not been split into halves.
template <class Kind, bool kSignedWeights>
JB_INLINE void AddQuads(Words& sum, Words inputs, Words weights) {
  JB_UNROLL
  for (int half = 0; half < Kind::kHalves; ++half) {
    sum = Kind::template Add<kSignedWeights>(sum, Kind::template Half<false>(inputs, half),
                                             Kind::template Half<kSignedWeights>(weights, half));
  }
}

// Sums that are not finished in registers wait in runs of up to so many pixels.
inline constexpr int64_t kRunPixels = 48;

// Consecutive columns of one row of a product.
struct SheetRun {
  const char* source;
  int64_t row, col;
  int64_t offset, count;  // In the target's first block.
  float* held;            // kRunPixels for each block.
};

// The tile's pixels start at `col` of the run, and its block is the `index`-th of those held.
template <bool kOfIntegers, int kVectors>
JB_INLINE void CompleteUnits(const SheetProduct& p, const SheetRun& run, int64_t col, int64_t block,
                             int index, const Words (&sums)[kVectors]) {
  constexpr int kPixels = kVectors / kBlockVectors;
  const Epilogue& e = p.epilogue;
  const int64_t left = run.count - col, lane = block * kLanes;
  const auto of_lanes = [&](const auto* vector, int i) JB_INLINE_LAMBDA {
    return Load(vector + i % kBlockVectors * kVectorFloats);
  };
  const auto wide = [&](int i)
                        JB_INLINE_LAMBDA { return __builtin_convertvector(Mask(sums[i]), Floats); };
  const auto store_bytes = [&](auto scaled) JB_INLINE_LAMBDA {
    const FoldedBlock& f = p.folded[block];
    char* const target = reinterpret_cast<char*>(p.target) + run.offset + block * p.target_plane +
                         col * p.target_step;
    Mask words[kVectors];
    JB_UNROLL
    for (int i = 0; i < kVectors; ++i) words[i] = NearestWord(scaled(f, i));
    if (e.rounding.twice) {
      JB_UNROLL
      for (int i = 0; i < kVectors; ++i) words[i] += of_lanes(f.after, i);
    }
    const SignedBytes low = SignedBytes(Load(f.low)), high = SignedBytes(Load(f.high));
    const Bytes<> flip = AsResult(SignedBytes{}, e.type);
    const int64_t step = p.target_step;
    JB_UNROLL
    for (int unit = 0; unit < kVectors / kUnitVectors; ++unit) {
      const SignedBytes bytes =
          Saturated([&](int i) JB_INLINE_LAMBDA { return words[unit * kUnitVectors + i]; });
      const bool is_last = (unit + 1) * kUnitVectors == kVectors;
      StoreUnit(target + unit * kUnitPixels * step, Bytes<>(Limited(bytes, low, high)) ^ flip,
                is_last ? left - unit * kUnitPixels : kUnitPixels, step);
    }
  };
  if (kOfIntegers && p.way == SheetProduct::kFolded) {
    return store_bytes([&](const FoldedBlock& f, int i) JB_INLINE_LAMBDA {
      return wide(i) * of_lanes(f.slope, i) + of_lanes(f.offset, i);
    });
  }

  const bool holds = p.way == SheetProduct::kHeld;
  const bool halves = kBlockVectors == 1 && p.way == SheetProduct::kHalved;
  const int64_t in_plane = run.offset + col * p.target_step;
  // Calls visit(the vector's index, its offset from the tile's first) for those that are present.
  const auto for_each = [&](int64_t step, auto visit) JB_INLINE_LAMBDA {
    int64_t at = 0;
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i, at = Opaque(at + step)) {
      if (i > kPixels - kUnitPixels && __builtin_expect(i >= left, false)) continue;
      JB_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) visit(i * kBlockVectors + v, at + v * kVectorFloats);
    }
  };
  Floats values[kVectors];
  const auto change = [&](auto changed) JB_INLINE_LAMBDA {
    JB_UNROLL
    for (int i = 0; i < kVectors; ++i) values[i] = changed(i, values[i]);
  };
  const int64_t start = in_plane + block * p.target_plane;
  if (!kOfIntegers || e.type == Number::kS32) {
    change([&](int i, Floats) JB_INLINE_LAMBDA { return Floats(sums[i]); });
  } else {
    change([&](int i, Floats) JB_INLINE_LAMBDA { return wide(i); });
    if (const float* factors = e.pixel_factors) {
      factors += e.pixel + in_plane / kLanes;
      change([&](int i, Floats value) JB_INLINE_LAMBDA {
        return value * factors[Min(i / kBlockVectors, left - 1) * (p.target_step / kLanes)];
      });
    } else {
      change([&](int i, Floats x)
                 JB_INLINE_LAMBDA { return x * of_lanes(e.factors[0] + lane, i); });
    }
    change([&](int i, Floats x) JB_INLINE_LAMBDA { return x * of_lanes(e.factors[1] + lane, i); });
  }
  if (halves || e.type == Number::kF32 || WidthOf(e.type) == 1) {
    if (e.lead)
      change([&](int i, Floats x) JB_INLINE_LAMBDA { return x + of_lanes(e.lead + lane, i); });
    change([&](int i, Floats x) JB_INLINE_LAMBDA {
      return (x + of_lanes(e.shift + lane, i)) * of_lanes(e.scale + lane, i) +
             of_lanes(e.bias + lane, i);
    });
    if (const float* const residual = e.residual) {
      const auto add = [&](auto type) JB_INLINE_LAMBDA {
        for_each(p.target_step, [&](int i, int64_t at) JB_INLINE_LAMBDA {
          values[i] += LoadFloats<Number(type.value)>(residual, start + at);
        });
      };
      halves ? add(Constant<int(Number::kBf16)>{}) : add(Constant<int(Number::kF32)>{});
    }
    if (kOfIntegers && p.way == SheetProduct::kRounded) {
      return store_bytes([&](const FoldedBlock& f, int i) JB_INLINE_LAMBDA {
        const Floats x = values[i] * of_lanes(f.slope, i) + of_lanes(f.offset, i);
        return x == x ? Clamped(x, of_lanes(f.least, i), of_lanes(f.most, i)) : of_lanes(f.nan, i);
      });
    }
    if (e.clamp != Function::kNone)
      change([&](int, Floats x) JB_INLINE_LAMBDA { return Floored(x, Floats{}); });
    if (e.clamp == Function::kRelu6)
      change([&](int, Floats x) JB_INLINE_LAMBDA { return Capped(x, Splat(6)); });
  }
  if (lane + kLanes > p.lanes) {
    change([&](int i, Floats x) JB_INLINE_LAMBDA {
      return Keep(FirstFloats(p.lanes - lane - i % kBlockVectors * kVectorFloats), x);
    });
  }
  if (halves) {
    return for_each(p.target_step, [target = Advanced(p.target, start, Number::kBf16), &values](
                                       int i, int64_t at) JB_INLINE_LAMBDA {
      StoreFloats<Number::kBf16>(target, at, values[i], true);
    });
  }
  float* const target = holds ? run.held + (index * kRunPixels + col) * kLanes : p.target + start;
  for_each(holds ? kLanes : p.target_step,
           [&](int i, int64_t at) JB_INLINE_LAMBDA { Store(target + at, values[i]); });
}

// sheet_product.cc. What CompleteUnits has left of the epilogue, for these blocks.
void FinishRun(const SheetProduct& p, const SheetRun& run, Range blocks);

// Calls multiply(run) for runs that cover the product, and finishes these blocks of each.
template <int kMostBlocks, class Multiply>
JB_INLINE void ForRuns(const SheetProduct& p, Range blocks, const Multiply& multiply) {
  alignas(kLineBytes) float held[kMostBlocks * kRunPixels * kLanes];
  const bool finishes =
      p.way == SheetProduct::kHeld || (p.way == SheetProduct::kStored && HasRest(p.epilogue));
  const int64_t most = finishes ? kRunPixels : p.cols;
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t col = 0; col < p.cols; col += most) {
      const SheetRun run = {p.source + row * p.source_row + col * kLanes,
                            row,
                            col,
                            row * p.target_row + col * p.target_step,
                            Min(most, p.cols - col),
                            held};
      multiply(run);
      if (finishes) FinishRun(p, run, blocks);
    }
  }
}

// What the sums of a block start from: minus the zero point, times the sums of their weights.
template <class Kind, bool kSignedWeights>
JB_INLINE void StartSums(const SheetProduct& p, int64_t block, Words (&starts)[kBlockVectors]) {
  if (p.zero_point == 0) {
    for (Words& start : starts) start = Words{};
    return;
  }
  uint32_t* const sums = p.weight_sums + block * kLanes;
  if (p.sums_weights) {
    constexpr int kApart = 4;  // So that no sum waits for the one before.
    const char* const weights = p.weights + block * p.weights_plane;
    Words parts[kApart][kBlockVectors] = {};
    for (int64_t first = 0; first < p.terms_count; first += kApart) {
      JB_UNROLL
      for (int i = 0; i < kApart; ++i) {
        if (first + i >= p.terms_count) break;
        JB_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          const char* const at = weights + p.terms[first + i].weights + v * kVectorBytes;
          AddQuads<Kind, kSignedWeights>(parts[i][v], Words{} + 0x01010101, Words(Load(at)));
        }
      }
    }
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v)
      Store(sums + v * kVectorFloats, parts[0][v] + parts[1][v] + parts[2][v] + parts[3][v]);
  }
  JB_UNROLL
  for (int v = 0; v < kBlockVectors; ++v)
    starts[v] = Load(sums + v * kVectorFloats) * uint32_t(-p.zero_point);
}

}  // namespace jb::JB_ISA
