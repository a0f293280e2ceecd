// The transforms of Winograd's algorithm for integers. The weights' are doubled along each axis,
// which leaves no fraction.
#include "nn/kernels/sheets.h"

namespace jb::JB_ISA {
namespace {

using Halves = Vector<int16_t>;

// Calls use(point, value) for the four points of read(0) to read(2).
template <class Read, class Use>
JB_INLINE void ForWeightPoints(Read read, Use use) {
  const Halves first = read(0), middle = read(1), last = read(2), ends = first + last;
  use(0, first + first), use(1, ends + middle), use(2, ends - middle), use(3, last + last);
}

template <bool kSigned>
JB_INLINE void TransformTerms(const ByteWeights w) {
  const int64_t tap_bytes = w.terms * kLineBytes;
  for (int64_t square = 0; square < w.squares; ++square) {
    for (int64_t at = 0; at < tap_bytes; at += kVectorBytes) {
      const char* const taps = w.source + square * 9 * tap_bytes + at;
      char* const points =
          w.target + 2 * (square * tap_bytes + (at & -kLineBytes)) + (at & (kLineBytes - 1));
      JB_UNROLL
      for (int half = 0; half < 2; ++half) {
        Halves rows[kWinogradReach][kWinogradTaps];
        JB_UNROLL
        for (int col = 0; col < kWinogradTaps; ++col) {
          ForWeightPoints(
              [&](int row) JB_INLINE_LAMBDA {
                return Halves(PairedBytes::Half<kSigned>(
                    Words(Load(taps + (3 * row + col) * tap_bytes)), half));
              },
              [&](int row, Halves value) JB_INLINE_LAMBDA { rows[row][col] = value; });
        }
        char* to = points + half * kLineBytes;
        JB_UNROLL
        for (int row = 0; row < kWinogradReach; ++row) {
          ForWeightPoints([&](int col) JB_INLINE_LAMBDA { return rows[row][col]; },
                          [&](int, Halves value) JB_INLINE_LAMBDA {
                            Store(to, value), to = Opaque(to + w.point_bytes);
                          });
        }
      }
    }
  }
}

}  // namespace

void TransformBytes(const ByteWeights& w) {
  w.is_signed ? TransformTerms<true>(w) : TransformTerms<false>(w);
}

// Stores run up to a vector past a row, which the next row then overwrites.
void TransformSheets(const SheetSquares& given) {
  const SheetSquares s = given;
  // Each other point is a difference.
  const Halves zero_points = Halves{} + int16_t(4 * s.zero_point);
  for (int64_t plane = 0; plane < 2 * s.cells; ++plane) {
    for (int64_t row = 0; row < s.rows; ++row) {
      const char* const first =
          s.source + plane / 2 * s.source_plane + plane % 2 * s.odd_bytes + row * s.source_row;
      char* const target = s.target + plane * s.target_plane + row * s.cols * kLanes;
      for (int64_t at = 0; at < s.cols * kLanes; at += kVectorBytes) {
        const char* const from = Opaque(first + at);
        const auto read = [&](int i, int j)
                              JB_INLINE_LAMBDA { return Halves(Load(from + s.taps[4 * i + j])); };
        char* to = target + at;
        JB_UNROLL
        for (int i = 0; i < kWinogradReach; ++i) {
          Halves d[kWinogradReach];
          JB_UNROLL
          for (int j = 0; j < kWinogradReach; ++j) {
            d[j] = i == 0   ? read(0, j) - read(2, j)
                   : i == 1 ? read(1, j) + read(2, j)
                   : i == 2 ? read(2, j) - read(1, j)
                            : read(1, j) - read(3, j);
          }
          const Halves points[] = {d[0] - d[2], i == 1 ? d[1] + d[2] - zero_points : d[1] + d[2],
                                   d[2] - d[1], d[1] - d[3]};
          JB_UNROLL
          for (const Halves& point : points) Store(to, point), to = Opaque(to + s.point_bytes);
        }
      }
    }
  }
}

void UntransformSums(const SheetProduct& p, int64_t point_bytes) {
  constexpr int kSquares = Max(kUnitPixels / kWinogradSide, 1), kPixels = kSquares * kWinogradSide;
  for (int64_t block = 0; block < Blocks(p.lanes); ++block) {
    ForRuns<1>(p, {block, block + 1}, [&](const SheetRun& run) JB_INLINE_LAMBDA {
      const bool is_second = run.row % 2;
      const char* from = p.source + block * p.source_plane + run.row / 2 * p.source_row +
                         run.col / 2 * kLineBytes + is_second * kWinogradReach * point_bytes;
      for (int64_t col = 0; col < run.count; col += kPixels, from += kSquares * kLineBytes) {
        Words sums[kPixels * kBlockVectors];
        JB_UNROLL
        for (int k = 0; k < kSquares * kBlockVectors; ++k) {
          Words m[kWinogradReach];
          JB_UNROLL
          for (int j = 0; j < kWinogradReach; ++j) {
            const auto read = [&](int i) JB_INLINE_LAMBDA {
              return Words(Load(from + k * kVectorBytes + (i * kWinogradReach + j) * point_bytes));
            };
            const Words others = read(1) + read(2);
            m[j] = is_second ? read(0) - others : read(0) + others;
          }
          Words* const first = sums + k / kBlockVectors * 2 * kBlockVectors + k % kBlockVectors;
          first[0] = Words(Mask(m[0] + m[1] + m[2]) >> 2);
          first[kBlockVectors] = Words(Mask(m[1] - m[2] - m[3]) >> 2);
        }
        JB_UNROLL
        for (int unit = 0; unit < kPixels / kUnitPixels; ++unit) {
          const Words* const own = sums + unit * kUnitVectors;
          if (col + unit < run.count)
            CompleteUnits<true>(p, run, col + unit, block, 0, {own[0], own[1], own[2], own[3]});
        }
      }
    });
  }
}

}  // namespace jb::JB_ISA
