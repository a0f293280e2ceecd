// The ways to copy a box.
#pragma once

#include "move/kernels/arguments.h"

namespace jb::JB_ISA {

// Cell by cell. Takes any box.
void CopyCells(const BoxStrides& strides, const Box& box);

// In register tiles. Returns false, having done nothing, for a box that suits no tile.
bool TransposeBox(const BoxStrides& strides, const Box& box);

}  // namespace jb::JB_ISA
