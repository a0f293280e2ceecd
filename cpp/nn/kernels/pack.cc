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

// The usual case, whose lanes are neighbours in the kernel too.
template <int kVectors>
JB_INLINE void CopyRows(float* to, const float* from, int64_t count, int64_t stride,
                        int64_t ahead) {
  for (int64_t row = 0; row < count; ++row, to += kVectors * kVectorFloats) {
    JB_UNROLL
    for (int at = 0; at < kVectors * kVectorFloats; at += kVectorFloats) {
      if (at % kLanes == 0) Prefetch<kSecondLevel>(from, row * stride + at + ahead);
      Store(to + at, Load(from + row * stride + at));
    }
  }
}

// The vector at `lane` of each of a term's rows.
JB_INLINE void CollectRows(const Packing& p, const WeightRows& rows, int64_t lane, float* to,
                           int64_t pitch, int64_t ahead) {
  const Range own = FloatsWithin(p.lanes, lane);
  const float* from = p.weights + rows.offset + (lane + own.begin - p.lanes.begin) * p.lane_stride;
  if (p.lane_stride == 1 && p.lanes.size() >= kVectorFloats) {
    // Loads a whole vector of the lanes, and shifts it into place.
    const int64_t shift = own.begin > 0 ? own.begin : own.end - kVectorFloats;
    const Mask indices = Indices() - int32_t(shift), present = LanesWithin(p.lanes, lane);
    from += shift - own.begin;
    for (int64_t row = 0; row < rows.count; ++row) {
      Prefetch<kSecondLevel>(from, row * p.row_stride + ahead);
      Store(to + row * pitch, Keep(present, Permuted(Load(from + row * p.row_stride), indices)));
    }
    return;
  }
  int64_t row = 0;
  if (p.row_stride == 1 && own.size() == kVectorFloats) {
    for (; row + kVectorFloats <= rows.count; row += kVectorFloats) {
      TransposeSquare(to + row * pitch, pitch, from + row, p.lane_stride);
    }
    for (int i = 0; i < kVectorFloats; ++i) Prefetch<kSecondLevel>(from, i * p.lane_stride + ahead);
  }
  for (; row < rows.count; ++row)
    Collect(to + row * pitch, own, from + row * p.row_stride, p.lane_stride);
}

// A panel has a row of vectors for each term.
void PackVectors(const Packing& p) {
  int64_t depth = 0;
  for (int64_t i = 0; i < p.terms_count; ++i) depth += p.terms[i].count;
  const int64_t first_lane = p.lanes.begin / kVectorFloats * kVectorFloats;
  for (int64_t i = 0, done = 0; i < p.terms_count; done += p.terms[i++].count) {
    const WeightRows rows = p.terms[i];
    const int64_t ahead = i + 1 < p.terms_count ? p.terms[i + 1].offset - rows.offset : 0;
    ForPanels(p.lanes, [&](int64_t lane, int64_t vectors) JB_INLINE_LAMBDA {
      const int64_t pitch = vectors * kVectorFloats;
      float* const to = p.panels + (lane - first_lane) * depth + done * pitch;
      if (p.lane_stride == 1 && lane >= p.lanes.begin && lane + pitch <= p.lanes.end) {
        const float* const from = p.weights + rows.offset + (lane - p.lanes.begin);
        return WithConstant<kPanelVectors>(vectors, [&](auto panel) JB_INLINE_LAMBDA {
          CopyRows<decltype(panel)::value>(to, from, rows.count, p.row_stride, ahead);
        });
      }
      for (int64_t at = 0; at < pitch; at += kVectorFloats)
        CollectRows(p, rows, lane + at, to + at, pitch, ahead);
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
