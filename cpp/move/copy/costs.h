// Chooses the engine for a strided copy.
#pragma once

#include "layout/tensor.h"
#include "move/copy/plan.h"

namespace jb {

// Whether the gather engine would do a copy of `bytes` sooner than the boxes of its plan.
bool GatherIsFaster(const CopyPlan& plan, const View& source, int64_t bytes);

}  // namespace jb
