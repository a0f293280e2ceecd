// Copies boxes of three-channel pixels. Registers hold them padded to four channels, which
// interleave; one swizzle packs or unpacks them on the way.
#include "move/kernels/box.h"
#include "move/kernels/runs.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

#if defined(__SSE2__) && !defined(__AVX2__)
constexpr int kNarrowest = 4;  // SSE2 cannot swizzle bytes.
#else
constexpr int kNarrowest = 1;
#endif
constexpr int kPackedBytes = kVectorBytes / 4 * 3;

enum Storage { kPlanes, kTriples, kQuads };

// Within each `scope`, gives runs of `to` elements from runs of `from` that start at `skip`.
constexpr int RestrideIndex(int i, int scope, int from, int to, int skip) {
  return i / scope * scope + (skip + i % scope / to * from + i % scope % to) % scope;
}

template <class T, int kScope, int kFrom, int kTo, int kSkip, int... kIndex>
JB_INLINE Bytes<> Restride(Bytes<> value, std::integer_sequence<int, kIndex...>) {
  const auto elements = (Vector<T>)value;
  return (Bytes<>)__builtin_shufflevector(elements, elements,
                                          RestrideIndex(kIndex, kScope, kFrom, kTo, kSkip)...);
}

template <int kWidth, int kFrom, int kTo>
JB_INLINE Bytes<> RestrideWithinGranules(Bytes<> value) {
  if constexpr (kWidth == 4) return value;
  return Restride<uint8_t, kGranuleBytes, kFrom * kWidth, kTo * kWidth, 0>(
      value, std::make_integer_sequence<int, kVectorBytes>());
}

template <int kFrom, int kTo, int kSkipBytes = 0>
JB_INLINE Bytes<> RestrideGranules(Bytes<> value) {
  constexpr int kWords = kVectorBytes / 4;
  return Restride<uint32_t, kWords, kFrom, kTo, kSkipBytes / 4>(
      value, std::make_integer_sequence<int, kWords>());
}

// Copies one vector's worth of each channel, and touches no byte outside those pixels.
template <int kWidth, Storage kFrom, Storage kTo>
JB_INLINE void CopyPixels(const BoxStrides& s, const char* src, char* dst, Bytes<> channels) {
  Bytes<> quads[4];
  if constexpr (kFrom == kPlanes) {
    Interleaver<kWidth, 4>::Interleave(
        [&](int i) JB_INLINE_LAMBDA { return Load(src + s.row_src[Min(i, 2)]); }, quads);
  } else {
    constexpr int kSpare = kVectorBytes - kPackedBytes;
    JB_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kFrom == kQuads) {
        quads[i] = Load(src + i * kVectorBytes);
      } else {
        const char* at = src + i * kPackedBytes;
        quads[i] = RestrideWithinGranules<kWidth, 3, 4>(
            i < 3 ? RestrideGranules<3, 4>(Load(at))
                  : RestrideGranules<3, 4, kSpare>(Load(at - kSpare)));
      }
    }
  }
  if constexpr (kTo == kPlanes) {
    Bytes<> planes[4];
    Interleaver<kWidth, 4>::Deinterleave([&](int i) JB_INLINE_LAMBDA { return quads[i]; }, planes);
    JB_UNROLL
    for (int i = 0; i < 3; ++i) Store(dst + s.column_dst[i], planes[i]);
  } else {
    JB_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kTo == kQuads) {
        Store(dst + i * kVectorBytes, quads[i] & channels);
      } else {
        const Bytes<> packed =
            RestrideGranules<4, 3>(RestrideWithinGranules<kWidth, 4, 3>(quads[i]));
        __builtin_memcpy(dst + i * kPackedBytes, &packed, i < 3 ? kVectorBytes : kPackedBytes);
      }
    }
  }
}

// Returns false if the pixels are too few for a tile. The last tile overlaps.
template <int kWidth, Storage kFrom, Storage kTo>
[[gnu::noinline]] bool CopyPixelBox(const BoxStrides s, const Box box, Lookahead& lookahead) {
  constexpr int kCells[] = {1, 3, 4};
  const int64_t plane_bytes = (kFrom == kPlanes ? box.columns : box.rows) * kWidth;
  const int64_t lines = kFrom == kPlanes || kTo == kPlanes ? 1 : box.columns;
  if (plane_bytes < kVectorBytes) return false;
  Bytes<> channels;
  for (int i = 0; i < kVectorBytes; ++i) channels[i] = i / kWidth % 4 < 3 ? 0xff : 0;
  Prefetcher prefetcher(lookahead, false);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t line = 0; line < lines; ++line) {
      const char* src = box.src + repeat * s.repeat_src + line * s.column_src;
      char* dst = box.dst + repeat * s.repeat_dst + s.column_dst[line];
      for (int64_t next = 0; next < plane_bytes; next += kVectorBytes) {
        const int64_t at = Min(next, plane_bytes - kVectorBytes);
        prefetcher.Tile<4 * kVectorBytes>();
        CopyPixels<kWidth, kFrom, kTo>(s, src + at * kCells[kFrom], dst + at * kCells[kTo],
                                       channels);
      }
    }
  }
  return true;
}

template <int kWidth>
bool CopyTriplesOf(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  constexpr int kTriple = 3 * kWidth, kQuad = 4 * kWidth;
  if (box.present_bytes == kWidth && box.cell_bytes == kWidth && s.column_src == kWidth) {
    if (box.rows == 3 && s.even_column_dst == kTriple) {
      return CopyPixelBox<kWidth, kPlanes, kTriples>(s, box, lookahead);
    }
    if (box.columns == 3 && s.even_row_src == kTriple) {
      return CopyPixelBox<kWidth, kTriples, kPlanes>(s, box, lookahead);
    }
  } else if (box.present_bytes == kTriple) {
    if (box.cell_bytes == kQuad && s.even_row_src == kTriple) {
      return CopyPixelBox<kWidth, kTriples, kQuads>(s, box, lookahead);
    }
    const int64_t reach =
        (box.repeats - 1) * s.repeat_src + (box.columns - 1) * s.column_src + box.rows * kQuad;
    if (box.cell_bytes == kTriple && s.even_row_src == kQuad && reach <= s.src_end - box.src) {
      return CopyPixelBox<kWidth, kQuads, kTriples>(s, box, lookahead);
    }
  }
  if constexpr (kWidth > kNarrowest) return CopyTriplesOf<kWidth / 2>(s, box, lookahead);
  return false;
}

}  // namespace

bool CopyTriples(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  return box.present_rows == box.rows && s.row_dst == box.cell_bytes &&
         CopyTriplesOf<4>(s, box, lookahead);
}

}  // namespace jb::JB_ISA
