// Copies the pixels that a product on sheets reads, with their padding.
#include "nn/kernels/sheets.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// Gives the addresses of pixels. With kEnds, it then gives the last one again.
template <bool kEnds>
struct Cells {
  JB_INLINE const char* Next() {
    const char* const next = reinterpret_cast<const char*>(at);
    at += kEnds && at >= last ? 0 : step;
    return next;
  }

  uintptr_t at, last, step;
};

// Stores run up to a vector past what they are for, which the next ones then overwrite.
template <bool kSplits>
JB_INLINE bool CopyRows(const SheetCopy c) {
  Words all = {}, kept = ~Words{};
  const auto store = [&](char* to, Bytes<> bytes) JB_INLINE_LAMBDA {
    const Words words = (Words(bytes) & kept) ^ c.flip * 0x01010101u;
    all |= words;
    Store(to, kSplits ? PairedBytes::Half<false>(words, 0) : words);
    if constexpr (kSplits) Store(to + c.odd_bytes, PairedBytes::Half<false>(words, 1));
  };
  const auto fill = [&](char* to, int64_t pixels) JB_INLINE_LAMBDA {
    for (int64_t i = 0; i < pixels; i = Opaque(i + kUnitPixels))
      store(to + i * kLanes, Bytes<>(Words{} + c.padding * 0x01010101u));
  };
  const int64_t count = c.present_cols.size(), before = c.present_cols.begin;
  const bool adjoins = c.source_step == kLanes && count >= kUnitPixels;
  for (int64_t cell = c.cells.begin; cell < c.cells.end; ++cell) {
    char* to = c.target + (cell - c.cells.begin) * c.target_plane;
    const int halves = c.cells_of_block - 1;
    uintptr_t from = c.source + (cell >> halves) * c.source_plane + (cell & halves) * kLanes;
    if (cell + 1 == c.cells.end && c.last_bytes < kLanes) {
      const Mask left = int32_t(c.last_bytes) - (Indices() & 3) * 4;
      kept = Words(left >= 4) | (Words(left == 2) & 0xffff);
    }
    fill(to, c.present_rows.begin * c.cols);
    to += c.present_rows.begin * c.cols * kLanes;
    for (int64_t rows = c.present_rows.size(); rows > 0; --rows, from += c.source_row) {
      fill(to, before);
      to += before * kLanes;
      Cells<true> cells = {from, from + (count - 1) * c.source_step, uintptr_t(c.source_step)};
      if (__builtin_expect(cells.last + kLanes > c.source_end, false)) {
        for (int64_t i = 0; i < count; ++i) {
          Bytes<> bytes = {};
          const char* const pixel = cells.Next();
          __builtin_memcpy(&bytes, pixel, Min(c.source_end - Address(pixel), kLanes));
          store(to + i * kLanes, bytes);
        }
      } else if (adjoins) {
        const char* const first = reinterpret_cast<const char*>(from);
        const int64_t last = count * kLanes - kVectorBytes;
        for (int64_t at = 0; at < last; at += kVectorBytes) store(to + at, Load(first + at));
        store(to + last, Load(first + last));
      } else {
        Cells<false> whole = {from, 0, cells.step};
        Bytes<> bytes[1] = {};
        int64_t i = 0;
        for (; i + kUnitPixels <= count; i += kUnitPixels)
          LoadGranules(bytes, whole), store(to + i * kLanes, bytes[0]);
        if (cells.at = whole.at; i < count)
          LoadGranules(bytes, cells), store(to + i * kLanes, bytes[0]);
      }
      fill(to + count * kLanes, c.cols - c.present_cols.end);
      to += (c.cols - before) * kLanes;
    }
    fill(to, (c.rows - c.present_rows.end) * c.cols);
  }
  return Any(Mask(all & 0x80808080) != 0);
}

}  // namespace

bool CopySheet(const SheetCopy& copy) {
  return copy.odd_bytes ? CopyRows<true>(copy) : CopyRows<false>(copy);
}

}  // namespace jb::JB_ISA
