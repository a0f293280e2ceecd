// Depthwise convolution of integers. Each term is four taps, whose bytes are interleaved in the
// registers.
#include "nn/kernels/bytes.h"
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
// granule.
template <class Kind, bool kSigned, int kUnits>
JB_INLINE void ConvolveUnits(const ByteProduct& p, const ByteRun& run, int64_t col, int64_t block,
                             const uint32_t* starts) {
  Words sums[kUnits][kUnitVectors];
  JB_UNROLL
  for (int k = 0; k < kUnits * kUnitVectors; ++k)
    sums[k / kUnitVectors][k % kUnitVectors] = EachGranule(starts + k % kUnitVectors * 4);
  const char* const source = run.source + block * p.source_plane + col * kLanes;
  const char* weights = p.weights + block * p.weights_plane;
  for (const uint32_t *tap = p.taps, *end = tap + 4 * p.terms_count; tap != end;
       tap += 4, weights += 4 * kLanes) {
    JB_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      Bytes<> inputs[4];
      JB_UNROLL
      for (int i = 0; i < 4; ++i) inputs[i] = Load(source + tap[i] + unit * kVectorBytes);
      Transpose<1, kGranuleBytes, 4>(inputs);
      JB_UNROLL
      for (int j = 0; j < kUnitVectors; ++j)
        AddQuads<Kind, kSigned>(sums[unit][j], Words(inputs[j]), EachGranule(weights + j * 16));
    }
  }
  Words ordered[kUnits * kUnitVectors];
  JB_UNROLL
  for (int unit = 0; unit < kUnits; ++unit) {
    if constexpr (kUnitPixels > 1) Transpose<kGranuleBytes, kVectorBytes, kUnitVectors>(sums[unit]);
    JB_UNROLL
    for (int j = 0; j < kUnitVectors; ++j) ordered[unit * kUnitVectors + j] = sums[unit][j];
  }
  CompleteBytes(p, run, col, block, 0, ordered);
}

template <class Kind, bool kSigned>
[[gnu::noinline]] void ConvolveBlocks(const ByteProduct& p) {
  constexpr int kUnits = kRegisters > 16 ? 2 : 1;
  for (int64_t block = 0; block < Blocks(p.lanes); ++block) {
    union {
      Words vectors[kBlockVectors];
      uint32_t lanes[kLanes];
    } starts;
    StartSums<Kind, kSigned>(p, block, starts.vectors);
    ForByteRuns<1>(p, {block, block + 1}, [&](const ByteRun& run) JB_INLINE_LAMBDA {
      int64_t col = 0;
      for (; col + (kUnits - 1) * kUnitPixels < run.count; col += kUnits * kUnitPixels)
        ConvolveUnits<Kind, kSigned, kUnits>(p, run, col, block, starts.lanes);
      if (kUnits > 1 && col < run.count)
        ConvolveUnits<Kind, kSigned, 1>(p, run, col, block, starts.lanes);
    });
  }
}

}  // namespace

void ConvolvePairedBytes(const ByteProduct& p) {
  p.signed_weights ? ConvolveBlocks<PairedBytes, true>(p) : ConvolveBlocks<PairedBytes, false>(p);
}

#if defined(__AVX2__)
void ConvolveQuadBytes(const ByteProduct& p) {
  p.signed_weights ? ConvolveBlocks<QuadBytes, true>(p) : ConvolveBlocks<QuadBytes, false>(p);
}
#endif

}  // namespace jb::JB_ISA
