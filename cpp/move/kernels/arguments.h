// What the planners hand to the kernels. Plain data only: an inline function here would be
// compiled for every instruction set, and the linker would keep just one of them.
#pragma once

#include <cstdint>

#include "base/integers.h"
#include "cpu/kernels.h"
#include "cpu/number_runs.h"
#include "cpu/tuning.h"

namespace jb {

// The most rows or columns that a box has, unless they are evenly spaced.
inline constexpr int kMaxBoxSide = 1024;

// Where the rows or columns of a box lie.
struct Offsets {
  // With a step, it lists only the first kLineBytes, which is as many as a tile has.
  const int64_t* table;
  int64_t step;  // 0 where they are uneven.
  int64_t even;  // Uneven ones come in groups of this many that are evenly spaced.
  int64_t largest;
};

// CopyBox copies cell (repeat, column, row) of a box
//   from src + repeat * repeat_src + column * column_src + rows[row]
//   to   dst + repeat * repeat_dst + columns[column] + row * row_dst.
// Rows are close together in the target, and columns in the source.
struct BoxStrides {
  Offsets rows, columns;
  int64_t row_dst, column_src;
  int64_t repeat_src, repeat_dst;
  Lead lead;
  bool streaming;       // For long cells.
  bool crowded;         // Too many columns share a set of the cache for a tile to take all.
  bool columns_inside;  // The order of tiles.
};

// Bytes of a cell beyond `present_bytes` and rows beyond `present_rows` are written as zeros.
struct Box {
  const char* src;
  char* dst;
  int64_t cell_bytes, present_bytes;
  int64_t rows, present_rows;
  int64_t columns, repeats;
  const char *src_begin, *src_end;  // Loads may cover all this.
};

// The part that a transfer of zeros comes from.
inline constexpr int kPadding = -1;

// Where a part's steps lie.
struct Walk {
  char* origin;
  int64_t step_stride, row_stride;
};

// The part that stands for a kernel's scratch, whose start every portion has for its own.
inline constexpr int kScratchPart = -2;

// Where a kernel writes, or reads, at each step and row of a portion.
struct Place {
  int part;
  int64_t offset, step_stride, row_stride;
};

struct CacheLine {
  alignas(kLineBytes) uint8_t bytes[kLineBytes];
};
// For each unit of a vector, its index in a load, or all ones if it has none.
using Control = CacheLine;

// A load, a store or a prefetch for each of a portion's vectors. Base 0 is the scratch. Base
// 2 * i + 1 is its team's i-th anchor, and the one after it is that anchor in the next portion.
struct Access {
  int64_t offset, stride;
  int base;
  int control;  // That swizzles a load.
};

// The union of some picks, which are swizzled loads of one stride, and perhaps of what its target
// holds. Its accesses are the picks and one store.
struct PickedVector {
  Swizzle swizzle;
  int prefetches, picks;
  bool adds;
};
inline constexpr int kMostPicks = 9;

// So many vectors interleave their elements of this width within each granule.
struct TileShape {
  int vectors, width;
};
inline constexpr TileShape kTileShapes[] = {
    {1, kGranuleBytes}, {4, 1}, {4, 2}, {4, 4}, {8, 1}, {8, 2}};
inline constexpr int kTileShapeCount = sizeof(kTileShapes) / sizeof(TileShape),
                     kMostTileVectors = 8;

// Writes its team's next vectors, and then transposes a tile of them from the scratch to as many
// further accesses. Without any, it copies `bytes` at each step.
struct Pass {
  int vectors, tile_shape;
  Place to = {}, from = {};
  int64_t bytes = 0;
  bool streaming = false;
};

// What each vector of a tile has of the scratch, after what the passes have.
inline constexpr int64_t kTileRowBytes = 2 * kMostGatheredSteps * kLineBytes + kLineBytes;

// Passes that share their sources. All take a portion of so many steps and rows in turn, so that
// they find those in the first-level cache. A last portion may be half as long again.
struct Team {
  Range passes;
  int64_t steps, rows;
  int64_t unrolled;  // The steps that one vector takes: a power of two.
  Range anchors;     // Where it first meets each of its parts.
  int64_t first_vector, first_access, first_prefetch;
};

// The lists that a table's teams point into.
struct Program {
  const Pass* passes;
  const PickedVector* vectors;
  const Access* accesses;
  const Control* controls;
  const Place* anchors;
  bool prefetches;
};

// For FillBursts. Parts are numbered as `walks` are.
struct Bursts : Program {
  const Team* teams;
  int64_t count;
  const Walk* walks;
  int64_t steps, rows;
  uintptr_t* bases;  // Room for those of any team.
  // Where the next call starts.
  const Team* next_team;
  const Walk* next_walks;
};

}  // namespace jb
