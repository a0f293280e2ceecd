// Lays out weights in the order in which Multiply reads them.
#include "nn/kernels/panels.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// The floats of `own` come from consecutive multiples of `stride`, and the others are zeros.
JB_INLINE void Collect(float* to, Range own, const float* from, int64_t stride) {
  if (own.size() == kVectorFloats && stride == 1) return Store(to, Load(from));
  Store(to, Floats{});
  for (int64_t i = 0; i < own.size(); ++i) to[own.begin + i] = from[i * stride];
}

JB_INLINE Range FloatsWithin(Range lanes, int64_t first) {
  return {Max(lanes.begin - first, 0), Min(lanes.end - first, kVectorFloats)};
}

// A square of weights whose rows, and not whose lanes, are neighbours.
JB_INLINE void TransposeSquare(float* to, int64_t pitch, const float* from, int64_t stride) {
  struct {
    JB_INLINE const char* Next() { return reinterpret_cast<const char*>(from + stride * lane++); }
    const float* from;
    int64_t stride, lane;
  } lanes = {from, stride, 0};
  Bytes<> rows[kVectorFloats];
  Interleaver<sizeof(float), kVectorFloats>::Interleave(lanes, rows);
  JB_UNROLL
  for (int row = 0; row < kVectorFloats; ++row) Store(to + row * pitch, rows[row]);
}

// A panel has a row of vectors for each term.
void PackVectors(const Packing& p) {
  int64_t depth = 0;
  for (int64_t i = 0; i < p.terms_count; ++i) depth += p.terms[i].count;
  const int64_t first_lane = p.lanes.begin / kVectorFloats * kVectorFloats;
  for (int64_t i = 0, done = 0; i < p.terms_count; done += p.terms[i++].count) {
    const int64_t count = p.terms[i].count;
    const int64_t ahead = i + 1 < p.terms_count ? p.terms[i + 1].offset - p.terms[i].offset : 0;
    ForPanels(p.lanes, [&](int64_t lane, int64_t vectors) {
      const int64_t pitch = vectors * kVectorFloats;
      float* to = p.panels + (lane - first_lane) * depth + done * pitch;
      for (const int64_t end = lane + pitch; lane < end;
           lane += kVectorFloats, to += kVectorFloats) {
        const Range own = FloatsWithin(p.lanes, lane);
        const float* from =
            p.weights + p.terms[i].offset + (lane + own.begin - p.lanes.begin) * p.lane_stride;
        int64_t row = 0;
        if (p.row_stride == 1 && own.size() == kVectorFloats) {
          for (; row + kVectorFloats <= count; row += kVectorFloats) {
            TransposeSquare(to + row * pitch, pitch, from + row, p.lane_stride);
          }
          for (int j = 0; j < kVectorFloats; ++j)
            Prefetch<kSecondLevel>(from, j * p.lane_stride + ahead);
        }
        for (; row < count; ++row) {
          Prefetch<kSecondLevel>(from, row * p.row_stride + ahead);
          Collect(to + row * pitch, own, from + row * p.row_stride, p.lane_stride);
        }
      }
    });
  }
}

// A panel has, for each vector of a block of terms, one vector for each of its lanes.
void PackDots(const Packing& p) {
  float* to = p.panels;
  ForDotPanels(p.lanes, [&](int64_t first_lane, int64_t count) {
    for (int64_t i = 0; i < p.terms_count; ++i) {
      const Range terms = {p.terms[i].lane, p.terms[i].lane + p.terms[i].count};
      for (int64_t first = 0; first < kLanes; first += kVectorFloats) {
        const Range own = FloatsWithin(terms, first);
        for (int64_t lane = first_lane; lane < first_lane + count; ++lane, to += kVectorFloats) {
          if (lane < p.lanes.begin || own.size() <= 0) {
            Store(to, Floats{});
            continue;
          }
          const int64_t row = p.terms[i].offset + (first + own.begin - terms.begin) * p.row_stride;
          Collect(to, own, p.weights + row + (lane - p.lanes.begin) * p.lane_stride, p.row_stride);
        }
      }
    }
  });
}

}  // namespace

void Pack(const Packing& packing) {
  const Packing p = packing;
  p.dots ? PackDots(p) : PackVectors(p);
}

}  // namespace jb::JB_ISA
