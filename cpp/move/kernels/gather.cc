// Runs a permute's small transfers as swizzles.
#include "move/kernels/place.h"
#include "move/kernels/runs.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jb::JB_ISA {
namespace {

#if defined(__AVX512F__)
constexpr GatherSupport kSupport = {kVectorBytes, true, true};

// Puts the words that `control` takes from `src` into `into`.
template <Swizzle kSwizzle>
JB_INLINE Bytes<> Insert(Bytes<> into, const char* src, Bytes<> control) {
  const auto base = (__m512i)into, index = (__m512i)control, zero = _mm512_setzero_si512();
  if constexpr (kSwizzle == Swizzle::kWords32) {
    const auto mine = _mm512_cmpge_epi32_mask(index, zero);
    return (Bytes<>)_mm512_mask_permutexvar_epi32(base, mine, index, (__m512i)Load(src));
  } else if constexpr (kSwizzle == Swizzle::kWords16) {
    const auto mine = _mm512_cmpge_epi16_mask(index, zero);
    return (Bytes<>)_mm512_mask_permutexvar_epi16(base, mine, index, (__m512i)Load(src));
  } else if constexpr (kSwizzle == Swizzle::kBytesInGranules) {
    return into | (Bytes<>)_mm512_shuffle_epi8((__m512i)Load(src), index);
  } else {
    const __m512i granules =
        _mm512_maskz_broadcast_i32x4(0xffff, (__m128i)Load<kGranuleBytes>(src));
    return into | (Bytes<>)_mm512_shuffle_epi8(granules, index);
  }
}
#elif defined(__AVX2__)
constexpr GatherSupport kSupport = {kVectorBytes, false, true};

template <Swizzle kSwizzle>
JB_INLINE Bytes<> Insert(Bytes<> into, const char* src, Bytes<> control) {
  const auto index = (__m256i)control;
  if constexpr (kSwizzle == Swizzle::kWords32) {
    const __m256 words = _mm256_permutevar8x32_ps((__m256)Load(src), index);
    return (Bytes<>)_mm256_blendv_ps(words, (__m256)into, (__m256)control);
  } else if constexpr (kSwizzle == Swizzle::kBytesInGranules) {
    return into | (Bytes<>)_mm256_shuffle_epi8((__m256i)Load(src), index);
  } else {
    const __m256i granules = _mm256_broadcastsi128_si256((__m128i)Load<kGranuleBytes>(src));
    return into | (Bytes<>)_mm256_shuffle_epi8(granules, index);
  }
}
#elif defined(__aarch64__)
constexpr GatherSupport kSupport = {kVectorBytes, false, false};

template <Swizzle>
JB_INLINE Bytes<> Insert(Bytes<> into, const char* src, Bytes<> control) {
  return (Bytes<>)vqtbx1q_u8((uint8x16_t)into, (uint8x16_t)Load(src), (uint8x16_t)control);
}
#else
constexpr GatherSupport kSupport = {0, false, false};

template <Swizzle>
Bytes<> Insert(Bytes<> into, const char* src, Bytes<> control);
#endif

// Makes one result vector at kSteps steps from `pixel` on, which share each pick's set-up.
template <Swizzle kSwizzle, int kSteps>
JB_INLINE void GatherSteps(const Gathered& vector, const Pick* picks, const Stretch& stretch,
                           int64_t pixel, int64_t step_pixels, bool streaming) {
  Bytes<> out[kSteps] = {};
  for (const Pick* pick = picks; pick < picks + vector.picks; ++pick) {
    const int64_t step = step_pixels * pick->from.pixel_stride;
    const char* src = At(pick->from, stretch, pixel);
    const Bytes<> control = Load(pick->control);
    JB_UNROLL
    for (int i = 0; i < kSteps; ++i) out[i] = Insert<kSwizzle>(out[i], src + i * step, control);
  }
  const int64_t step = step_pixels * vector.to.pixel_stride;
  char* dst = At(vector.to, stretch, pixel);
  if (const int bytes = vector.bytes; bytes < kVectorBytes) {
    JB_UNROLL
    for (int i = 0; i < kSteps; ++i) StoreFirst(dst + i * step, out[i], bytes);
  } else {
    streaming = streaming && Address(dst) % kVectorBytes == 0;
    JB_UNROLL
    for (int i = 0; i < kSteps; ++i) Store(dst + i * step, out[i], streaming);
  }
}

// Takes any vector.
template <Swizzle kSwizzle>
[[gnu::noinline]] void GatherMany(const Gathered& vector, const Pick* picks, const Stretch stretch,
                                  int64_t step, Lookahead& lookahead) {
  constexpr int kSteps = 4;
  Prefetcher prefetcher(lookahead, stretch.streaming);
  const int64_t end = stretch.pixels;
  int64_t pixel = 0;
  for (; pixel + kSteps * step <= end; pixel += kSteps * step) {
    prefetcher.Advance(kSteps * kVectorBytes);
    GatherSteps<kSwizzle, kSteps>(vector, picks, stretch, pixel, step, stretch.streaming);
  }
  // The last step overlaps the one before.
  for (; pixel < end; pixel += step) {
    prefetcher.Advance(kVectorBytes);
    GatherSteps<kSwizzle, 1>(vector, picks, stretch, Min(pixel, end - step), step,
                             stretch.streaming);
  }
}

// Keeps the controls in registers, for a whole and even vector of up to kPicks picks.
template <Swizzle kSwizzle, int kPicks>
JB_INLINE void GatherFew(const Gathered& vector, const Pick* picks, const Stretch& stretch,
                         int64_t step_pixels, Prefetcher& prefetcher) {
  const int64_t stride = vector.to.pixel_stride, step = step_pixels * stride;
  const int64_t last = stretch.pixels * stride - step;
  const char* src[kPicks];
  Bytes<> control[kPicks];
  JB_UNROLL
  for (int i = 0; i < kPicks; ++i) {
    // Taking a pick twice changes nothing.
    const Pick& pick = picks[Min(i, vector.picks - 1)];
    src[i] = At(pick.from, stretch);
    control[i] = Load(pick.control);
  }
  char* dst = At(vector.to, stretch);
  const auto gather = [&](int64_t at) JB_INLINE_LAMBDA {
    Bytes<> out = {};
    JB_UNROLL
    for (int i = 0; i < kPicks; ++i) out = Insert<kSwizzle>(out, src[i] + at, control[i]);
    return out;
  };
  const bool streaming = stretch.streaming && Address(dst) % kVectorBytes == 0;
  constexpr int kSteps = kPaceBytes / kVectorBytes;
  for (int64_t at = 0;;) {
    prefetcher.Advance(kPaceBytes);
    const int64_t end = at + kSteps * step;
    _Pragma("GCC unroll 2") for (const int64_t stop = Min(end, last); at < stop; at += step) {
      Store(dst + at, gather(at), streaming);
    }
    if (end > last) break;
  }
  Store(dst + last, gather(last), streaming && last % kVectorBytes == 0);
}

template <Swizzle kSwizzle>
[[gnu::noinline]] void GatherWith(const Gather gather, const Stretch stretch,
                                  Lookahead& lookahead) {
  Prefetcher prefetcher(lookahead, stretch.streaming);
  const int64_t step = gather.step_pixels;
  const Pick* picks = gather.picks;
  for (int64_t v = 0; v < gather.count; picks += gather.vectors[v++].picks) {
    const Gathered& vector = gather.vectors[v];
    if (!vector.even || vector.bytes < kVectorBytes || vector.picks < 1 || vector.picks > 8) {
      GatherMany<kSwizzle>(vector, picks, stretch, step, lookahead);
    } else if (vector.picks <= 2) {
      GatherFew<kSwizzle, 2>(vector, picks, stretch, step, prefetcher);
    } else if (vector.picks == 3) {
      GatherFew<kSwizzle, 3>(vector, picks, stretch, step, prefetcher);
    } else if (vector.picks == 4) {
      GatherFew<kSwizzle, 4>(vector, picks, stretch, step, prefetcher);
    } else if (vector.picks <= 6) {
      GatherFew<kSwizzle, 6>(vector, picks, stretch, step, prefetcher);
    } else {
      GatherFew<kSwizzle, 8>(vector, picks, stretch, step, prefetcher);
    }
  }
}

template <bool kSupported, Swizzle kSwizzle>
void GatherIf(const Gather& gather, const Stretch& stretch, Lookahead& lookahead) {
  if constexpr (kSupported) {
    if (gather.swizzle == kSwizzle) GatherWith<kSwizzle>(gather, stretch, lookahead);
  }
}

}  // namespace

GatherSupport SupportedGather() { return kSupport; }

void RunGather(const Gather& gather, const Stretch& stretch, Lookahead& lookahead) {
  GatherIf<(kSupport.vector_bytes > 0), Swizzle::kBytesInGranules>(gather, stretch, lookahead);
  GatherIf<(kSupport.vector_bytes > 0), Swizzle::kBytesOfGranule>(gather, stretch, lookahead);
  GatherIf<kSupport.words16, Swizzle::kWords16>(gather, stretch, lookahead);
  GatherIf<kSupport.words32, Swizzle::kWords32>(gather, stretch, lookahead);
}

}  // namespace jb::JB_ISA
