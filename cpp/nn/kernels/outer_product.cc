// Patches times output gradients, in register tiles: a kernel's gradient.
#include "nn/kernels/panels.h"

namespace jb::JB_ISA {
namespace {

template <int kRows, int kVectors>
[[gnu::noinline]] void OuterTile(const OuterProduct& p, const KernelRows& rows, int64_t row,
                                 int64_t lane, float* to, int64_t pitch) {
  const float* planes[kVectors];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v)
    planes[v] = p.gradient + OffsetOfLane(p.gradient_plane, lane + v * kVectorFloats);
  const int64_t source_bytes = p.source_bytes, gradient_floats = p.gradient_floats;
  Floats sums[kRows][kVectors] = {};
  for (const PixelRun *run = rows.runs, *end = run + rows.run_count; run != end; ++run) {
    uintptr_t source = run->source + row * sizeof(float);
    int64_t at = run->gradient;
    const int64_t last = at + run->count * gradient_floats;
    do {
      Prefetch(source + kGradientLeadFloats * sizeof(float));
      AddOuterProduct(sums, JB_AT(i, FloatsAt(source) + i), JB_AT(v, planes[v] + at));
      source += source_bytes;
      at = Opaque(at + gradient_floats);
    } while (at != last);
  }
  JB_UNROLL
  for (int i = 0; i < kRows; ++i, to += pitch) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) AddTo(to + v * kVectorFloats, sums[i][v]);
  }
}

}  // namespace

void MultiplyOuter(const OuterProduct& p) {
  const int64_t pitch = Blocks(p.lanes.end) * kLanes;
  ForPanels(p.lanes, [&](int64_t lane, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    for (int64_t i = 0; i < p.rows_count; ++i) {
      if (p.rows[i].run_count == 0) continue;
      ForTileRuns<kVectors>(p.rows[i].count, [&](Range run, auto tile) {
        for (int64_t row = run.begin; row < run.end; row += tile) {
          float* sums = p.sums + (i * kLanes + row) * pitch + lane;
          OuterTile<decltype(tile)::value, kVectors>(p, p.rows[i], row, lane, sums, pitch);
        }
      });
    }
  });
}

}  // namespace jb::JB_ISA
