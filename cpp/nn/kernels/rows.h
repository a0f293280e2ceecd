// Products of matrices that lie in rows, for any kind of term.
#pragma once

#include "nn/kernels/panels.h"

namespace jb::JB_ISA {

template <class Kind, int kRows, int kVectors>
[[gnu::noinline]] void MultiplyRowTiles(const RowProduct& p, Range rows, int64_t lane) {
  const uintptr_t term_bytes = p.term_step * sizeof(float), end = p.terms * term_bytes;
  const int64_t vector_step = p.vector_step;
  // Rows that lie far apart escape the hardware's prefetcher.
  const float* const scores = p.row_step > p.target_step ? p.factors : p.target + lane;
  const int64_t score_step = Max(p.row_step, p.target_step);
  for (int64_t row = rows.begin; row < rows.end; row += kRows) {
    uintptr_t factors[kRows];
    JB_UNROLL
    for (int i = 0; i < kRows; ++i)
      factors[i] = Opaque(Address(p.factors + (row + i) * p.row_step));
    JB_UNROLL
    for (int k = 0; k < kRows * kVectors; k += kBlockVectors) {
      const int64_t next = row + kRows + k / kVectors, at = k % kVectors * kVectorFloats;
      Prefetch(scores, next * score_step + at);
    }
    Floats sums[kRows][kVectors] = {};
    uintptr_t vectors = Address(p.vectors + lane);
    // The tiles share out the lines of the next product's vectors.
    const uintptr_t ahead =
        (p.terms * vector_step + row / kRows % kVectors * kVectorFloats) * sizeof(float);
    for (uintptr_t at = 0; at != end;
         at = Opaque(at + term_bytes), vectors = Opaque(vectors + vector_step * sizeof(float))) {
      Prefetch<kSecondLevel>(vectors + ahead);
      AddOuterProduct<Kind>(sums, JB_AT(i, FloatsAt(factors[i] + at)),
                            JB_AT(v, FloatsAt(vectors) + v * kVectorFloats));
    }
    const RowProduct& q = *Opaque(&p);  // GCC would give its fields the loop's registers.
    const bool accumulates = q.accumulates;
    const int64_t step = q.target_step;
    float* const target = q.target + row * step + lane;
    JB_UNROLL
    for (int k = 0; k < kRows * kVectors; ++k) {
      float* const at = target + k / kVectors * step + k % kVectors * kVectorFloats;
      const Floats sum = sums[k / kVectors][k % kVectors];
      Store(at, accumulates ? sum + Load(at) : sum);
    }
  }
}

template <class Kind>
void MultiplyRowsOf(const RowProduct& p) {
  ForPanels({0, p.lanes}, [&](int64_t lane, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    ForTileRuns<kVectors>(p.rows, [&](Range rows, auto tile) {
      MultiplyRowTiles<Kind, decltype(tile)::value, kVectors>(p, rows, lane);
    });
  });
}

template <class Kind, Number kType, int kRows>
[[gnu::noinline]] void MultiplyBlock(const FewRows& p, int64_t row) {
  // Terms that are summed apart, so that none waits for the one before.
  constexpr int kApart = CeilDiv(4, kRows * kBlockVectors), kStep = 4, kRun = 512;
  constexpr int kLines = kStep * kLanes * WidthOf(kType) / kLineBytes;
  static_assert(kStep % kApart == 0);
  const float* const factors = p.factors + row * p.row_step;
  float* const target = p.sums + row * kLanes;
  const int64_t row_step = p.row_step;
  for (int64_t first = 0; first < p.terms; first += kRun) {
    Floats sums[kApart][kRows][kBlockVectors] = {};
    const float* weights = Advanced(p.weights, first * kLanes, kType);
    const auto add = [&](int64_t term, int k) JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const Floats vector =
            InRegister(LoadFloats<kType>(weights, k * kLanes + v * kVectorFloats));
        JB_UNROLL
        for (int i = 0; i < kRows; ++i)
          Kind::Add(sums[k % kApart][i][v], Kind::Factor(factors + i * row_step + term + k),
                    vector);
      }
    };
    int64_t term = first;
    const int64_t end = Min(first + kRun, p.terms);
    for (; term + kStep <= end; term += kStep, weights = Advanced(weights, kStep * kLanes, kType)) {
      JB_UNROLL
      for (int i = 0; i < kLines; ++i)
        Prefetch<kSecondLevel>(Address(weights) + kWeightLeadBytes + i * kLineBytes);
      JB_UNROLL
      for (int k = 0; k < kStep; ++k) add(term, k);
    }
    for (; term < end; ++term, weights = Advanced(weights, kLanes, kType)) add(term, 0);
    JB_UNROLL
    for (int i = 0; i < kRows * kBlockVectors; ++i) {
      Floats sum = first > 0 ? Load(target + i * kVectorFloats) : Floats{};
      JB_UNROLL
      for (int k = 0; k < kApart; ++k) sum += sums[k][i / kBlockVectors][i % kBlockVectors];
      Store(target + i * kVectorFloats, sum);
    }
  }
}

template <class Kind, Number kType>
void MultiplyFewRowsOf(const FewRows& p) {
  constexpr int kMost = Min(TileScalars(kBlockVectors), kFewRows);
  ForPieces<kMost>(p.rows, CeilDiv(p.rows, kMost), [&](Range rows, auto count) {
    for (int64_t row = rows.begin; row < rows.end; row += count)
      MultiplyBlock<Kind, kType, decltype(count)::value>(p, row);
  });
}

}  // namespace jb::JB_ISA
