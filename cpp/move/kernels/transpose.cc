// Copies boxes of small cells whose rows are contiguous in the target and columns in the source.
#include "move/kernels/box.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// The most vectors in one tile: as many as there are registers.
constexpr int kMostRows = kVectorBytes == 64 ? 32 : 16;
constexpr bool kMaskedStores = kVectorBytes == 64;

// What absent rows read. It is never written, so all its pages are one.
alignas(kLineBytes) char absent_row[kScratchBytes];

// Gives the addresses of a tile's rows or columns in turn. Even ones need no table, whose loads
// would take the place of those that fetch data.
template <bool kEven>
struct Addresses {
  uintptr_t at;  // Not a pointer, since a row may lie outside the source, in `absent_row`.
  const int64_t* table;
  int64_t step;

  JB_INLINE char* Next() {
    const uintptr_t next = kEven ? at : at + *table++;
    if constexpr (kEven) at = Opaque(at + step);
    return reinterpret_cast<char*>(next);
  }
};

// Prefetches the lines that lie `lead` beyond kCount rows or columns, or beyond so many adjacent
// bytes.
template <int kCount, bool kEven>
JB_INLINE void PrefetchEach(Addresses<kEven> each, int64_t lead) {
  // Or else the compiler would keep the offsets for the tile, and spill them.
  each.at += lead, each.table = Opaque(each.table);
  JB_UNROLL
  for (int i = 0; i < kCount; ++i) Prefetch(Address(each.Next()));
}

template <int kBytes>
JB_INLINE void PrefetchRun(const char* first, int64_t lead) {
  JB_UNROLL
  for (int at = 0; at < kBytes; at += kLineBytes) Prefetch(first, lead + at);
}

// Whether a side that advances by kBytes has come to another line.
template <int kBytes>
JB_INLINE bool StartsLine(uintptr_t at) {
  return kBytes >= kLineBytes || at % kLineBytes < kBytes;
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

// Calls copy(src, dst, left) for each repeat, of which `left` follow.
template <class Copy>
JB_INLINE void ForEachRepeat(const BoxStrides& s, const Box& box, const Copy& copy) {
  const char* src = box.src;
  char* dst = box.dst;
  for (int64_t left = box.repeats; left-- > 0; src += s.repeat_src, dst += s.repeat_dst)
    copy(src, dst, left);
}

// Few rows become one contiguous run, as from nchw to nChw16c.
template <int kWidth, int kRows, bool kEven>
[[gnu::noinline]] void Interleave(const BoxStrides s, const Box box) {
  ForEachRepeat(s, box, [&](const char* src, char* dst, int64_t) JB_INLINE_LAMBDA {
    ForEachTile<kVectorBytes>(box.columns * kWidth, [&](int64_t at) JB_INLINE_LAMBDA {
      Addresses<kEven> rows = {Opaque(Address(src + at)), s.rows.table, s.rows.step};
      if (s.lead.src && StartsLine<kVectorBytes>(at)) PrefetchEach<kRows>(rows, s.lead.src);
      if (s.lead.dst) PrefetchRun<kRows * kVectorBytes>(dst + at * kRows, s.lead.dst);
      Bytes<> out[kRows];
      Interleaver<kWidth, kRows>::Interleave(rows, out);
      JB_UNROLL
      for (int i = 0; i < kRows; ++i) Store(dst + at * kRows + i * kVectorBytes, out[i]);
    });
  });
}

// The same for rows that are shorter than a vector.
template <int kWidth, int kRows>
[[gnu::noinline]] void InterleaveShort(const BoxStrides s, const Box box) {
  const int64_t bytes = box.columns * kWidth * kRows;
  ForEachRepeat(s, box, [&](const char* src, char* dst, int64_t left) JB_INLINE_LAMBDA {
    // The last store may run on into what the next repeats overwrite.
    const bool loose = s.repeat_dst == bytes && left * bytes >= kVectorBytes;
    Addresses<false> rows = {Opaque(Address(src)), s.rows.table, 0};
    if (s.lead.src) PrefetchEach<kRows>(rows, s.lead.src);
    if (s.lead.dst) PrefetchRun<kRows * kVectorBytes>(dst, s.lead.dst);
    Bytes<> out[kRows];
    Interleaver<kWidth, kRows>::Interleave(rows, out);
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
  });
}

// One contiguous run becomes few columns, as from nChw16c to nchw. Only the box's are stored, and
// kEven needs all. With kShort, they are shorter than a vector.
template <int kWidth, int kColumns, bool kEven, bool kShort = false>
[[gnu::noinline]] void Deinterleave(const BoxStrides s, const Box box) {
  // Stores run from the last column to the first, so the last present one overwrites the absent.
  int64_t offsets[kColumns];
  for (int i = 0; !kEven && i < kColumns; ++i)
    offsets[i] = s.columns.table[Min(kColumns - 1 - i, box.columns - 1)];
  const int64_t column_bytes = box.rows * kWidth, stored = kShort ? column_bytes : kVectorBytes;
  ForEachRepeat(s, box, [&](const char* src, char* dst, int64_t) JB_INLINE_LAMBDA {
    ForEachTile<kVectorBytes>(
        kShort ? kVectorBytes : column_bytes, [&](int64_t at) JB_INLINE_LAMBDA {
          if (s.lead.src) PrefetchRun<kColumns * kVectorBytes>(src + at * kColumns, s.lead.src);
          Bytes<> out[kColumns];
          Interleaver<kWidth, kColumns>::Deinterleave(src + at * kColumns, out);
          Addresses<kEven> columns = {Opaque(Address(dst + at)), offsets, s.columns.step};
          if (s.lead.dst && StartsLine<kVectorBytes>(at))
            PrefetchEach<kColumns>(columns, s.lead.dst);
          JB_UNROLL
          for (int i = 0; i < kColumns; ++i) {
            const Bytes<> value = out[kEven ? i : kColumns - 1 - i];
            kShort ? StoreFirst(columns.Next(), value, stored) : Store(columns.Next(), value);
          }
        });
  });
}

// A tile of kRowBytes of each column by kColumnBytes of each row. With kFew, only `count` columns
// from `first` on are stored.
template <int kWidth, int kRowBytes, int kColumnBytes, bool kFew, bool kEven>
JB_INLINE void TransposeTile(Addresses<kEven> rows, Addresses<kEven> columns, int first,
                             int count) {
  constexpr int kRows = kRowBytes / kWidth, kColumns = kColumnBytes / kWidth;
  if constexpr (kColumnBytes == kGranuleBytes) {
    constexpr int kBytes = Min(kRowBytes, kVectorBytes);
    Bytes<kBytes> v[kRowBytes / kBytes][kColumns] = {};
    JB_UNROLL
    for (auto& part : v) LoadGranules(part, rows), Transpose<kWidth, kGranuleBytes, kColumns>(part);
    JB_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      if (kFew && !Within(i - first, count)) continue;
      char* const dst = columns.Next();
      JB_UNROLL
      for (int at = 0; at < kRowBytes; at += kBytes) Store(dst + at, v[at / kBytes][i]);
    }
  } else if constexpr (kRowBytes == kGranuleBytes) {
    Bytes<> v[kRows];
    JB_UNROLL
    for (int i = 0; i < kRows; ++i) v[i] = Load(rows.Next());
    Transpose<kWidth, kGranuleBytes, kRows>(v);
    StoreGranules(v, columns);
  } else {
    JB_UNROLL
    for (int row = 0; row < kRows; row += kColumns) {
      Bytes<> out[kColumns];
      Interleaver<kWidth, kColumns>::Interleave(rows, out);
      Addresses<kEven> to = columns;
      to.at = Opaque(to.at + row * kWidth);
      JB_UNROLL
      for (int i = 0; i < kColumns; ++i) Store(to.Next(), out[i]);
    }
  }
}

// Where a tile starts, or what a row or a column adds to that.
struct Corner {
  uintptr_t src, dst;
  int64_t row, column;  // In the tables.
};

// The rows or the columns of a box, with those of one tile.
struct Direction {
  int64_t count, tile;
  Corner step;
};

// Calls tile(corner) for tiles that cover a direction. The last overlaps the one before.
template <class Tile>
JB_INLINE void ForEachCorner(Corner corner, const Direction& along, const Tile& tile) {
  for (int64_t left = along.count - along.tile;;) {
    tile(corner);
    if (left == 0) return;
    const int64_t steps = Min(left, along.tile);
    left -= steps;
    corner = {corner.src + steps * along.step.src, corner.dst + steps * along.step.dst,
              corner.row + steps * along.step.row, corner.column + steps * along.step.column};
  }
}

// With kFew, the columns are fewer than a tile's. Loads then start early where the source ends.
template <int kWidth, int kRowBytes, int kColumnBytes, bool kFew, bool kEven>
[[gnu::noinline]] void TransposeTiles(const BoxStrides s, const Box box) {
  constexpr int kRows = kRowBytes / kWidth, kColumns = kColumnBytes / kWidth;
  const int count = kFew ? box.columns : kColumns;
  const int first = kFew && !CanRead(s, box, (kColumns - count) * kWidth) ? kColumns - count : 0;
  const Direction rows = {box.rows, kRows, {uintptr_t(s.rows.step), kWidth, !s.rows.step, 0}};
  const Direction columns = {kFew ? kColumns : box.columns,
                             kColumns,
                             {kWidth, uintptr_t(s.columns.step), 0, !s.columns.step}};
  const bool columns_inside = kEven && !kFew && s.columns_inside && !s.crowded;
  const Direction inner = columns_inside ? columns : rows, outer = columns_inside ? rows : columns;
  ForEachRepeat(s, box, [&](const char* src, char* dst, int64_t) JB_INLINE_LAMBDA {
    const Corner origin = {Address(src) - first * kWidth, Address(dst), 0, 0};
    ForEachCorner(origin, outer, [&](Corner start) JB_INLINE_LAMBDA {
      ForEachCorner(start, inner, [&](Corner at) JB_INLINE_LAMBDA {
        const Addresses<kEven> from = {Opaque(at.src), s.rows.table + at.row, s.rows.step},
                               to = {Opaque(at.dst), s.columns.table + at.column, s.columns.step};
        if (s.lead.src && StartsLine<kColumnBytes>(at.src)) PrefetchEach<kRows>(from, s.lead.src);
        if (s.lead.dst && !kFew && StartsLine<kRowBytes>(at.dst))
          PrefetchEach<kColumns>(to, s.lead.dst);
        TransposeTile<kWidth, kRowBytes, kColumnBytes, kFew, kEven>(from, to, first, count);
      });
    });
  });
}

// How a box is cut into tiles. Without a kernel, it cannot be.
struct Tiling {
  void (*kernel)(BoxStrides, Box);
  int row_bytes, column_bytes;
  int64_t beyond;  // How far loads go past each repeat.
  int toll;        // How many tiles' time one takes.
};

template <int kWidth, int kRowBytes, int kColumnBytes, bool kFew = false>
Tiling Tiles(const BoxStrides& s) {
  return {s.rows.step && s.columns.step
              ? TransposeTiles<kWidth, kRowBytes, kColumnBytes, kFew, true>
              : TransposeTiles<kWidth, kRowBytes, kColumnBytes, kFew, false>,
          kRowBytes, kColumnBytes, 0, 1};
}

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
    if (interleaves) {
      return {lacking       ? InterleaveShort<kWidth, kCount>
              : s.rows.step ? Interleave<kWidth, kCount, true>
                            : Interleave<kWidth, kCount, false>,
              kBytes, kVectorBytes, lacking, toll};
    }
    return {lacking                                   ? Deinterleave<kWidth, kCount, false, true>
            : s.columns.step && box.columns == kCount ? Deinterleave<kWidth, kCount, true>
                                                      : Deinterleave<kWidth, kCount, false>,
            kVectorBytes, kBytes, lacking * kCount + kBytes - box.columns * kWidth, toll};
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
    if (const Tiling few = NarrowTiling<kWidth>(s, box); few.kernel && !s.crowded) return few;
    const int64_t row_bytes = box.rows * kWidth, column_bytes = box.columns * kWidth;
    if (row_bytes < kGranule || kWidth == kVector) return {};
    if constexpr (kWidth < kGranule) {
      if (const int64_t lacking = kGranule - column_bytes; lacking > 0) {
        if (box.present_rows < box.rows) return {};
        if (box.src - box.src_begin < lacking && !CanRead(s, box, lacking)) return {};
        return row_bytes >= kVector ? Tiles<kWidth, kVector, kGranule, true>(s)
                                    : Tiles<kWidth, kGranule, kGranule, true>(s);
      }
    }
    if constexpr (kVector > kGranule && kVector / kWidth <= kMostRows / 2) {
      // Whole lines where the rows allow, and enough work to pay for the loop.
      if (Min(row_bytes, column_bytes) >= kVector && !(s.crowded && kVector / kWidth > kWays))
        return row_bytes >= kLineBytes ? Tiles<kWidth, kLineBytes, kVector>(s)
                                       : Tiles<kWidth, kVector, kVector>(s);
    }
    // These are still too many, so each line is at least written at once.
    if (kWidth == 1 && s.crowded && row_bytes >= kLineBytes)
      return Tiles<1, kLineBytes, kGranule>(s);
    return row_bytes >= kVector      ? Tiles<kWidth, kVector, kGranule>(s)
           : column_bytes >= kVector ? Tiles<kWidth, kGranule, kVector>(s)
                                     : Tiles<kWidth, kGranule, kGranule>(s);
  }
}

// Repeats whose loads would leave the source are copied cell by cell.
bool TransposeCells(const BoxStrides& s, Box box) {
  const Tiling tiling = TilingOf(s, box);
  if (!tiling.kernel) return false;
  Box rest = box;
  while (tiling.beyond > 0 && box.repeats > 0 && !CanRead(s, box, tiling.beyond)) --box.repeats;
  tiling.kernel(s, box);
  if (box.repeats == rest.repeats) return true;
  rest.src += box.repeats * s.repeat_src;
  rest.dst += box.repeats * s.repeat_dst;
  rest.repeats -= box.repeats;
  CopyCells(s, rest);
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

bool TransposeBox(const BoxStrides& s, const Box& box) {
  const int64_t cell = box.cell_bytes;
  if (box.present_bytes != cell) return false;
  if (box.present_rows == box.rows) return TransposeCells(s, box);
  if (box.rows > kLineBytes || box.columns * cell > kScratchBytes) return false;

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
    if (!TransposeCells(strides, one)) return false;
  }
  return true;
}

}  // namespace jb::JB_ISA
