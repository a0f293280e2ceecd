#include "move/copy/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace jb {

CopyPlan::CopyPlan(const View& source, const View& target, int64_t result_bytes)
    : nest(BuildNest(source, target)), tuning_(ActiveTuning()), width_(target.width) {
  strides.streaming = result_bytes / 5 * 4 >= tuning_.streaming_bytes;  // Boxes gain later.
  ChooseSides();
  const Side &rows = sides[kRows], &columns = sides[kColumns];
  const int64_t sets = kSetBytes / std::gcd(columns.loop.dst_stride, kSetBytes);
  strides.crowded = columns.tabled.empty() && Min(columns.cells(), kInnerColumns) > kWays * sets &&
                    rows.cells() * sides[kCell].cells() * width_ >= kSideBytes;
  CutSides();
  if (strides.streaming && !PlanStreaming()) {
    strides.streaming = false;
    CutSides();
  }
  for (const Loop& loop : nest.loops) outer.push_back({loop, kRoles});
  for (Role role : {kCell, kRows, kColumns, kRepeats}) {
    const Side& side = sides[role];
    const Loop& loop = side.loop;
    if (loop.bound != kUnbounded) bounded.push_back(role);
    if (side.steps == loop.extent) continue;
    outer.push_back({{CeilDiv(loop.extent, side.steps), loop.src_stride * side.steps,
                      loop.dst_stride * side.steps, loop.bound, loop.weight * side.steps},
                     role});
  }
  bounded.Sort([&](Role a, Role b) { return sides[a].loop.weight > sides[b].loop.weight; });
  outer.Sort(
      [](const RoleLoop& a, const RoleLoop& b) { return a.loop.dst_stride < b.loop.dst_stride; });

  strides.streaming &= buffered.empty();

  const auto finest = [](const Side& side) {
    return side.tabled_cells > 1 ? side.tabled[0] : side.loop;
  };
  const auto written = buffered.empty() ? &Loop::dst_stride : &Loop::scratch_stride;
  strides.row_dst = finest(rows).*written;
  strides.column_src = finest(columns).src_stride;
  strides.repeat_src = sides[kRepeats].loop.src_stride;
  strides.repeat_dst = sides[kRepeats].loop.*written;
  strides.crowded &= buffered.empty();
  strides.columns_inside = columns.box_cells() <= Min(kInnerColumns, rows.box_cells());
  strides.lead = result_bytes >= tuning_.prefetch_bytes ? ChooseLead() : Lead{};
  if (!buffered.empty()) strides.lead.dst = 0;
  strides.rows = FillTable(rows, &Loop::src_stride, row_src_);
  strides.columns = FillTable(columns, written, column_dst_);
}

// Long cells stream by themselves. Others need the scratch, and runs in the target that are whole
// lines or long. Returns false where they lack that.
bool CopyPlan::PlanStreaming() {
  if (sides[kCell].steps * width_ >= kLongCopyBytes) return true;
  SmallVector<std::pair<Loop*, Role>, kMaxLoops> loops;
  for (Role role : {kCell, kRows, kColumns, kRepeats}) {
    for (Loop& loop : sides[role].tabled) loops.push_back({&loop, kRoles});
    loops.push_back({&sides[role].loop, role});
  }
  loops.Sort([](auto a, auto b) { return a.first->dst_stride < b.first->dst_stride; });
  int64_t bytes = width_, run = width_, starts = 0;
  for (const auto& [loop, role] : loops) {
    const int64_t extent = role == kRoles ? loop->extent : sides[role].steps;
    if (loop->dst_stride == run) {
      run *= extent;
    } else if (extent > 1) {
      starts |= loop->dst_stride;
    }
    loop->scratch_stride = bytes;
    bytes *= extent;
    if (loop->extent > 1) buffered.push_back({*loop, role});
  }
  const bool whole_lines = run >= kLongCopyBytes && (starts | run) % kLineBytes == 0;
  if (bytes > kScratchBytes || (!whole_lines && run < tuning_.streamed_run_bytes)) buffered = {};
  return !buffered.empty();
}

void CopyPlan::ChooseSides() {
  Loops& loops = nest.loops;
  const auto take_finest = [&](int64_t Loop::* stride) {
    int best = -1;
    for (int i = 0; i < loops.size(); ++i) {
      if (best < 0 || loops[i].*stride < loops[best].*stride) best = i;
    }
    return best < 0 ? kSingleStep : loops.Take(best);
  };
  if (!loops.empty() && loops[0].src_stride == width_ && loops[0].dst_stride == width_) {
    sides[kCell].loop = loops.Take(0);
  }
  Side &rows = sides[kRows], &columns = sides[kColumns];
  rows.loop = take_finest(&Loop::dst_stride);
  columns.loop = take_finest(&Loop::src_stride);
  for (bool extended = true; extended;) {
    // Both sides may want the same loop: the shorter needs it more.
    extended = rows.cells() < columns.cells() ? Extend(kRows) || Extend(kColumns)
                                              : Extend(kColumns) || Extend(kRows);
  }
  // Few repeats of a small transpose would not pay for a box.
  const bool small =
      sides[kCell].cells() * rows.cells() * columns.cells() * width_ < kLeastBoxBytes;
  const auto repeats = std::find_if(loops.begin(), loops.end(), [&](const Loop& loop) {
    return !small || loop.extent >= kLoopedSteps;
  });
  sides[kRepeats].loop =
      repeats == loops.end() ? take_finest(&Loop::dst_stride) : loops.Take(repeats - loops.begin());
}

// Adds to a short side the loop that continues it in memory.
bool CopyPlan::Extend(Role role) {
  Side& side = sides[role];
  const auto stride = role == kRows ? &Loop::dst_stride : &Loop::src_stride;
  const auto across = role == kRows ? &Loop::src_stride : &Loop::dst_stride;
  // The best tiles for a narrow side need the other to be evenly spaced.
  const int64_t other =
      sides[role == kRows ? kColumns : kRows].cells() * sides[kCell].cells() * width_;
  const int64_t bytes = side.loop.*stride * side.loop.extent;
  const int64_t narrow = bytes < kLineBytes ? kGranuleBytes / 2 : kLineBytes;
  if (other > 0 && narrow % other == 0 && side.loop.*across == other) return false;
  if (side.loop.bound != kUnbounded || side.loop.extent == 1) return false;
  // An empty source has strides of 0, which would continue one another without end.
  if (bytes == 0 || bytes >= kSideBytes) return false;
  for (int i = 0; i < nest.loops.size(); ++i) {
    if (nest.loops[i].*stride != bytes) continue;
    side.tabled.push_back(side.loop);
    side.tabled_cells *= side.loop.extent;
    side.loop = nest.loops.Take(i);
    return true;
  }
  return false;
}

void CopyPlan::CutSides() {
  // Cuts a side into equal pieces of about `wanted` cells and whole lines, and returns their cells.
  const auto cut = [](Side& side, int64_t wanted, int64_t cell_bytes, int64_t most) {
    const int64_t extent = side.loop.extent, tabled_cells = side.tabled_cells;
    side.steps = extent;
    if (extent * tabled_cells > std::min(wanted + wanted / 2, most)) {
      const int64_t line = kLineBytes / std::gcd(cell_bytes * tabled_cells, kLineBytes);
      const int64_t pieces = CeilDiv(extent * tabled_cells, std::max<int64_t>(wanted, 1));
      side.steps =
          std::min({CeilDiv(CeilDiv(extent, pieces), line) * line, extent, most / tabled_cells});
    }
    return side.steps * tabled_cells;
  };
  const int64_t box = BoxBytes(tuning_, strides.streaming || strides.crowded);
  const int64_t cell_bytes = cut(sides[kCell], box / width_, width_, 2 * box) * width_;
  int64_t cells = box / cell_bytes;
  // A square box gives both sides the longest runs, unless one side is short enough to take whole.
  const bool fewer_rows = sides[kRows].cells() <= sides[kColumns].cells();
  Side &shorter = sides[fewer_rows ? kRows : kColumns],
       &longer = sides[fewer_rows ? kColumns : kRows];
  const int64_t edge = static_cast<int64_t>(std::sqrt(cells));
  const auto most = [&](const Side& side) { return side.tabled.empty() ? 2 * box : kMaxBoxSide; };
  cells /= cut(shorter, shorter.cells() <= 2 * edge ? 2 * edge : edge, cell_bytes, most(shorter));
  cells /= cut(longer, Min(cells, most(longer)), cell_bytes, most(longer));
  cut(sides[kRepeats], cells, kLineBytes, 2 * box);
}

Offsets CopyPlan::FillTable(const Side& side, int64_t Loop::* stride, int64_t* table) const {
  int64_t size = 1;
  table[0] = 0;
  const auto multiply = [&](int64_t count, int64_t step) {
    for (int64_t i = size; i < size * count; ++i) table[i] = table[i - size] + step;
    size *= count;
  };
  const int64_t step = side.loop.*stride;
  if (side.tabled.empty()) {
    for (int64_t i = 1; i < Min(side.steps, kLineBytes); ++i) table[i] = i * step;
    return {table, step, side.steps, 0};
  }
  for (const Loop& loop : side.tabled) multiply(loop.extent, loop.*stride);
  multiply(side.steps, step);
  return {table, 0, side.tabled[0].extent, table[size - 1]};
}

// Some steps of the outermost loop whose one step leaves room in the first-level cache.
Lead CopyPlan::ChooseLead() const {
  const bool inside = strides.columns_inside && sides[kCell].steps * width_ <= kGranuleBytes;
  Lead lead = {};
  int64_t bytes = width_;
  const auto consider = [&](const Loop& loop, int64_t extent) {
    const int64_t steps = CeilDiv(tuning_.lead_bytes, bytes);
    if (extent > 1 && bytes <= kLeadRange * tuning_.lead_bytes)
      lead = {steps * loop.src_stride, steps * loop.dst_stride};
    bytes *= extent;
  };
  for (Role role : {kCell, inside ? kColumns : kRows, inside ? kRows : kColumns, kRepeats}) {
    bytes *= sides[role].tabled_cells;
    consider(sides[role].loop, sides[role].steps);
  }
  return lead;
}

}  // namespace jb
