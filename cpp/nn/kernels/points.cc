// The products of Winograd's algorithm. Their operands lie at fixed distances, so a tile needs one
// address for each, and has next to no cost of its own even where it has few terms.
#include "nn/kernels/panels.h"

namespace jb::JB_ISA {
namespace {

constexpr int kRun = kVectorFloats < 8 ? 1 : 8;  // With narrower vectors, GCC would spill.

// The products leave memory idle, and the transforms would wait for it.
struct Upcoming {
  // Spreads its lines over so many calls of Advance.
  JB_INLINE Upcoming(const PointProduct& p, int64_t steps) : next(p.upcoming), end(p.upcoming_end) {
    for (const Range* range = next; range != end; ++range) step += range->size();
    step = Min(CeilDiv(step, steps * kLineBytes), kMostUpcomingLines) * kLineBytes;
  }

  JB_INLINE void Advance() {
    if (at >= stop) {
      if (next == end) return;
      at = next->begin, stop = next++->end;
    }
    for (const int64_t last = Min(at + step, stop); at < last; at = Opaque(at + kLineBytes))
      Prefetch<kSecondLevel>(at);
  }

  const Range *next, *end;
  int64_t at = 0, stop = 0, step = 0;
};

// sums[i][v] += scalars[i * kScalarStep] * vectors[panel.apart[v]], for `count` terms that lie
// kTermStep and kVectorStep apart.
template <int kScalarStep, int kTermStep, int kVectorStep, int kScalars, int kVectors>
JB_INLINE void AddTerms(Floats (&sums)[kScalars][kVectors], const float* scalars,
                        const float* vectors, PanelOffsets<kVectors>& panel, int64_t count) {
  const auto add = [&](int k) JB_INLINE_LAMBDA {
    scalars = Opaque(scalars), vectors = Opaque(vectors);
    AddOuterProduct(sums, JB_AT(i, scalars + i * kScalarStep + k * kTermStep),
                    JB_AT(v, vectors + panel.Apart(v) + k * kVectorStep));
  };
  if constexpr (kLaneTerms > 0 && kTermStep == 1 && kVectorStep == kLanes) {
    for (; count >= kLaneTerms; count -= kLaneTerms) {
      AddLaneTerms(sums, JB_AT(i, scalars + i * kScalarStep), JB_AT(v, vectors + panel.apart[v]));
      scalars = Opaque(scalars + kLaneTerms), vectors = Opaque(vectors + kLaneTerms * kVectorStep);
    }
  }
  for (; count >= kRun; count -= kRun, scalars += kRun * kTermStep, vectors += kRun * kVectorStep) {
    JB_UNROLL
    for (int k = 0; k < kRun; ++k) add(k);
  }
  for (; count > 0; count = Opaque(count - 1), scalars += kTermStep, vectors += kVectorStep) add(0);
}

template <int kScalars, int kVectors>
JB_INLINE void StoreTile(const Floats (&sums)[kScalars][kVectors], float* first, int64_t step,
                         const PanelOffsets<kVectors>& panel, bool accumulates) {
  const auto store = [&](auto value) JB_INLINE_LAMBDA {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* const to = Opaque(first + panel.apart[v]);
      JB_UNROLL
      for (int i = 0; i < kScalars; ++i) Store(to + i * step, value(sums[i][v], to + i * step));
    }
  };
  if (accumulates)
    return store([](Floats sum, float* at) JB_INLINE_LAMBDA { return sum + Load(at); });
  store([](Floats sum, float*) JB_INLINE_LAMBDA { return sum; });
}

// Where one point has its operands, for the panel from `lane` on.
template <int kVectors>
struct Point {
  JB_INLINE Point(const PointProduct& p, int64_t point, int64_t lane)
      : plane(p.squares * kSquareFloats),
        weights_panel(p.segments * kLanes * kLanes, lane),
        sums_panel(plane, lane),
        inputs(p.inputs + OffsetOfPoint(point, p.input_sheet)),
        weights(p.weights + point * p.weight_floats + weights_panel.first),
        sums(p.sums + OffsetOfPoint(point, p.sum_sheet) + sums_panel.first) {}

  int64_t plane;
  PanelOffsets<kVectors> weights_panel, sums_panel;
  const float* inputs;
  float *weights, *sums;
};

template <int kSquares, int kVectors>
[[gnu::noinline]] void MultiplySquares(const PointProduct& p, int64_t point, int64_t lane,
                                       Range squares, Upcoming& upcoming) {
  Point<kVectors> at(p, point, lane);
  const int64_t *const terms_begin = p.terms, *const terms_end = terms_begin + p.segments;
  for (int64_t square = squares.begin; square < squares.end; square += kSquares) {
    Floats tile[kSquares][kVectors] = {};
    const float *segment = at.inputs + square * kSquareFloats, *rows = at.weights;
    for (const int64_t* terms = terms_begin; terms != terms_end;
         ++terms, segment += at.plane, rows += kLanes * kLanes) {
      if (lane == 0) {
        JB_UNROLL
        for (int i = 0; i < kSquares; ++i) Prefetch(segment, i * kSquareFloats + kLanes);
      }
      upcoming.Advance();
      AddTerms<kSquareFloats, 1, kLanes>(tile, segment, rows, at.weights_panel, *terms);
    }
    StoreTile(tile, at.sums + square * kSquareFloats, kSquareFloats, at.sums_panel, p.accumulates);
  }
}

// For some terms of one segment.
template <int kTerms, int kVectors>
[[gnu::noinline]] void CorrelateSquares(const PointProduct& p, int64_t point, int64_t lane,
                                        int64_t segment, Range terms, Upcoming& upcoming) {
  Point<kVectors> at(p, point, lane);
  at.inputs += segment * at.plane, at.weights += segment * kLanes * kLanes;
  for (int64_t term = terms.begin; term < terms.end; term += kTerms) {
    Floats tile[kTerms][kVectors] = {};
    for (int64_t square = 0; square < p.squares; square += kLanes) {
      upcoming.Advance();
      AddTerms<1, kSquareFloats, kSquareFloats>(tile, at.inputs + square * kSquareFloats + term,
                                                at.sums + square * kSquareFloats, at.sums_panel,
                                                Min(p.squares - square, kLanes));
    }
    StoreTile(tile, at.weights + term * kLanes, kLanes, at.weights_panel, p.accumulates);
  }
}

// A little fewer than its calls of Advance, each of which comes with 16 terms of a tile.
int64_t StepsOf(const PointProduct& p) {
  return CeilDiv(p.points * p.segments * p.squares * CeilDiv(p.lanes, kVectorFloats),
                 kRegisters * 3 / 4);
}

}  // namespace

void MultiplyPoints(const PointProduct& p) {
  Upcoming upcoming(p, StepsOf(p));
  for (int64_t point = 0; point < p.points; ++point) {
    ForPanels({0, p.lanes}, [&](int64_t lane, auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      ForTileRuns<kVectors>(p.squares, [&](Range squares, auto tile) {
        MultiplySquares<decltype(tile)::value, kVectors>(p, point, lane, squares, upcoming);
      });
    });
  }
}

void CorrelatePoints(const PointProduct& p) {
  Upcoming upcoming(p, StepsOf(p));
  for (int64_t point = 0; point < p.points; ++point) {
    ForPanels({0, p.lanes}, [&](int64_t lane, auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      for (int64_t i = 0; i < p.segments; ++i) {
        ForTileRuns<kVectors>(p.terms[i], [&](Range terms, auto tile) {
          CorrelateSquares<decltype(tile)::value, kVectors>(p, point, lane, i, terms, upcoming);
        });
      }
    });
  }
}

}  // namespace jb::JB_ISA
