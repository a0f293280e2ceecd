// The transforms of Winograd's algorithm for integers, at the points 0, 1, -1, 2, -1/2 and
// infinity. The weights' are multiplied by 30 along each axis, which leaves no fraction.
#include "nn/kernels/sheets.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

using Halves = Vector<int16_t>;

// It reads only the taps that the point needs.
template <class Read>
JB_INLINE Halves WeightPoint(int point, Read tap) {
  switch (point) {
    case 0:
      return 15 * tap(0);
    case 1:
      return -5 * (tap(0) + tap(2) + tap(1));
    case 2:
      return 5 * (tap(0) + tap(2) - tap(1));
    case 3:
      return tap(0) + 2 * tap(1) + 4 * tap(2);
    case 4:
      return 4 * tap(0) - 2 * tap(1) + tap(2);
    default:
      return 15 * tap(2);
  }
}

template <int kRow>
JB_INLINE void TransformRowOfWeights(const ByteWeights w) {
  const int64_t tap_bytes = w.terms * kLineBytes;
  for (int64_t square = 0; square < w.squares; ++square) {
    for (int64_t at = 0; at < tap_bytes; at += kVectorBytes) {
      const char* const taps = Opaque(w.source + square * 9 * tap_bytes + at);
      char* const points =
          w.target + 2 * (square * tap_bytes + (at & -kLineBytes)) + (at & (kLineBytes - 1));
      JB_UNROLL
      for (int half = 0; half < 2; ++half) {
        Halves line[kWinogradTaps];
        JB_UNROLL
        for (int col = 0; col < kWinogradTaps; ++col) {
          line[col] = WeightPoint(kRow, [&](int row) JB_INLINE_LAMBDA {
            const Words bytes = Words(Load(taps + (3 * row + col) * tap_bytes));
            return Halves(PairedBytes::Half<true>(bytes, half));
          });
        }
        char* to = points + half * kLineBytes;
        JB_UNROLL
        for (int point = 0; point < kByteSquareReach; ++point, to = Opaque(to + w.point_bytes))
          Store(to, WeightPoint(point, [&](int col) JB_INLINE_LAMBDA { return line[col]; }));
      }
    }
  }
}

JB_INLINE void ToInputPoints(Halves (&d)[kByteSquareReach]) {
  Halves e[kByteSquareSide];
  JB_UNROLL
  for (int i = 0; i < kByteSquareSide; ++i) e[i] = 2 * (d[i + 2] - d[i] - d[i + 1]) - d[i + 1];
  const Halves odd = d[3] - d[1], even = d[4] - d[2];
  d[0] = e[2] - e[0], d[1] = e[2] + e[1], d[2] = e[2] - e[1];
  d[3] = odd + 2 * even, d[4] = 2 * odd - even, d[5] = e[3] - e[1];
}

// Calls use(index, value) for the outputs of the points read(0) to read(5).
template <class Read, class Use>
JB_INLINE void ForOutputs(Read read, Use use) {
  const Words even = read(1) + read(2), odd = read(1) - read(2), two = read(3), half = read(4);
  use(0, read(0) + even + two + 8 * half), use(1, odd + 2 * two - 4 * half);
  use(2, even + 4 * two + 2 * half), use(3, odd + 8 * two - half + read(5));
}

// One vector of a square's sums.
JB_INLINE void UntransformSquare(const char* points, int64_t point_bytes, char* sums,
                                 int64_t row_bytes) {
  // The points give 900 times a sum, modulo 2^32. There the odd factor has an inverse.
  constexpr uint32_t kOver225 = 0x87654321;
  static_assert(kOver225 * 225 == 1);
  Words lines[kByteSquareReach][kByteSquareSide];
  JB_UNROLL
  for (int i = 0; i < kByteSquareReach;
       ++i, points = Opaque(points + kByteSquareReach * point_bytes)) {
    ForOutputs([&](int j) JB_INLINE_LAMBDA { return Words(Load(points + j * point_bytes)); },
               [&](int col, Words value) JB_INLINE_LAMBDA { lines[i][col] = value; });
  }
  JB_UNROLL
  for (int col = 0; col < kByteSquareSide; ++col) {
    ForOutputs([&](int i) JB_INLINE_LAMBDA { return lines[i][col]; },
               [&](int row, Words value) JB_INLINE_LAMBDA {
                 Store(sums + row * row_bytes + col * kLineBytes, Mask(value * kOver225) >> 2);
               });
  }
}

struct Corners {
  JB_INLINE const char* Next() { return *all++ + offset; }

  const char* const* all;
  int64_t offset;
};

}  // namespace

void TransformBytes(const ByteWeights& w) {
  WithConstant<kByteSquareReach>(w.row + 1,
                                 [&](auto next) { TransformRowOfWeights<next.value - 1>(w); });
}

// Steps on the way may wrap around. The points themselves are within 98 * 255.
void TransformSheets(const SheetSquares& given) {
  const SheetSquares s = given;
  // The factors of every other point add up to 0.
  const Halves zero_points = Halves{} + int16_t(36 * s.zero_point);
  for (int64_t first = 0, count = s.rows * s.cols; first < count; first += kUnitPixels) {
    const char* corners[kUnitPixels];
    JB_UNROLL
    for (int i = 0; i < kUnitPixels; ++i) {
      const uint32_t square = Min(first + i, count - 1), cols = s.cols;
      corners[i] =
          s.source + kByteSquareSide * (square / cols * s.source_row + square % cols * kLanes);
    }
    for (int64_t cell = 0; cell < s.cells; ++cell) {
      Halves lines[2][kByteSquareReach][kByteSquareReach];
      for (int i = 0; i < kByteSquareReach; ++i) {
        Halves d[2][kByteSquareReach];
        JB_UNROLL
        for (int j = 0; j < kByteSquareReach; ++j) {
          Bytes<> bytes[1] = {};
          Corners from = {corners, Opaque(cell * s.source_plane + i * s.source_row) + j * kLanes};
          LoadGranules(bytes, from);
          JB_UNROLL
          for (int half = 0; half < 2; ++half)
            d[half][j] = Halves(PairedBytes::Half<false>(Words(bytes[0]), half));
        }
        JB_UNROLL
        for (int half = 0; half < 2; ++half) {
          ToInputPoints(d[half]);
          JB_UNROLL
          for (int j = 0; j < kByteSquareReach; ++j) lines[half][j][i] = d[half][j];
        }
      }
      for (int half = 0; half < 2; ++half) {
        char* const target = s.target + (2 * cell + half) * s.target_plane + first * kLanes;
        for (int j = 0; j < kByteSquareReach; ++j) {
          Halves d[kByteSquareReach];
          JB_UNROLL
          for (int i = 0; i < kByteSquareReach; ++i) d[i] = lines[half][j][i];
          ToInputPoints(d);
          if (j == 1) d[1] -= zero_points;
          JB_UNROLL
          for (int i = 0; i < kByteSquareReach; ++i)
            Store(target + (i * kByteSquareReach + j) * s.point_bytes, d[i]);
        }
      }
    }
  }
}

void UntransformSums(const SheetProduct& p, int64_t point_bytes, char* room) {
  const int64_t row_bytes = kByteSquareSide * p.source_row;
  for (int64_t block = 0; block < Blocks(p.lanes); ++block) {
    ForRuns<1>(p, {block, block + 1}, [&](const SheetRun& run) JB_INLINE_LAMBDA {
      char* const sums = room + run.row % kByteSquareSide * row_bytes + run.col * kLineBytes;
      const char* const points = p.source + block * p.source_plane +
                                 run.row / kByteSquareSide * p.source_row +
                                 run.col / kByteSquareSide * kLineBytes;
      for (int64_t i = 0; run.row % kByteSquareSide == 0 && i * kByteSquareSide < run.count; ++i) {
        for (int at = 0; at < kLineBytes; at += kVectorBytes) {
          UntransformSquare(points + i * kLineBytes + at, point_bytes,
                            sums + i * kByteSquareSide * kLineBytes + at, row_bytes);
        }
      }
      for (int64_t col = 0; col < run.count; col += kUnitPixels) {
        const auto own = [&](int i) JB_INLINE_LAMBDA {
          return Words(Load(sums + col * kLineBytes + i * kVectorBytes));
        };
        CompleteUnits<true>(p, run, col, block, 0, {own(0), own(1), own(2), own(3)});
      }
    });
  }
}

}  // namespace jb::JB_ISA
