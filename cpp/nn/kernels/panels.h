// How products are cut into register tiles: a panel of vectors times some broadcast scalars.
#pragma once

#include "nn/kernels/block.h"

namespace jb::JB_ISA {

inline constexpr int kPanelVectors = kRegisters > 16 ? 4 : 3;

// A tile's sums, one row of vectors and one scalar fill the registers. Each of a tile's scalars may
// also need a register for its address.
constexpr int TileScalars(int vectors) { return Min((kRegisters - 1) / vectors - 1, 8); }

// Calls body(first, size) for `pieces` of even sizes: a small last tile would wait on the latency
// of its few sums.
template <class Body>
JB_INLINE void ForPieces(uint32_t count, uint32_t pieces, Body body) {
  const uint32_t size = count / pieces, smaller = pieces - count % pieces;
  for (int64_t piece = 0, first = 0; piece < pieces; ++piece) {
    body(first, size + (piece >= smaller));
    first += size + (piece >= smaller);
  }
}

// Of the fewest such pieces of at most kMost, calls body(run, Constant<size>) for each run of equal
// ones.
template <int kMost, class Body>
JB_INLINE void ForTileRuns(uint32_t count, Body body) {
  const uint32_t pieces = CeilDiv(count, kMost), size = count / pieces;
  const uint32_t cut = size * (pieces - count % pieces);
  for (Range run = {0, cut}; run.size() > 0; run = {run.end, count})
    WithConstant<kMost>(size + (run.begin > 0), [&](auto constant) { body(run, constant); });
}

// Calls body(first lane, vectors) for the panels that cover `lanes`.
template <class Body>
JB_INLINE void ForPanels(Range lanes, Body body) {
  const int64_t first = lanes.begin / kVectorFloats;
  const int64_t count = CeilDiv(lanes.end, kVectorFloats) - first;
  // With few registers, pairs read the fewest weights, and one panel of three takes an odd vector.
  const int64_t panels = kRegisters > 16 ? CeilDiv(count, kPanelVectors) : Max(count / 2, 1);
  ForPieces(count, panels,
            [&](int64_t vector, int64_t size) { body((first + vector) * kVectorFloats, size); });
}

// The same for dots, where each vector of a panel stands for one lane.
template <class Body>
JB_INLINE void ForDotPanels(Range lanes, Body body) {
  for (int64_t lane = lanes.begin / kDotLanes * kDotLanes; lane < lanes.end; lane += kDotLanes) {
    body(lane, Min(kDotLanes, lanes.end - lane));
  }
}

// Selects the floats of the vector at `first` that lie within `lanes`.
JB_INLINE Mask LanesWithin(Range lanes, int64_t first) {
  return FirstFloats(lanes.end - first) & ~FirstFloats(lanes.begin - first);
}

}  // namespace jb::JB_ISA
