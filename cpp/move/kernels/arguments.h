// What the planners hand to the kernels. Plain data only: an inline function here would be
// compiled for every instruction set, and the linker would keep just one of them.
#pragma once

#include <cstdint>

#include "base/integers.h"
#include "cpu/kernels.h"
#include "cpu/tuning.h"

namespace jb {

// From what a kernel reads and writes to what it will soon. It prefetches that, unless both are 0.
struct Lead {
  int64_t src, dst;
};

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

// Contiguous bytes of a source, which a table copies at each step.
struct Transfer {
  int source;
  int64_t offset, bytes;
};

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

// For each unit of a vector, its index in a load, or all ones if it has none.
struct Control {
  alignas(kLineBytes) uint8_t bytes[kLineBytes];
};

// One load, and the control that swizzles it.
struct Pick {
  int64_t offset;
  int source, control;
};

// A pass writes the union of its picks to one vector of a burst, or adds it to what is there.
// A tile's pass makes `picks` vectors instead, each from one pick of every round. It interleaves
// their elements within each granule, and writes them to the offsets of as many further picks.
struct PassShape {
  int picks;
  bool adds;
  int tile_width;  // Of those elements.
};
inline constexpr PassShape kPassShapes[] = {
    {0, false, 0}, {1, false, 0}, {2, false, 0}, {3, false, 0}, {4, false, 0}, {5, false, 0},
    {6, false, 0}, {7, false, 0}, {8, false, 0}, {9, false, 0}, {2, true, 0},  {4, true, 0},
    {8, true, 0},  {4, false, 1}, {4, false, 2}, {4, false, 4}, {8, false, 1}, {8, false, 2}};
inline constexpr int kPassShapeCount = sizeof(kPassShapes) / sizeof(PassShape);
inline constexpr int kMostPicks = 9, kMostTileRounds = 4;

struct Pass {
  Place to;
  int64_t step_stride, row_stride;  // Of all its picks' sources.
  int64_t unrolled;                 // The steps that it takes at a time: a power of two.
  int first_pick, picks;
  int kind;                        // Its swizzle times kPassShapeCount, plus its shape.
  int first_source, first_target;  // Among its team's streams: what its vectors prefetch.
};
// A pass of this kind runs the filling whose index is its `first_pick`.
inline constexpr int kFills = -1;

// Writes `bytes` at each step, from consecutive transfers or else from one place.
struct Filling {
  Place to, from;
  int64_t bytes;
  Range transfers;
  bool one_run;  // Whether both places go on from step to step.
  bool streaming;
};

// The lines that lie at this offset of each step.
struct Stream {
  int part;
  int64_t offset;
};

// Passes that share their sources. All take a portion of so many steps and rows in turn, so that
// they find those in the first-level cache. A last portion may be half as long again.
struct Team {
  Range passes;
  int64_t steps, rows;
  Range sources, targets;  // Its streams, in the order of their first use.
};

// For FillBursts. Parts are numbered as `walks` are.
struct Bursts {
  const Team* teams;
  int64_t count;
  const Filling* fillings;
  const Transfer* transfers;
  const Pass* passes;
  const Pick* picks;
  const Control* controls;
  const Stream* streams;
  const Walk* walks;
  int64_t steps, rows;
  bool prefetches;
  // Where the next call starts.
  const Team* next_team;
  const Walk* next_walks;
};

// Which scale and zero point each number of a run has. With them, an integer result is quantized
// and a floating one dequantized.
enum class Scaling {
  kNone,
  kEachRun,   // One for each run.
  kPeriodic,  // Those of its position in the run, modulo the period.
};
inline constexpr int kScalings = 3;
// A period is at least this long, and its arrays repeat as many of their first values.
inline constexpr int64_t kLeastPeriod = 128;

// For ConvertNumbers: `count` runs of `length` numbers.
struct NumberRuns {
  Number from, to;
  const char* src;
  char* dst;
  int64_t length, count, src_stride, dst_stride;
  Scaling scaling;
  const float *scale, *zero_point, *reciprocal;
  int64_t period;
  Lead lead;
};

}  // namespace jb
