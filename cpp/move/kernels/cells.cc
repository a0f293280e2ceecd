// Copies boxes whose cells are long, padded or strided.
#include <type_traits>

#include "move/kernels/box.h"
#include "move/kernels/runs.h"

namespace jb::JB_ISA {
namespace {

template <class Copy>
[[gnu::noinline]] void ForEachShortCell(const BoxStrides s, const Box box,
                                        Lookahead& lookahead, const Copy copy) {
  Prefetcher prefetcher(lookahead);
  const int64_t bytes = box.cell_bytes, pace = PaceOf(Min(bytes, kPaceBytes));
  // Rows go inside, unless they are too few to pay for a loop.
  const bool rows_inside = box.rows >= kLoopedRows || box.rows >= box.columns;
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    const char* src = box.src + repeat * s.repeat_src;
    char* dst = box.dst + repeat * s.repeat_dst;
    if (rows_inside) {
      for (int64_t column = 0; column < box.columns; ++column) {
        const char* from = src + column * s.column_src;
        char* to = dst + s.column_dst[column];
        PacedLoop(box.rows, bytes, pace, prefetcher, [&](int64_t row) JB_INLINE_LAMBDA {
          copy(to + row * s.row_dst, from + s.row_src[row]);
        });
      }
    } else {
      for (int64_t row = 0; row < box.rows; ++row) {
        const char* from = src + s.row_src[row];
        char* to = dst + row * s.row_dst;
        PacedLoop(box.columns, bytes, pace, prefetcher, [&](int64_t column) JB_INLINE_LAMBDA {
          copy(to + s.column_dst[column], from + column * s.column_src);
        });
      }
    }
  }
}

void CopyLongCells(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t column = 0; column < box.columns; ++column) {
      const char* src = box.src + repeat * s.repeat_src + column * s.column_src;
      char* dst = box.dst + repeat * s.repeat_dst + s.column_dst[column];
      for (int64_t row = 0; row < box.rows; ++row) {
        CopyLongRun(dst + row * s.row_dst, src + s.row_src[row], box.present_bytes, s.streaming,
                    prefetcher);
      }
    }
  }
}

[[gnu::noinline, gnu::cold]] void CopyPadded(char* dst, const char* src, int64_t present,
                                             int64_t bytes) {
  __builtin_memcpy(dst, src, present);
  __builtin_memset(dst + present, 0, bytes - present);
}

// Cells that fit a register are loaded whole and masked. Returns false for other sizes.
template <int kBytes = 4>
bool CopyMaskedCells(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  if constexpr (kBytes > kVectorBytes) {
    return false;
  } else {
    if (box.cell_bytes != kBytes) return CopyMaskedCells<2 * kBytes>(s, box, lookahead);
    using Cell = std::conditional_t<kBytes == 4, uint32_t,
                                    std::conditional_t<kBytes == 8, uint64_t, Bytes<kBytes>>>;
    const int64_t present = box.present_bytes;
    Cell ones = {};
    __builtin_memset(&ones, 0xff, present);
    const auto copy = [present, mask = ones, end = s.src_end](char* dst, const char* src)
                          JB_INLINE_LAMBDA {
                            if (__builtin_expect(end - src < kBytes, 0)) {
                              return CopyPadded(dst, src, present, kBytes);
                            }
                            Cell cell;
                            __builtin_memcpy(&cell, src, kBytes);
                            Store(dst, cell & mask);
                          };
    ForEachShortCell(s, box, lookahead, copy);
    return true;
  }
}

void ZeroRows(const BoxStrides& s, const Box& box, int64_t first_row, Lookahead& lookahead) {
  int64_t bytes = box.cell_bytes, rows = box.rows - first_row, columns = box.columns;
  if (s.row_dst == bytes) bytes *= rows, rows = 1;
  if (rows == 1 && s.even_column_dst == bytes) bytes *= columns, columns = 1;
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      char* dst = box.dst + repeat * s.repeat_dst + row * s.row_dst;
      for (int64_t column = 0; column < columns; ++column) {
        ZeroRun(dst + s.column_dst[column], bytes, s.streaming, prefetcher);
      }
    }
  }
}

}  // namespace

void CopyCells(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  const bool padded = box.present_bytes < box.cell_bytes;
  if (padded && CopyMaskedCells(s, box, lookahead)) return;
  if (box.present_bytes >= kPaceBytes) {
    CopyLongCells(s, box, lookahead);
  } else {
    WithShortCopier(box.present_bytes, [&](const auto& copy) {
      ForEachShortCell(s, box, lookahead, copy);
    });
  }
  if (!padded) return;
  Box padding = box;
  padding.dst += box.present_bytes;
  padding.cell_bytes -= box.present_bytes;
  ZeroRows(s, padding, 0, lookahead);
}

void StreamRun(char* dst, const char* src, int64_t bytes) {
  Lookahead nothing = {};
  Prefetcher prefetcher(nothing);
  CopyRun(dst, src, bytes, true, prefetcher);
}

void CopyBox(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  if (box.present_rows == 0) return ZeroRows(s, box, 0, lookahead);
  if (TransposeBox(s, box, lookahead)) return;
  if (box.present_rows == box.rows) return CopyCells(s, box, lookahead);
  Box present = box;
  present.rows = box.present_rows;
  CopyBox(s, present, lookahead);
  ZeroRows(s, box, box.present_rows, lookahead);
}

}  // namespace jb::JB_ISA
