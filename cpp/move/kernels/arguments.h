// What the planners hand to the kernels. Plain data only: an inline function here would be
// compiled for every instruction set, and the linker would keep just one of them.
#pragma once

#include <cstdint>

#include "cpu/tuning.h"

namespace jb {

// Addresses, relative to a cursor's base. They are only ever prefetched.
struct AddressRange {
  uintptr_t begin, end;
};

// A position in a list of ranges.
struct Cursor {
  uintptr_t at, end, base;
  const AddressRange *next, *last;
};

// The memory that the next kernel call will touch. Kernels prefetch it in address order as they
// work, so that memory sees a plain copy whatever the order of their own accesses.
struct Lookahead {
  Cursor src, dst;
};

// The most rows or columns that a box has.
inline constexpr int kMaxBoxSide = 1024;

// CopyBox copies cell (repeat, column, row) of a box
//   from src + repeat * repeat_src + column * column_src + row_src[row]
//   to   dst + repeat * repeat_dst + column_dst[column] + row * row_dst.
// Rows are close together in the target, and columns in the source.
struct BoxStrides {
  const int64_t* row_src;
  const int64_t* column_dst;
  int64_t row_dst, column_src;
  int64_t repeat_src, repeat_dst;
  // The steps of the tables, or 0 where they are uneven.
  int64_t even_row_src, even_column_dst;
  const char* src_end;
  bool streaming;
};

// Bytes of a cell beyond `present_bytes` and rows beyond `present_rows` are written as zeros.
struct Box {
  const char* src;
  char* dst;
  int64_t cell_bytes, present_bytes;
  int64_t rows, present_rows;
  int64_t columns, repeats;
};

// The buffer that a transfer of zeros comes from.
inline constexpr int64_t kPadding = 0;

// An address in each pixel of one of a permute's buffers.
struct Place {
  int64_t buffer, offset, pixel_stride;
  int64_t lead;  // How far the address lies within its pixel.
};

// Copies one unit for each pixel. TransferUnits takes `bytes` of it from `first_byte` on.
struct Transfer {
  Place from, to;
};

// Consecutive pixels, counted from each buffer's origin.
struct Stretch {
  char* const* origins;
  int64_t first_pixel, pixels;
  bool streaming;
};

// How a gather loads a pick and swizzles it.
enum class Swizzle {
  kBytesInGranules,  // A whole vector, whose bytes stay within their 16-byte granules.
  kBytesOfGranule,   // 16 bytes, which can go anywhere.
  kWords16,          // A whole vector of 2-byte words.
  kWords32,          // A whole vector of 4-byte words.
};

// What an instruction set can gather with. `vector_bytes` is 0 if it has no byte swizzle.
struct GatherSupport {
  int vector_bytes;
  bool words16, words32;
};

// One load, and for each result word its index in that load, or all ones if it has none.
struct Pick {
  uint8_t control[64];
  Place from;
};

// One result vector, or its first `bytes`: the union of the next `picks` picks.
struct Gathered {
  Place to;
  int picks, bytes;
  bool even;  // Whether all its picks have its own pixel stride.
};

// For RunGather. Each vector covers `step_pixels` pixels. A stretch has at least that many, and
// starts at 0.
struct Gather {
  Swizzle swizzle;
  int64_t step_pixels;
  const Gathered* vectors;
  int64_t count;
  const Pick* picks;
};

}  // namespace jb
