// Runs a mapping on the engine that suits it, at any run-time sizes.
#pragma once

#include "base/parallel.h"
#include "layout/sizes.h"
#include "move/gather/mapping.h"

namespace jb {

// Moves what is present, and zeros the rest. Run-time axes must have rules that keep the index.
void MoveMapped(Workers& workers, const Mapping& mapping, const Sizes& sizes);

}  // namespace jb
