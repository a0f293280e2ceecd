// How products are cut into register tiles: a panel of vectors times some broadcast scalars.
#pragma once

#include "nn/kernels/block.h"
#include "simd/tile.h"

namespace jb::JB_ISA {

inline constexpr int kPanelVectors = kRegisters > 16 ? 4 : 3;

// NEON multiplies by any lane of a register, so one load brings so many factors that adjoin.
#if defined(__aarch64__)
inline constexpr int kLaneTerms = 4;
#else
inline constexpr int kLaneTerms = 0;
#endif

// A tile's sums, one row of vectors and one scalar fill the registers. Each of a tile's scalars may
// also need a register for its address. With lanes, all scalars and one vector are held.
constexpr int TileScalars(int vectors) {
  return Min(kLaneTerms ? (kRegisters - 1) / (vectors + 1) : (kRegisters - 1) / vectors - 1, 8);
}

// Cuts `count` into `pieces` of at most kMost, whose sizes are even: a small last tile would wait
// on the latency of its few sums. Calls body(run, Constant<size>) for each run of equal ones.
template <int kMost, class Body>
JB_INLINE void ForPieces(uint32_t count, uint32_t pieces, Body body) {
  const uint32_t size = count / pieces, cut = size * (pieces - count % pieces);
  for (Range run = {0, cut}; run.size() > 0; run = {run.end, count})
    WithConstant<kMost>(size + (run.begin > 0), [&](auto constant) { body(run, constant); });
}

// The same for the scalars of a panel's tiles.
template <int kVectors, class Body>
JB_INLINE void ForTileRuns(uint32_t count, Body body) {
  ForPieces<TileScalars(kVectors)>(count, CeilDiv(count, TileScalars(kVectors)), body);
}

// Calls body(first lane, Constant<vectors>) for the panels that cover `lanes`.
template <class Body>
JB_INLINE void ForPanels(Range lanes, Body body) {
  const int64_t first = lanes.begin / kVectorFloats;
  const int64_t count = CeilDiv(lanes.end, kVectorFloats) - first;
  // With few registers, pairs read the fewest weights, and one panel of three takes an odd vector.
  const int64_t panels = kRegisters > 16 ? CeilDiv(count, kPanelVectors) : Max(count / 2, 1);
  ForPieces<kPanelVectors>(count, panels, [&](Range run, auto vectors) {
    for (int64_t at = run.begin; at < run.end; at += vectors)
      body((first + at) * kVectorFloats, vectors);
  });
}

// The same for dots, where each vector of a panel stands for one lane.
template <class Body>
JB_INLINE void ForDotPanels(Range lanes, Body body) {
  for (int64_t lane = lanes.begin / kDotLanes * kDotLanes; lane < lanes.end; lane += kDotLanes) {
    body(lane, Min(kDotLanes, lanes.end - lane));
  }
}

#define JB_AT(index, value) [&](int index) JB_INLINE_LAMBDA { return value; }

// How a microkernel multiplies. This one has an f32 in each term.
struct FloatTerms {
  static constexpr int kOfBlock = kLanes;  // The terms of a pixel's block.

#if defined(__aarch64__)
  JB_INLINE static float Factor(const float* term) { return *term; }
  template <int kLane = 0, class Factors>
  JB_INLINE static void Add(Floats& sum, Factors factor, Floats weights) {
    sum = arm::AddFloatsByLane<kLane>(sum, weights, factor);
  }
#else
  JB_INLINE static Floats Factor(const float* term) { return Splat(*term); }
  JB_INLINE static void Add(Floats& sum, Floats factor, Floats weights) {
    AddProduct(sum, factor, weights);
  }
#endif
};

// One term of every product: sums[i][v] += *scalar(i) * *vector(v).
template <class Kind = FloatTerms, int kScalars, int kVectors, class Scalar, class Vector>
JB_INLINE void AddOuterProduct(Floats (&sums)[kScalars][kVectors], Scalar scalar, Vector vector) {
  Floats vectors[kVectors];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v) vectors[v] = Load(vector(v));
  JB_UNROLL
  for (int i = 0; i < kScalars; ++i) {
    const auto factor = Kind::Factor(scalar(i));
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) Kind::Add(sums[i][v], factor, vectors[v]);
  }
}

// Calls add(Constant<k>, i, v, the factors at scalars(i), *vector(k, v)) for kLaneTerms terms k.
template <int kScalars, int kVectors, class Scalars, class Vector, class Add>
JB_INLINE void ForLaneTerms(Scalars scalars, Vector vector, Add add) {
  decltype(Load(scalars(0))) factors[kScalars];
  JB_UNROLL
  for (int i = 0; i < kScalars; ++i) factors[i] = Load(scalars(i));
  const auto term = [&](auto k) JB_INLINE_LAMBDA {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto weights = Load(vector(k, v));
      JB_UNROLL
      for (int i = 0; i < kScalars; ++i) add(k, i, v, factors[i], weights);
    }
  };
  term(Constant<0>{}), term(Constant<1>{}), term(Constant<2>{}), term(Constant<3>{});
}

// For each of those: sums[i][v] += scalars(i)[k] * the vector at rows(v) + k * kLanes.
template <class Kind = FloatTerms, int kScalars, int kVectors, class Scalars, class Rows>
JB_INLINE void AddLaneTerms(Floats (&sums)[kScalars][kVectors], Scalars scalars, Rows rows) {
  ForLaneTerms<kScalars, kVectors>(
      scalars, [&](int k, int v) JB_INLINE_LAMBDA { return Opaque(rows(v)) + k * kLanes; },
      [&](auto k, int i, int v, Floats factors, Floats weights)
          JB_INLINE_LAMBDA { Kind::template Add<k.value>(sums[i][v], factors, weights); });
}

// The vectors from `lane` on, in blocks that are `plane` apart.
template <int kVectors>
struct PanelOffsets {
  JB_INLINE PanelOffsets(int64_t plane, int64_t lane) : first(OffsetOfLane(plane, lane)) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v)
      apart[v] = OffsetOfLane(plane, lane + v * kVectorFloats) - first;
  }

  // In an unrolled loop, GCC would keep each distance once for every step, and run out of
  // registers.
  JB_INLINE int64_t Apart(int v) { return v > 0 ? apart[v] = Opaque(apart[v]) : 0; }

  int64_t first, apart[kVectors];
};

// Of as many rows as a vector has floats.
JB_INLINE void TransposeSquare(float* to, int64_t to_step, const float* from, int64_t step) {
  struct {
    JB_INLINE const char* Next() { return reinterpret_cast<const char*>(from + step * row++); }
    const float* from;
    int64_t step, row;
  } rows = {from, step, 0};
  Bytes<> columns[kVectorFloats];
  Interleaver<sizeof(float), kVectorFloats>::Interleave(rows, columns);
  JB_UNROLL
  for (int i = 0; i < kVectorFloats; ++i) Store(to + i * to_step, columns[i]);
}

// Selects the floats of the vector at `first` that lie within `lanes`.
JB_INLINE Mask LanesWithin(Range lanes, int64_t first) {
  return FirstFloats(lanes.end - first) & ~FirstFloats(lanes.begin - first);
}

}  // namespace jb::JB_ISA
