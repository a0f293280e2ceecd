// Depthwise convolution of integers. Each term is four taps, whose bytes are interleaved in the
// registers.
#include "nn/kernels/sheets.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

JB_INLINE Words EachGranule(const void* granule) {
#if defined(__AVX512F__)
  return Words(
      _mm512_maskz_broadcast_i32x4(0xffff, __m128i(Load<16>(static_cast<const char*>(granule)))));
#elif defined(__AVX2__)
  return Words(_mm256_broadcastsi128_si256(__m128i(Load<16>(static_cast<const char*>(granule)))));
#else
  return Words(Load(static_cast<const char*>(granule)));
#endif
}

// While they are summed, vector j of a unit has the lanes from 4 * j on, with a pixel in each
// granule. Packing the four to bytes puts them in order again.
struct Quads {
  Quads() = default;
  JB_INLINE explicit Quads(const void* block) {
    JB_UNROLL
    for (int j = 0; j < kUnitVectors; ++j)
      at[j] = EachGranule(static_cast<const char*>(block) + j * 16);
  }

  Words at[kUnitVectors];
};

// Adds a term of kTaps taps.
template <class Kind, bool kSigned, int kTaps>
JB_INLINE void AddTaps(Quads& sums, const char* source, const uint32_t* taps,
                       const Quads& weights) {
  Bytes<> inputs[4];
  JB_UNROLL
  for (int i = 0; i < 4; ++i)
    inputs[i] = i < kTaps ? Bytes<>(InRegister(Floats(Load(source + taps[i])))) : inputs[0];
  Transpose<1, kGranuleBytes, 4>(inputs);
  JB_UNROLL
  for (int j = 0; j < kUnitVectors; ++j)
    AddQuads<Kind, kSigned>(sums.at[j], Words(inputs[j]), weights.at[j]);
}

// With kNine, the window has so many taps, whose offsets and weights stay in registers.
template <class Kind, bool kSigned, bool kNine, bool kFolds>
[[gnu::noinline]] void ConvolveBlocks(const SheetProduct& p) {
  uint32_t nine[12] = {};
  if constexpr (kNine) __builtin_memcpy(nine, p.taps, sizeof nine);
  const Bytes<> flip = AsResult(SignedBytes{}, p.epilogue.type);
  for (int64_t block = 0; block < Blocks(p.lanes); ++block) {
    Words starts[kBlockVectors];
    StartSums<Kind, kSigned>(p, block, starts);
    const char* const weights = p.weights + block * p.weights_plane;
    const Quads first(starts);
    Quads held[3] = {}, slope = {}, offset = {};
    SignedBytes low = {}, high = {};
    JB_UNROLL
    for (int i = 0; i < 3 * kNine; ++i) held[i] = Quads(weights + i * 4 * kLanes);
    if constexpr (kFolds) {
      const FoldedBlock& f = p.folded[block];
      slope = Quads(f.slope), offset = Quads(f.offset);
      low = SignedBytes(Load(f.low)), high = SignedBytes(Load(f.high));
    }
    ForRuns<1>(p, {block, block + 1}, [&](const SheetRun& run) JB_INLINE_LAMBDA {
      const char* source = run.source + block * p.source_plane;
      char* target = reinterpret_cast<char*>(p.target) + block * p.target_plane + run.offset;
      for (int64_t left = run.count; left > 0;
           left -= kUnitPixels, source += kVectorBytes, target += kVectorBytes) {
        Quads sums = first;
        if constexpr (kNine) {
          source = Opaque(source);
          AddTaps<Kind, kSigned, 4>(sums, source, nine, held[0]);
          AddTaps<Kind, kSigned, 4>(sums, source, nine + 4, held[1]);
          AddTaps<Kind, kSigned, 1>(sums, source, nine + 8, held[2]);
        } else {
          for (int64_t i = 0; i < p.terms_count; ++i)
            AddTaps<Kind, kSigned, 4>(sums, source, p.taps + 4 * i,
                                      Quads(weights + i * 4 * kLanes));
        }
        if constexpr (kFolds) {
          const SignedBytes bytes = SaturatedInGranules([&](int j) JB_INLINE_LAMBDA {
            const Floats sum = __builtin_convertvector(Mask(sums.at[j]), Floats);
            return NearestWord(sum * Floats(slope.at[j]) + Floats(offset.at[j]));
          });
          StoreUnit(target, Bytes<>(Limited(bytes, low, high)) ^ flip, left);
        } else {
          if constexpr (kUnitPixels > 1)
            Transpose<kGranuleBytes, kVectorBytes, kUnitVectors>(sums.at);
          CompleteUnits<true>(p, run, run.count - left, block, 0, sums.at);
        }
      }
    });
  }
}

template <class Kind>
void Convolve(const SheetProduct& p) {
  const bool folds = p.way == SheetProduct::kFolded && !p.epilogue.rounding.twice;
  if (!p.signed_weights) return ConvolveBlocks<Kind, !Kind::kTakesUnsigned, false, false>(p);
  if (p.taps_count == 9)
    return folds ? ConvolveBlocks<Kind, true, true, true>(p)
                 : ConvolveBlocks<Kind, true, true, false>(p);
  folds ? ConvolveBlocks<Kind, true, false, true>(p) : ConvolveBlocks<Kind, true, false, false>(p);
}

}  // namespace

void ConvolvePairedBytes(const SheetProduct& p) {
#if defined(__AVX2__)
  if (p.small_inputs) return Convolve<SmallBytes>(p);
#endif
  Convolve<PairedBytes>(p);
}

#if defined(__AVX2__)
void ConvolveQuadBytes(const SheetProduct& p) { Convolve<QuadBytes>(p); }
#elif defined(__aarch64__)
void ConvolveQuadBytes(const SheetProduct& p) { Convolve<DotBytes>(p); }
#endif

}  // namespace jb::JB_ISA
