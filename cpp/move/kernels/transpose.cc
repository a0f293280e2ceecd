// Copies boxes of small cells whose rows are contiguous in the target and columns in the source.
#include "move/kernels/box.h"
#include "move/kernels/runs.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// The most vectors in one tile: as many as there are registers.
constexpr int kMostRows = kVectorBytes == 64 ? 32 : 16;

int64_t LargestOf(const int64_t* values, int count) {
  int64_t largest = 0;
  for (int i = 0; i < count; ++i) largest = values[i] > largest ? values[i] : largest;
  return largest;
}

// For the last tiles of a buffer, whose vector loads would run past its end.
[[gnu::noinline, gnu::cold]] void CopySlowly(const BoxStrides& s, const Box& box, int64_t repeat,
                                             int64_t first_row, int64_t rows, int64_t first_column,
                                             int64_t columns) {
  BoxStrides strides = s;
  strides.row_src += first_row;
  strides.column_dst += first_column;
  Box tile = box;
  tile.src += repeat * s.repeat_src + first_column * s.column_src;
  tile.dst += repeat * s.repeat_dst + first_row * s.row_dst;
  tile.rows = tile.present_rows = Min(rows, box.present_rows - first_row);
  tile.columns = columns;
  tile.repeats = 1;
  Lookahead nothing = {};
  CopyCells(strides, tile, nothing);
  tile.dst += tile.present_rows * s.row_dst;
  tile.rows = rows - tile.present_rows;
  tile.present_rows = 0;
  if (tile.rows > 0) CopyBox(strides, tile, nothing);
}

// Few rows become one contiguous run, as from nchw to nChw16c.
template <int kWidth, int kRows>
[[gnu::noinline]] void Interleave(const BoxStrides s, const Box box, Lookahead& lookahead) {
  const int64_t row_bytes = box.columns * kWidth, last_row = s.row_src[box.present_rows - 1];
  // Absent rows read zeros, without a branch that compilers would copy the whole tile for.
  uintptr_t offsets[kRows], present[kRows];
  for (int i = 0; i < kRows; ++i) {
    offsets[i] = i < box.present_rows ? s.row_src[i] : Address(kZeros);
    present[i] = -uintptr_t{i < box.present_rows};
  }
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    const char* src = box.src + repeat * s.repeat_src;
    for (int64_t at = 0; at < row_bytes; at += kVectorBytes) {
      char* dst = box.dst + repeat * s.repeat_dst + at * kRows;
      const int64_t bytes = Min(row_bytes - at, kVectorBytes) * kRows;
      if (s.src_end - src < last_row + at + kVectorBytes) {
        CopySlowly(s, box, repeat, 0, kRows, at / kWidth, bytes / kRows / kWidth);
        continue;
      }
      prefetcher.Tile<kRows * kVectorBytes>();
      Bytes<> out[kRows];
      const auto row = [&](int i) JB_INLINE_LAMBDA {
        return Load(reinterpret_cast<const char*>(offsets[i] + (Address(src + at) & present[i])));
      };
      Interleaver<kWidth, kRows>::Interleave(row, out);
      Bytes<> last = {};
      JB_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (bytes < (i + 1) * kVectorBytes) {
          last = out[i];
          break;
        }
        Store(dst + i * kVectorBytes, out[i]);
      }
      if (const int64_t rest = bytes & (kVectorBytes - 1)) {
        StoreFirst(dst + bytes - rest, last, rest);
      }
    }
  }
}

// One contiguous run becomes few columns, as from nChw16c to nchw. Only the box's are stored.
template <int kWidth, int kColumns>
[[gnu::noinline]] void Deinterleave(const BoxStrides s, const Box box, Lookahead& lookahead) {
  const int64_t column_bytes = box.rows * kWidth, bytes = Min(column_bytes, kVectorBytes);
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t next = 0; next < column_bytes; next += kVectorBytes) {
      const int64_t at = Min(next, column_bytes - bytes);  // The last tile overlaps.
      const char* src = box.src + repeat * s.repeat_src + at * kColumns;
      char* dst = box.dst + repeat * s.repeat_dst + at;
      if (s.src_end - src < kColumns * kVectorBytes) {
        CopySlowly(s, box, repeat, at / kWidth, bytes / kWidth, 0, box.columns);
        continue;
      }
      prefetcher.Tile<kColumns * kVectorBytes>();
      Bytes<> out[kColumns];
      Interleaver<kWidth, kColumns>::Deinterleave(
          [&](int i) JB_INLINE_LAMBDA { return Load(src + i * kVectorBytes); }, out);
      if (bytes == kVectorBytes) {
        JB_UNROLL
        for (int i = 0; i < kColumns; ++i) {
          if (i < box.columns) Store(dst + s.column_dst[i], out[i]);
        }
      } else {
        JB_UNROLL
        for (int i = 0; i < kColumns; ++i) {
          if (i < box.columns) StoreFirst(dst + s.column_dst[i], out[i], bytes);
        }
      }
    }
  }
}

// Tiles of a vector each way, for cells wide enough that those fit the registers.
template <int kWidth>
[[gnu::noinline]] void TransposeSquare(const BoxStrides s, const Box box, Lookahead& lookahead) {
  constexpr int kSide = kVectorBytes / kWidth;
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t next_column = 0; next_column < box.columns; next_column += kSide) {
      const int64_t column = Min(next_column, box.columns - kSide);
      const char* src = box.src + repeat * s.repeat_src + column * kWidth;
      for (int64_t next_row = 0; next_row < box.rows; next_row += kSide) {
        const int64_t row = Min(next_row, box.rows - kSide);
        prefetcher.Tile<kSide * kVectorBytes>();
        Bytes<> out[kSide];
        Interleaver<kWidth, kSide>::Interleave(
            [&](int i) JB_INLINE_LAMBDA { return Load(src + s.row_src[row + i]); }, out);
        char* dst = box.dst + repeat * s.repeat_dst + row * kWidth;
        JB_UNROLL
        for (int i = 0; i < kSide; ++i) Store(dst + s.column_dst[column + i], out[i]);
      }
    }
  }
}

// Tiles of a vector of rows by a granule of columns, loaded by granules. The last tiles overlap.
template <int kWidth, int kBytes>
[[gnu::noinline]] void TransposeTall(const BoxStrides s, const Box box, Lookahead& lookahead) {
  constexpr int kColumns = kGranuleBytes / kWidth, kRows = kBytes / kWidth;
  const int64_t columns = Min(box.columns, kColumns);
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t next_column = 0; next_column < box.columns; next_column += kColumns) {
      const int64_t column = Min(next_column, box.columns - columns);
      const char* src = box.src + repeat * s.repeat_src + column * kWidth;
      for (int64_t next_row = 0; next_row < box.rows; next_row += kRows) {
        const int64_t row = Min(next_row, box.rows - kRows);
        if (columns < kColumns && s.src_end - src < s.row_src[box.rows - 1] + kGranuleBytes &&
            s.src_end - src < LargestOf(s.row_src + row, kRows) + kGranuleBytes) {
          CopySlowly(s, box, repeat, row, kRows, column, columns);
          continue;
        }
        prefetcher.Tile<kColumns * kBytes>();
        Bytes<kBytes> v[kColumns];
        JB_UNROLL
        for (int i = 0; i < kColumns; ++i) {
          v[i] = LoadGranules<kBytes>(src, s.row_src + row + i, kColumns);
        }
        Transpose<kWidth, kGranuleBytes, kColumns>(v);
        char* dst = box.dst + repeat * s.repeat_dst + row * kWidth;
        JB_UNROLL
        for (int i = 0; i < kColumns; ++i) {
          if (i >= columns) break;
          Store(dst + s.column_dst[column + i], v[i]);
        }
      }
    }
  }
}

// Tiles of a granule of rows by a vector of columns, stored by granules. The last tiles overlap.
template <int kWidth>
[[gnu::noinline]] void TransposeWide(const BoxStrides s, const Box box, Lookahead& lookahead) {
  constexpr int kRows = kGranuleBytes / kWidth, kColumns = kVectorBytes / kWidth;
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    for (int64_t next_column = 0; next_column < box.columns; next_column += kColumns) {
      const int64_t column = Min(next_column, box.columns - kColumns);
      const char* src = box.src + repeat * s.repeat_src + column * kWidth;
      for (int64_t next_row = 0; next_row < box.rows; next_row += kRows) {
        const int64_t row = Min(next_row, box.rows - kRows);
        prefetcher.Tile<kRows * kVectorBytes>();
        Bytes<> v[kRows];
        JB_UNROLL
        for (int i = 0; i < kRows; ++i) v[i] = Load(src + s.row_src[row + i]);
        Transpose<kWidth, kGranuleBytes, kRows>(v);
        char* dst = box.dst + repeat * s.repeat_dst + row * kWidth;
        JB_UNROLL
        for (int i = 0; i < kRows; ++i) StoreGranules(dst, s.column_dst + column + i, kRows, v[i]);
      }
    }
  }
}

// For a side of 2, 4, 8... cells that fits a vector and is packed tightly.
template <int kWidth, int kCount = 2>
bool TransposeNarrow(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  constexpr int kBytes = kCount * kWidth;
  if constexpr (kCount > kMostRows || kBytes > kVectorBytes) {
    return false;
  } else {
    if (box.rows == kCount && s.even_column_dst == kBytes) {
      Interleave<kWidth, kCount>(s, box, lookahead);
    } else if (s.even_row_src == kBytes && box.columns <= kCount && box.present_rows == box.rows) {
      Deinterleave<kWidth, kCount>(s, box, lookahead);
    } else {
      return TransposeNarrow<kWidth, 2 * kCount>(s, box, lookahead);
    }
    return true;
  }
}

template <int kWidth = 1>
bool TransposeCells(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  if constexpr (kWidth > kGranuleBytes) {
    return false;
  } else {
    if (box.cell_bytes != kWidth) return TransposeCells<2 * kWidth>(s, box, lookahead);
    if (TransposeNarrow<kWidth>(s, box, lookahead)) return true;
    if (box.present_rows < box.rows || box.rows * kWidth < kGranuleBytes) return false;
    if constexpr (kVectorBytes > kGranuleBytes && kVectorBytes / kWidth <= kMostRows) {
      if (Min(box.rows, box.columns) * kWidth >= kVectorBytes) {
        TransposeSquare<kWidth>(s, box, lookahead);
        return true;
      }
    }
    if (box.rows * kWidth >= kVectorBytes) {
      TransposeTall<kWidth, kVectorBytes>(s, box, lookahead);
    } else if constexpr (kVectorBytes > kGranuleBytes) {
      if (box.columns * kWidth >= kVectorBytes) {
        TransposeWide<kWidth>(s, box, lookahead);
      } else {
        TransposeTall<kWidth, kGranuleBytes>(s, box, lookahead);
      }
    }
    return true;
  }
}

}  // namespace

bool TransposeBox(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  return box.present_bytes == box.cell_bytes && s.row_dst == box.cell_bytes &&
         s.column_src == box.cell_bytes && TransposeCells(s, box, lookahead);
}

}  // namespace jb::JB_ISA
