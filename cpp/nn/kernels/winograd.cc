// The transforms of Winograd's F(4x4, 3x3), and the transposes that its kernel gradient takes.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

// Polynomials are evaluated at 0, a, -a, b, -b and infinity. The usual 1 and 2 round several times
// as badly.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
// What interpolation divides by: the product of a point's distances from the others.
constexpr double kAt0 = double{kA2} * kB2, kAtA = 2. * kA2 * (kA2 - kB2),
                 kAtB = 2. * kB2 * (kB2 - kA2);
constexpr float kOf0 = 1 / kAt0;
constexpr float kOfA[] = {1 / kAtA, kA / kAtA, kA2 / kAtA, kA* kA2 / kAtA};
constexpr float kOfB[] = {1 / kAtB, kB / kAtB, kB2 / kAtB, kB* kB2 / kAtB};

constexpr int kSide = kWinogradSide, kSpan = kWinogradSpan, kTaps = 3;
alignas(64) constexpr float kZeroRow[kSpan * kLanes] = {};

template <int kCount>
struct Line {
  Floats at[kCount];
};

JB_INLINE Line<kSpan> Transformed(const Line<kSpan>& inputs) {
  const auto& d = inputs.at;
  const Floats even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
  const Floats even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
  return {{d[4] - (kA2 + kB2) * d[2] + kA2 * kB2 * d[0], even_a + kA * odd_a, even_a - kA * odd_a,
           even_b + kB * odd_b, even_b - kB * odd_b, d[5] - (kA2 + kB2) * d[3] + kA2 * kB2 * d[1]}};
}

JB_INLINE Line<kSpan> Transformed(const Line<kTaps>& weights) {
  const auto& g = weights.at;
  const Floats even_a = g[0] + kA2 * g[2], even_b = g[0] + kB2 * g[2];
  return {
      {g[0], even_a + kA * g[1], even_a - kA * g[1], even_b + kB * g[1], even_b - kB * g[1], g[2]}};
}

JB_INLINE Line<kSpan> Transformed(const Line<kSide>& gradients) {
  const auto& y = gradients.at;
  const Floats even_a = kOfA[0] * y[0] + kOfA[2] * y[2], odd_a = kOfA[1] * y[1] + kOfA[3] * y[3];
  const Floats even_b = kOfB[0] * y[0] + kOfB[2] * y[2], odd_b = kOfB[1] * y[1] + kOfB[3] * y[3];
  return {{kOf0 * y[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, y[3]}};
}

// To outputs, or to the gradients of weights.
template <int kCount>
JB_INLINE Line<kCount> Untransformed(const Line<kSpan>& points) {
  const auto& m = points.at;
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  if constexpr (kCount == kSide) {
    return {{kOf0 * m[0] + kOfA[0] * even_a + kOfB[0] * even_b, kOfA[1] * odd_a + kOfB[1] * odd_b,
             kOfA[2] * even_a + kOfB[2] * even_b, m[5] + kOfA[3] * odd_a + kOfB[3] * odd_b}};
  } else {
    return {{m[0] + even_a + even_b, kA * odd_a + kB * odd_b, m[5] + kA2 * even_a + kB2 * even_b}};
  }
}

// Applies `transform` to the columns of a square, and then to its rows. `take(row, line)` gets
// those.
template <int kFrom, int kTo, class Column, class Transform, class Take>
JB_INLINE void AlongBothAxes(Column column, Transform transform, Take take) {
  Line<kFrom> rows[kTo];
  JB_UNROLL
  for (int col = 0; col < kFrom; ++col) {
    const Line<kTo> own = transform(column(col));
    JB_UNROLL
    for (int row = 0; row < kTo; ++row) rows[row].at[col] = own.at[row];
  }
  JB_UNROLL
  for (int row = 0; row < kTo; ++row) take(row, transform(rows[row]));
}

template <int kFrom, class Column>
JB_INLINE void StorePoints(Column column, float* to, int64_t point_floats) {
  AlongBothAxes<kFrom, kSpan>(
      column, [](const Line<kFrom>& line) JB_INLINE_LAMBDA { return Transformed(line); },
      [&](int, const Line<kSpan>& line) JB_INLINE_LAMBDA {
        JB_UNROLL
        for (int col = 0; col < kSpan; ++col) {
          Store(to, line.at[col]);
          Prefetch(to, kLanes);
          to = Opaque(to + point_floats);
        }
      });
}

template <int kTo, class Take>
JB_INLINE void LoadPoints(const float* from, int64_t point_floats, Take take) {
  const auto column = [&](int col) JB_INLINE_LAMBDA {
    Line<kSpan> line;
    const float* own = Opaque(from + col * point_floats);
    JB_UNROLL
    for (int row = 0; row < kSpan; ++row) {
      line.at[row] = Load(own + row * kSpan * point_floats);
      Prefetch(own + row * kSpan * point_floats, kLanes);
    }
    return line;
  };
  AlongBothAxes<kSpan, kTo>(
      column, [](const Line<kSpan>& line) JB_INLINE_LAMBDA { return Untransformed<kTo>(line); },
      take);
}

template <int kFrom>
void TransformSquares(const Squares& given, const float* image, float* points) {
  const Squares s = given;
  for (const Square *square = s.all, *end = square + s.count; square != end;
       ++square, points += kLanes) {
    const Range cols = square->cols;
    uintptr_t rows[kFrom];
    JB_UNROLL
    for (int row = 0; row < kFrom; ++row) {
      const bool present = Within(row - square->rows.begin, square->rows.size());
      rows[row] = present ? Address(image) + (square->offset + row * s.line_floats) * sizeof(float)
                          : Address(kZeroRow);
      JB_UNROLL
      for (int col = 0; col < kSide; ++col)
        Prefetch<kSecondLevel>(rows[row] + (s.ahead + (kFrom - 1 - col) * kLanes) * sizeof(float));
    }
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      const auto column = [&](int col) JB_INLINE_LAMBDA {
        Line<kFrom> line = {};
        if (__builtin_expect(col >= cols.begin && col < cols.end, true)) {
          JB_UNROLL
          for (int row = 0; row < kFrom; ++row)
            line.at[row] = Load(FloatsAt(rows[row] + (col * kLanes + lane) * sizeof(float)));
        }
        return line;
      };
      StorePoints<kFrom>(column, points + lane, s.point_floats);
    }
  }
}

}  // namespace

void TransformInputs(const Squares& squares, const float* x, float* points) {
  TransformSquares<kSpan>(squares, x, points);
}

void TransformGradients(const Squares& squares, const float* dy, float* points) {
  TransformSquares<kSide>(squares, dy, points);
}

void TransformWeights(const WeightSquares& given, const float* weights, float* points) {
  const WeightSquares s = given;
  for (int64_t at = 0; at < s.floats; at += kVectorFloats) {
    const auto column = [&](int col) JB_INLINE_LAMBDA {
      Line<kTaps> line;
      JB_UNROLL
      for (int row = 0; row < kTaps; ++row) {
        const float* const from = weights + at + (row * kTaps + col) * s.tap_floats;
        line.at[row] = Load(from);
        Prefetch<kSecondLevel>(from, s.floats);
      }
      return line;
    };
    StorePoints<kTaps>(column, points + at, s.point_floats);
  }
}

void UntransformWeights(const WeightSquares& given, const float* points, float* weights) {
  const WeightSquares s = given;
  for (int64_t at = 0; at < s.floats; at += kVectorFloats) {
    LoadPoints<kTaps>(points + at, s.point_floats,
                      [&](int row, const Line<kTaps>& line) JB_INLINE_LAMBDA {
                        JB_UNROLL
                        for (int col = 0; col < kTaps; ++col) {
                          float* const to = weights + at + (row * kTaps + col) * s.tap_floats;
                          Store(to, Load(to) + line.at[col]);
                        }
                      });
  }
}

bool UntransformOutputs(const Squares& given, const float* points, int64_t lanes,
                        const Epilogue& epilogue, float* y) {
  const Squares s = given;
  const bool activates = !IsClamp(epilogue.activation.function);
  Floats poison = {};  // Becomes NaN with any sum that is not finite.
  for (const Square *square = s.all, *end = square + s.count; square != end;
       ++square, points += kLanes) {
    const int64_t height = square->rows.end, width = square->cols.end;
    const uint32_t blank = square->blank;
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      const Finisher finish(epilogue, lane);
      const Mask own = FirstFloats(lanes - lane);
      LoadPoints<kSide>(
          points + lane, s.point_floats, [&](int row, Line<kSide> sums) JB_INLINE_LAMBDA {
            if (row >= height) return;
            poison += Keep(own, (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3])) * 0;
            if (__builtin_expect(blank != 0, false)) {
              JB_UNROLL
              for (int col = 0; col < kSide; ++col) {
                if (blank >> (row * kSide + col) & 1) sums.at[col] = Floats{};
              }
            }
            const int64_t first = square->offset + row * s.line_floats + lane;
            JB_UNROLL
            for (int col = 0; col < kSide; ++col) {
              const int64_t at = first + col * kLanes;
              if (__builtin_expect(col < width, true))
                Store(y + at, Keep(own, finish(sums.at[col], at)));
              Prefetch(y, at + s.ahead);
              if (epilogue.residual) Prefetch(epilogue.residual, at + s.ahead);
            }
          });
    }
    for (int64_t row = 0; activates && row < height; ++row) {
      ActivatePixels(epilogue.activation, y + square->offset + row * s.line_floats, width, lanes);
    }
  }
  return !Any(poison != 0);
}

}  // namespace jb::JB_ISA
