// Lays out weights in the order in which Multiply reads them.
#include "nn/kernels/panels.h"

namespace jb::JB_ISA {
namespace {

// The floats of `floats` come from consecutive multiples of `stride`, and the others are zeros.
JB_INLINE void Collect(float* to, Range floats, const float* from, int64_t stride) {
  if (floats.size() == kVectorFloats && stride == 1) return Store(to, Load(from));
  Store(to, Floats{});
  for (int64_t i = 0; i < floats.size(); ++i) to[floats.begin + i] = from[i * stride];
}

JB_INLINE Range FloatsWithin(Range lanes, int64_t first) {
  return {Max(lanes.begin - first, 0), Min(lanes.end - first, kVectorFloats)};
}

// The usual case, whose lanes are neighbours in the kernel too.
JB_INLINE void CopyRows(float* to, int64_t plane, const float* from, int64_t count, int64_t blocks,
                        int64_t stride, int64_t ahead) {
  for (int64_t row = 0; row < count; ++row, to += kLanes, from += stride) {
    for (int64_t block = 0; block < blocks; ++block) {
      Prefetch<kSecondLevel>(from, block * kLanes + ahead);
      JB_UNROLL
      for (int at = 0; at < kLanes; at += kVectorFloats)
        Store(to + block * plane + at, Load(from + block * kLanes + at));
    }
  }
}

// The vector at `lane` of each of a term's rows.
JB_INLINE void CollectRows(const Packing& p, const WeightRows& rows, int64_t lane, float* to,
                           int64_t ahead) {
  const Range floats = FloatsWithin(p.lanes, lane);
  const float* from =
      p.weights + rows.offset + (lane + floats.begin - p.lanes.begin) * p.lane_stride;
  if (p.lane_stride == 1 && p.lanes.size() >= kVectorFloats) {
    // Loads a whole vector of the lanes, and shifts it into place.
    const int64_t shift = floats.begin > 0 ? floats.begin : floats.end - kVectorFloats;
    const Mask indices = Indices() - int32_t(shift), present = LanesWithin(p.lanes, lane);
    from += shift - floats.begin;
    for (int64_t row = 0; row < rows.count; ++row) {
      Prefetch<kSecondLevel>(from, row * p.row_stride + ahead);
      Store(to + row * kLanes, Keep(present, Permuted(Load(from + row * p.row_stride), indices)));
    }
    return;
  }
  int64_t row = 0;
  if (p.row_stride == 1 && floats.size() == kVectorFloats) {
    for (; row + kVectorFloats <= rows.count; row += kVectorFloats) {
      TransposeSquare(to + row * kLanes, kLanes, from + row, p.lane_stride);
    }
    for (int i = 0; i < kVectorFloats; ++i) Prefetch<kSecondLevel>(from, i * p.lane_stride + ahead);
  }
  for (; row < rows.count; ++row)
    Collect(to + row * kLanes, floats, from + row * p.row_stride, p.lane_stride);
}

void PackVectors(const Packing& p) {
  int64_t plane = 0;
  for (int64_t i = 0; i < p.terms_count; ++i) plane += p.terms[i].count * kLanes;
  const int64_t first = CeilDiv(p.lanes.begin, kLanes);
  const int64_t whole = p.lane_stride == 1 ? Max(p.lanes.end / kLanes - first, 0) : 0;
  float* to = p.panels;
  for (int64_t i = 0; i < p.terms_count; to += p.terms[i++].count * kLanes) {
    const WeightRows rows = p.terms[i];
    const int64_t ahead = i + 1 < p.terms_count ? p.terms[i + 1].offset - rows.offset : 0;
    if (whole > 0) {
      CopyRows(to + first * plane, plane,
               p.weights + rows.offset + (first * kLanes - p.lanes.begin), rows.count, whole,
               p.row_stride, ahead);
    }
    for (int64_t lane = p.lanes.begin / kVectorFloats * kVectorFloats; lane < p.lanes.end;
         lane += kVectorFloats) {
      if (!Within(lane / kLanes - first, whole))
        CollectRows(p, rows, lane, to + OffsetOfLane(plane, lane), ahead);
    }
  }
}

// A panel has, for each vector of a block of terms, one vector for each of its lanes.
void PackDots(const Packing& p) {
  float* to = p.panels;
  ForDotPanels(p.lanes, [&](int64_t first_lane, int64_t count) {
    for (int64_t i = 0; i < p.terms_count; ++i) {
      const Range terms = {p.terms[i].lane, p.terms[i].lane + p.terms[i].count};
      for (int64_t first = 0; first < kLanes; first += kVectorFloats) {
        const Range floats = FloatsWithin(terms, first);
        for (int64_t lane = first_lane; lane < first_lane + count; ++lane, to += kVectorFloats) {
          if (lane < p.lanes.begin || floats.size() <= 0) {
            Store(to, Floats{});
            continue;
          }
          const int64_t row =
              p.terms[i].offset + (first + floats.begin - terms.begin) * p.row_stride;
          Collect(to, floats, p.weights + row + (lane - p.lanes.begin) * p.lane_stride,
                  p.row_stride);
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

void WidenPairs(const float* pairs, int64_t count, float* target) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const float* const row = pairs + at / (2 * kLanes) * kLanes;
    Prefetch<kSecondLevel>(row, 2 * kLeadFloats);
    JB_UNROLL
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      const auto bits = Vector<uint32_t>(Load(row + lane));
      Store(target + at + lane, at & kLanes ? bits & 0xffff0000 : bits << 16);
    }
  }
}

void WidenWeights(const float* weights, Number type, int64_t count, float* target) {
  WithConstant<kNumbers>(int(type) + 1, [&](auto number) {
    constexpr Number kType = Number(decltype(number)::value - 1);
    for (int64_t at = 0; at < count; at += kVectorFloats) {
      Prefetch<kSecondLevel>(Advanced(weights, at, kType), 2 * kLeadFloats);
      Store(target + at, LoadFloats<kType>(weights, at));
    }
  });
}

}  // namespace jb::JB_ISA
