// Copies boxes of small cells whose rows are contiguous in the target and columns in the source.
#include "move/kernels/box.h"
#include "move/kernels/runs.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// The most vectors in one tile: as many as there are registers.
constexpr int kMostRows = kVectorBytes == 64 ? 32 : 16;
constexpr bool kMaskedStores = kVectorBytes == 64;

// What absent rows read. It is never written, so all its pages are one.
alignas(kLineBytes) char absent_row[kStageBytes];

// A row may lie outside the source, in `absent_row`.
JB_INLINE const char* RowAt(const char* src, int64_t offset) {
  return reinterpret_cast<const char*>(Address(src) + offset);
}

// Calls tile(at) for steps of kStep that cover `count` >= kStep. The last overlaps the one before.
template <int kStep, class Tile>
JB_INLINE void ForEachTile(int64_t count, const Tile& tile) {
  for (int64_t at = 0, last = count - kStep;; at = Min(at + kStep, last)) {
    tile(at);
    if (at == last) return;
  }
}

// Whether loads may go `beyond` bytes past the last cell of the box.
bool CanRead(const BoxStrides& s, const Box& box, int64_t beyond) {
  const int64_t last_row = s.rows.step ? (box.rows - 1) * s.rows.step : s.rows.largest;
  const int64_t end = (box.repeats - 1) * s.repeat_src + last_row + box.columns * box.cell_bytes;
  return box.src_end - box.src >= end + beyond;
}

// Few rows become one contiguous run, as from nchw to nChw16c.
template <int kWidth, int kRows>
[[gnu::noinline]] void Interleave(const BoxStrides s, const Box box, Lookahead& lookahead) {
  int64_t rows[kRows];
  for (int i = 0; i < kRows; ++i) rows[i] = s.rows.table[i];
  const int64_t row_bytes = box.columns * kWidth;
  const char* src = box.src;
  char* dst = box.dst;
  Prefetcher prefetcher(lookahead);
  for (int64_t left = box.repeats; left > 0; --left, src += s.repeat_src, dst += s.repeat_dst) {
    Bytes<> out[kRows];
    const auto load = [&](int64_t at) JB_INLINE_LAMBDA {
      Interleaver<kWidth, kRows>::Interleave(
          [&](int i) JB_INLINE_LAMBDA { return Load(RowAt(Opaque(src + at), rows[i])); }, out);
    };
    if (row_bytes >= kVectorBytes) {
      ForEachTile<kVectorBytes>(row_bytes, [&](int64_t at) JB_INLINE_LAMBDA {
        prefetcher.Written(kRows * kVectorBytes);
        load(at);
        JB_UNROLL
        for (int i = 0; i < kRows; ++i) Store(dst + at * kRows + i * kVectorBytes, out[i]);
      });
      continue;
    }
    // The last store may run on into what the next repeats overwrite.
    const int64_t bytes = row_bytes * kRows;
    const bool loose = s.repeat_dst == bytes && (left - 1) * bytes >= kVectorBytes;
    prefetcher.Written(bytes);
    load(0);
    JB_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int64_t rest = bytes - i * kVectorBytes;
      if (rest > kVectorBytes || loose) {
        Store(dst + i * kVectorBytes, out[i]);
      } else {
        StoreFirst(dst + i * kVectorBytes, out[i], rest);
      }
      if (rest <= kVectorBytes) break;
    }
  }
}

// One contiguous run becomes few columns, as from nChw16c to nchw. Only the box's are stored.
template <int kWidth, int kColumns>
[[gnu::noinline]] void Deinterleave(const BoxStrides s, const Box box, Lookahead& lookahead) {
  int64_t columns[kColumns];
  for (int i = 0; i < kColumns; ++i) columns[i] = s.columns.table[Min(i, box.columns - 1)];
  const int64_t column_bytes = box.rows * kWidth;
  const char* src = box.src;
  char* dst = box.dst;
  Prefetcher prefetcher(lookahead);
  for (int64_t left = box.repeats; left > 0; --left, src += s.repeat_src, dst += s.repeat_dst) {
    // Absent columns go where the last one then overwrites them.
    const auto tile = [&](int64_t at, const auto& store) JB_INLINE_LAMBDA {
      Bytes<> out[kColumns];
      Interleaver<kWidth, kColumns>::Deinterleave(
          [&](int i) JB_INLINE_LAMBDA { return Load(src + at * kColumns + i * kVectorBytes); },
          out);
      char* to = Opaque(dst + at);
      JB_UNROLL
      for (int i = kColumns - 1; i >= 0; --i) store(to + columns[i], out[i]);
    };
    if (column_bytes >= kVectorBytes) {
      ForEachTile<kVectorBytes>(column_bytes, [&](int64_t at) JB_INLINE_LAMBDA {
        prefetcher.Written(box.columns * kVectorBytes);
        tile(at, [](char* to, Bytes<> value) JB_INLINE_LAMBDA { Store(to, value); });
      });
    } else {
      prefetcher.Written(box.columns * column_bytes);
      tile(0,
           [&](char* to, Bytes<> value) JB_INLINE_LAMBDA { StoreFirst(to, value, column_bytes); });
    }
  }
}

// A tile of kRowBytes of each column by kColumnBytes of each row. With kFew, only `count` columns
// from `first` on are stored.
template <int kWidth, int kRowBytes, int kColumnBytes, bool kFew>
JB_INLINE void TransposeTile(const char* src, const int64_t* rows, char* dst,
                             const int64_t* columns, int first, int count) {
  constexpr int kRows = kRowBytes / kWidth, kColumns = kColumnBytes / kWidth;
  if constexpr (kColumnBytes == kGranuleBytes) {
    Bytes<kRowBytes> v[kColumns];
    JB_UNROLL
    for (int i = 0; i < kColumns; ++i)
      v[i] = LoadGranules<kRowBytes>(Address(src), rows + i, kColumns);
    Transpose<kWidth, kGranuleBytes, kColumns>(v);
    JB_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      if (!kFew || static_cast<unsigned>(i - first) < static_cast<unsigned>(count)) {
        Store(dst + columns[i - first], v[i]);
      }
    }
  } else if constexpr (kRowBytes == kGranuleBytes) {
    Bytes<> v[kRows];
    JB_UNROLL
    for (int i = 0; i < kRows; ++i) v[i] = Load(RowAt(src, rows[i]));
    Transpose<kWidth, kGranuleBytes, kRows>(v);
    JB_UNROLL
    for (int i = 0; i < kRows; ++i) StoreGranules(dst, columns + i, kRows, v[i]);
  } else {
    JB_UNROLL
    for (int row = 0; row < kRows; row += kColumns) {
      Bytes<> out[kColumns];
      Interleaver<kWidth, kColumns>::Interleave(
          [&](int i) JB_INLINE_LAMBDA { return Load(RowAt(src, rows[row + i])); }, out);
      JB_UNROLL
      for (int i = 0; i < kColumns; ++i) Store(dst + columns[i] + row * kWidth, out[i]);
    }
  }
}

// With kFew, the columns are fewer than a tile's. Loads then start early where the source ends.
template <int kWidth, int kRowBytes, int kColumnBytes, bool kFew = false>
[[gnu::noinline]] void TransposeTiles(const BoxStrides s, const Box box, Lookahead& lookahead) {
  constexpr int kRows = kRowBytes / kWidth, kColumns = kColumnBytes / kWidth;
  const int count = kFew ? box.columns : kColumns;
  const int first = kFew && !CanRead(s, box, (kColumns - count) * kWidth) ? kColumns - count : 0;
  const int64_t tabled_rows = s.rows.step ? 0 : -1, tabled_columns = s.columns.step ? 0 : -1;
  Prefetcher prefetcher(lookahead);
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    ForEachTile<kColumns>(kFew ? kColumns : box.columns, [&](int64_t column) JB_INLINE_LAMBDA {
      const char* src = box.src + repeat * s.repeat_src + (column - first) * kWidth;
      char* dst = box.dst + repeat * s.repeat_dst + column * s.columns.step;
      const int64_t* columns = s.columns.table + (column & tabled_columns);
      ForEachTile<kRows>(box.rows, [&](int64_t row) JB_INLINE_LAMBDA {
        prefetcher.Written(count * kRowBytes);
        TransposeTile<kWidth, kRowBytes, kColumnBytes, kFew>(
            Opaque(src + row * s.rows.step), s.rows.table + (row & tabled_rows),
            Opaque(dst + row * kWidth), columns, first, count);
      });
    });
  }
}

// How a box is cut into tiles. Without a kernel, it cannot be.
struct Tiling {
  void (*kernel)(BoxStrides, Box, Lookahead&);
  int row_bytes, column_bytes;
  int64_t beyond;  // How far loads go past each repeat.
  int toll;        // How many tiles' time one takes.
};

template <int kWidth, int kRowBytes, int kColumnBytes, bool kFew = false>
constexpr Tiling kTiles = {TransposeTiles<kWidth, kRowBytes, kColumnBytes, kFew>, kRowBytes,
                           kColumnBytes, 0, 1};

// For a side of 2, 4, 8... cells that is packed tightly.
template <int kWidth, int kCount = 2>
Tiling NarrowTiling(const BoxStrides& s, const Box& box) {
  constexpr int kBytes = kCount * kWidth;
  if constexpr (kCount > kMostRows || kBytes > kVectorBytes) {
    return {};
  } else {
    const bool interleaves = box.rows == kCount && s.columns.step == kBytes;
    if (!interleaves && !(s.rows.step == kBytes && box.columns <= kCount)) {
      return NarrowTiling<kWidth, 2 * kCount>(s, box);
    }
    const int64_t lacking = Max(kVectorBytes - (interleaves ? box.columns : box.rows) * kWidth, 0);
    const bool stores_well = kMaskedStores || (interleaves && s.repeat_dst == box.columns * kBytes);
    const bool fits_tiles = Min(box.rows, box.columns) * kWidth >= kGranuleBytes;
    if (lacking && (box.present_rows < box.rows || (fits_tiles && !stores_well))) return {};
    const int toll = lacking && !stores_well ? 3 : 1;
    if (interleaves) return {Interleave<kWidth, kCount>, kBytes, kVectorBytes, lacking, toll};
    return {Deinterleave<kWidth, kCount>, kVectorBytes, kBytes,
            lacking * kCount + kBytes - box.columns * kWidth, toll};
  }
}

template <int kWidth = 1>
Tiling TilingOf(const BoxStrides& s, const Box& box) {
  constexpr int kVector = kVectorBytes, kGranule = kGranuleBytes;
  if constexpr (kWidth > kGranule) {
    return {};
  } else {
    if (box.cell_bytes != kWidth) return TilingOf<2 * kWidth>(s, box);
    if (s.row_dst != kWidth || s.column_src != kWidth) return {};
    if (const Tiling narrow = NarrowTiling<kWidth>(s, box); narrow.kernel) return narrow;
    const int64_t row_bytes = box.rows * kWidth, column_bytes = box.columns * kWidth;
    if (row_bytes < kGranule || kWidth == kVector) return {};
    if constexpr (kWidth < kGranule) {
      if (const int64_t lacking = kGranule - column_bytes; lacking > 0) {
        if (box.present_rows < box.rows) return {};
        if (box.src - box.src_begin < lacking && !CanRead(s, box, lacking)) return {};
        return row_bytes >= kVector ? kTiles<kWidth, kVector, kGranule, true>
                                    : kTiles<kWidth, kGranule, kGranule, true>;
      }
    }
    if constexpr (kVector > kGranule && kVector / kWidth <= kMostRows / 2) {
      // Whole lines where the rows allow, and enough work to pay for the loop.
      if (column_bytes >= kVector && row_bytes >= kVector) {
        return row_bytes >= kLineBytes ? kTiles<kWidth, kLineBytes, kVector>
                                       : kTiles<kWidth, kVector, kVector>;
      }
    }
    return row_bytes >= kVector      ? kTiles<kWidth, kVector, kGranule>
           : column_bytes >= kVector ? kTiles<kWidth, kGranule, kVector>
                                     : kTiles<kWidth, kGranule, kGranule>;
  }
}

// Repeats whose loads would leave the source are copied cell by cell.
bool TransposeCells(const BoxStrides& s, Box box, Lookahead& lookahead) {
  const Tiling tiling = TilingOf(s, box);
  if (!tiling.kernel) return false;
  Box rest = box;
  while (tiling.beyond > 0 && box.repeats > 0 && !CanRead(s, box, tiling.beyond)) --box.repeats;
  tiling.kernel(s, box, lookahead);
  if (box.repeats == rest.repeats) return true;
  rest.src += box.repeats * s.repeat_src;
  rest.dst += box.repeats * s.repeat_dst;
  rest.repeats -= box.repeats;
  CopyCells(s, rest, lookahead);
  return true;
}

}  // namespace

// What whole tiles would move in the time of one repeat, or 0 if no tile fits.
int64_t TiledBytes(const BoxStrides& s, const Box& box) {
  const auto [kernel, row_bytes, column_bytes, beyond, toll] = TilingOf(s, box);
  if (!kernel) return 0;
  const int64_t cell = box.cell_bytes;
  const int64_t tiles =
      CeilDiv(box.rows * cell, row_bytes) * CeilDiv(box.columns * cell, column_bytes);
  return toll * tiles * Max(Max(row_bytes, column_bytes), kVectorBytes) *
         Min(row_bytes, column_bytes) / cell;
}

bool TransposeBox(const BoxStrides& s, const Box& box, Lookahead& lookahead) {
  const int64_t cell = box.cell_bytes;
  if (box.present_bytes != cell) return false;
  if (box.present_rows == box.rows) return TransposeCells(s, box, lookahead);
  if (box.rows > kLineBytes || box.columns * cell > kStageBytes) return false;

  int64_t rows[kLineBytes];
  BoxStrides strides = s;
  strides.rows = {rows, 0, 1, 0};
  Box one = box;
  one.repeats = 1;
  for (int64_t repeat = 0; repeat < box.repeats; ++repeat) {
    one.src = box.src + repeat * s.repeat_src;
    one.dst = box.dst + repeat * s.repeat_dst;
    for (int i = 0; i < box.rows; ++i) {
      rows[i] = i < box.present_rows ? s.rows.table[i] : Address(absent_row) - Address(one.src);
    }
    if (!TransposeCells(strides, one, lookahead)) return false;
  }
  return true;
}

}  // namespace jb::JB_ISA
