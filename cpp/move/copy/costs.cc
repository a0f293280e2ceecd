// Chooses the engine for a strided copy.
#include <cstdlib>

#include "move/copy/plan.h"

namespace jb {

bool GatherIsFaster(const CopyPlan& plan, const View& source, int64_t bytes) {
  const auto cells_of = [&](Role role) { return plan.sides[role].box_cells(); };
  const int64_t cell = cells_of(kCell) * source.width, rows = cells_of(kRows),
                columns = cells_of(kColumns);
  const int bound = plan.sides[kCell].loop.bound;
  // Boxes write such a cell twice: as zeros, and then its elements.
  const bool padded = bound != kUnbounded && plan.nest.bounds[bound].size < cells_of(kCell);
  if (cell >= (padded ? kLongCopyBytes : 2 * kGranuleBytes)) return false;

  const Kernels& kernels = ActiveKernels();
  const Box box = {source.data, nullptr, cell, cell,        rows,
                   rows,        columns, 1,    source.data, source.end};
  const double tiled = padded ? 0 : kernels.TiledBytes(plan.strides, box);
  const double by_boxes = tiled ? kTileCost * tiled / (rows * columns * cell)
                                : kLoneCellBytes * (1 + padded) / Min(cell, kGranuleBytes);

  // A vector takes a pick from each of its rows, unless one load reaches several.
  const auto [vector_bytes, swizzles] = kernels.SupportedSwizzles(ActiveFeatures());
  if (!swizzles && tiled) return false;
  const int64_t reach = swizzles <= int(cell % 2 ? Swizzle::kBytes : Swizzle::kWords16)
                            ? kGranuleBytes
                            : vector_bytes;
  const int64_t* const offsets = plan.strides.rows.table;
  double picks = 1;
  for (int64_t row = 1; row < Min(rows, vector_bytes / cell); ++row) {
    picks += double(Min(std::abs(offsets[row] - offsets[row - 1]), reach)) / reach;
  }
  const double walk = kBoxWalkBytes / (rows * columns * cell * cells_of(kRepeats));
  return (by_boxes + walk - kGatherCost - kPickCost * picks) * bytes >
         ActiveTuning().gather_setup_bytes;
}

}  // namespace jb
