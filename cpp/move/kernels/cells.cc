// Copies boxes whose cells are long, padded or strided.
#include "move/kernels/box.h"
#include "move/kernels/runs.h"

namespace jb::JB_ISA {
namespace {

// Whole cells, which are zeros without a source. They are written in the order of the target,
// unless the rows are too few to pay for a loop.
void FillCells(const BoxStrides& s, const Box& box) {
  RunCopier* const copy = CopierOf(box.cell_bytes);
  // One call takes as many rows and columns as are evenly spaced.
  const int64_t rows = s.rows.step || !box.src ? box.rows : s.rows.even;
  const int64_t columns = rows < box.rows ? 1 : s.columns.step ? box.columns : s.columns.even;
  const int64_t row_src = box.rows > 1 ? s.rows.table[1] : 0;
  const int64_t column_dst = box.columns > 1 ? s.columns.table[1] : 0;
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t column = 0; column < box.columns; column += columns) {
      for (int64_t row = 0; row < box.rows; row += rows) {
        char* dst = box.dst + repeat * s.repeat_dst + row * s.row_dst +
                    (s.columns.step ? column * s.columns.step : s.columns.table[column]);
        const char* src =
            !box.src ? nullptr
                     : box.src + repeat * s.repeat_src + column * s.column_src + s.rows.table[row];
        const Runs::Loop down = {Min(rows, box.rows - row), s.row_dst, row_src};
        const Runs::Loop across = {Min(columns, box.columns - column), column_dst, s.column_src};
        const bool is_flat =
            down.count < (box.cell_bytes < kLongCopyBytes ? Min(kLoopedRows, across.count) : 2);
        copy({dst, src, box.cell_bytes, is_flat ? across : down, is_flat ? down : across,
              s.streaming, s.lead});
      }
    }
  }
}

// Zeros the cells from `first_row` on, from `first_byte` on.
void ZeroCells(BoxStrides s, Box box, int64_t first_row, int64_t first_byte) {
  box.src = nullptr;
  box.dst += first_row * s.row_dst + first_byte;
  box.rows -= first_row;
  box.cell_bytes -= first_byte;
  if (box.rows == 0 || box.cell_bytes == 0) return;
  if (s.row_dst == box.cell_bytes) box.cell_bytes *= box.rows, box.rows = 1;
  if (box.rows == 1 && s.columns.step == box.cell_bytes)
    box.cell_bytes *= box.columns, box.columns = 1;
  FillCells(s, box);
}

}  // namespace

void CopyCells(const BoxStrides& s, const Box& box) {
  Box present = box;
  present.rows = box.present_rows;
  present.cell_bytes = box.present_bytes;
  if (box.present_bytes < box.cell_bytes && box.cell_bytes < kLongCopyBytes) {
    // Short cells are quicker to zero whole, in long runs.
    ZeroCells(s, box, 0, 0);
  } else {
    ZeroCells(s, box, box.present_rows, 0);
    present.cell_bytes = box.cell_bytes;
    ZeroCells(s, present, 0, box.present_bytes);
    present.cell_bytes = box.present_bytes;
  }
  if (present.rows > 0) FillCells(s, present);
}

// The best of both ways, with zeros for padding.
void CopyBox(const BoxStrides& s, const Box& box) {
  if (box.present_rows > 0) {
    if (TransposeBox(s, box)) return;
    Box present = box;
    present.rows = box.present_rows;
    if (box.present_rows < box.rows && TransposeBox(s, present)) {
      return ZeroCells(s, box, box.present_rows, 0);
    }
  }
  CopyCells(s, box);
}

}  // namespace jb::JB_ISA
