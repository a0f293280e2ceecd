// Copies boxes whose cells are long, padded or strided.
#include "move/kernels/box.h"
#include "move/kernels/runs.h"

namespace jb::JB_ISA {
namespace {

JB_INLINE int64_t At(const Offsets& offsets, int64_t i) {
  return offsets.step ? i * offsets.step : offsets.table[i];
}

// Calls visit(dst, src, count, dst_stride, src_stride) for lines of cells that cover the box, in the
// order of the target unless the rows are too few to pay for a loop.
template <class Visit>
JB_INLINE void ForEachLine(const BoxStrides& s, const Box& box, const Visit& visit) {
  const bool along_columns = s.columns.step && box.rows < Min(kLoopedRows, box.columns);
  const int64_t even_rows = s.rows.step ? box.rows : s.rows.even;
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    const uintptr_t src = Address(box.src) + repeat * s.repeat_src;
    char* dst = box.dst + repeat * s.repeat_dst;
    if (along_columns) {
      for (int64_t row = 0; row < box.rows; ++row) {
        visit(dst + row * s.row_dst, src + At(s.rows, row), box.columns, s.columns.step, s.column_src);
      }
      continue;
    }
    const int64_t row_src = box.rows > 1 ? s.rows.table[1] : 0;
    for (int64_t column = 0; column < box.columns; ++column) {
      for (int64_t row = 0; row < box.rows; row += even_rows) {
        visit(dst + At(s.columns, column) + row * s.row_dst,
              src + column * s.column_src + s.rows.table[row], Min(even_rows, box.rows - row),
              s.row_dst, row_src);
      }
    }
  }
}

template <class Copy>
[[gnu::noinline]] void CopyShortCells(const BoxStrides s, const Box box, Lookahead& lookahead,
                                      const Copy copy) {
  Prefetcher prefetcher(lookahead);
  ForEachLine(s, box, [&](auto... line) JB_INLINE_LAMBDA {
    CopyShortRuns(line..., box.cell_bytes, prefetcher, copy);
  });
}

[[gnu::noinline]] void CopyLongCells(const BoxStrides s, const Box box, Lookahead& lookahead) {
  Prefetcher prefetcher(lookahead);
  ForEachLine(s, box, [&](char* dst, uintptr_t src, int64_t count, int64_t dst_stride,
                          int64_t src_stride) JB_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; ++i) {
      char* to = dst + i * dst_stride;
      if (box.src) {
        CopyLongRun(to, reinterpret_cast<const char*>(src + i * src_stride), box.cell_bytes,
                    s.streaming, prefetcher);
      } else {
        ZeroRun(to, box.cell_bytes, s.streaming, prefetcher);
      }
    }
  });
}

// Whole cells, which are zeros without a source.
void FillCells(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  if (box.cell_bytes >= kPaceBytes) return CopyLongCells(s, box, lookahead);
  WithShortCopier(box.cell_bytes, [&](const auto& copy) {
    if (box.src) return CopyShortCells(s, box, lookahead, copy);
    CopyShortCells(s, box, lookahead,
                   [copy](char* dst, const char*) JB_INLINE_LAMBDA { copy(dst, kZeros); });
  });
}

// Zeros the cells from `first_row` on, from `first_byte` on.
void ZeroCells(BoxStrides s, Box box, int64_t first_row, int64_t first_byte, Lookahead& lookahead) {
  box.src = nullptr;
  box.dst += first_row * s.row_dst + first_byte;
  box.rows -= first_row;
  box.cell_bytes -= first_byte;
  if (box.rows == 0 || box.cell_bytes == 0) return;
  if (s.row_dst == box.cell_bytes) box.cell_bytes *= box.rows, box.rows = 1;
  if (box.rows == 1 && s.columns.step == box.cell_bytes) box.cell_bytes *= box.columns, box.columns = 1;
  FillCells(s, box, lookahead);
}

}  // namespace

void CopyCells(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  Box present = box;
  present.rows = box.present_rows;
  present.cell_bytes = box.present_bytes;
  if (box.present_bytes < box.cell_bytes && box.cell_bytes < kPaceBytes) {
    // Short cells are quicker to zero whole, in long runs.
    ZeroCells(s, box, 0, 0, lookahead);
  } else {
    ZeroCells(s, box, box.present_rows, 0, lookahead);
    present.cell_bytes = box.cell_bytes;
    ZeroCells(s, present, 0, box.present_bytes, lookahead);
    present.cell_bytes = box.present_bytes;
  }
  if (present.rows > 0) FillCells(s, present, lookahead);
}

void StreamRun(char* dst, const char* src, int64_t bytes) {
  Lookahead nothing = {};
  Prefetcher prefetcher(nothing);
  CopyRun(dst, src, bytes, true, prefetcher);
}

void CopyBox(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  if (box.present_rows > 0) {
    if (TransposeBox(s, box, lookahead)) return;
    Box present = box;
    present.rows = box.present_rows;
    if (box.present_rows < box.rows && TransposeBox(s, present, lookahead)) {
      return ZeroCells(s, box, box.present_rows, 0, lookahead);
    }
  }
  CopyCells(s, box, lookahead);
}

}  // namespace jb::JB_ISA
