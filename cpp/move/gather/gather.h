// The gather engine: any move that a mapping describes, written in the order of its targets.
#pragma once

#include "base/parallel.h"
#include "cpu/kernels.h"
#include "move/gather/mapping.h"

namespace jb {

// Writes every slot of the targets. On one thread, kernels can prefetch a `given` lookahead in
// place of their own.
void Gather(Workers& workers, const Mapping& mapping);

}  // namespace jb
