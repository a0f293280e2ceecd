// Cuts a strided copy into boxes.
#pragma once

#include <cstdint>

#include "cpu/tuning.h"
#include "move/copy/loops.h"
#include "move/kernels/arguments.h"

namespace jb {

// The loops that a kernel runs. See Box.
enum Role { kCell, kRows, kColumns, kRepeats, kRoles };

// One side of a box: whole loops that are tabled, inside one that may be cut into pieces and end
// early.
struct Side {
  Loop loop = kSingleStep;
  SmallVector<Loop, 8> tabled;
  int64_t tabled_cells = 1;  // The product of the tabled extents.
  int64_t steps = 1;         // Those of `loop` in one box.

  int64_t cells() const { return tabled_cells * loop.extent; }
  int64_t box_cells() const { return tabled_cells * steps; }
};

struct RoleLoop {
  Loop loop;
  Role role;  // The side that it counts the steps of, or kRoles.
};

class CopyPlan {
 public:
  CopyPlan(const View& source, const View& target, int64_t result_bytes);
  CopyPlan(const CopyPlan&) = delete;

  Nest nest;
  Side sides[kRoles];
  SmallVector<Role, kRoles> bounded;       // The sides that may end early, by descending weight.
  SmallVector<RoleLoop, kMaxLoops> outer;  // The loops over boxes, innermost first.
  BoxStrides strides;
  // Unless it is empty, kernels write a box into the scratch, which these loops then stream out.
  SmallVector<RoleLoop, kMaxLoops> buffered;

 private:
  void ChooseSides();
  bool Extend(Role role);
  void CutSides();
  bool PlanStreaming();
  Offsets FillTable(const Side& side, int64_t Loop::* stride, int64_t* table) const;
  Lead ChooseLead() const;

  const Tuning& tuning_;
  const int64_t width_;
  int64_t row_src_[kMaxBoxSide], column_dst_[kMaxBoxSide];
};

// costs.cc. Whether the gather engine would do a copy of `bytes` sooner than the plan's boxes.
bool GatherIsFaster(const CopyPlan& plan, const View& source, int64_t bytes);

}  // namespace jb
