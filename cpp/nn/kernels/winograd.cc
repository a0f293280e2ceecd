// The transforms of Winograd's F(2, 3), nested along up to three axes, and the transposes that its
// kernel gradient takes.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

constexpr int kSide = kWinogradSide, kReach = kWinogradReach, kTaps = kWinogradTaps;

template <int kCount>
struct Line {
  Floats at[kCount];
};

// The first output takes the first three points, and the second the last three. So neither meets
// the input that lies outside its window.
JB_INLINE Line<kReach> Transformed(const Line<kReach>& inputs) {
  const auto& d = inputs.at;
  return {{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]}};
}

JB_INLINE Line<kReach> Transformed(const Line<kTaps>& weights) {
  const auto& g = weights.at;
  const Floats ends = (g[0] + g[2]) * 0.5f;
  return {{g[0], ends + 0.5f * g[1], ends - 0.5f * g[1], g[2]}};
}

JB_INLINE Line<kReach> Transformed(const Line<kSide>& gradients) {
  const auto& y = gradients.at;
  return {{y[0], y[0] + y[1], y[0] - y[1], y[1]}};
}

// To points, and from them to outputs or to the gradients of weights.
template <int kTo, int kFrom>
JB_INLINE Line<kTo> Converted(const Line<kFrom>& line) {
  const auto& m = line.at;
  if constexpr (kTo == kReach) {
    return Transformed(line);
  } else if constexpr (kTo == kSide) {
    return {{m[0] + (m[1] + m[2]), m[3] + (m[1] - m[2])}};
  } else {
    const Floats even = m[1] + m[2];
    return {{m[0] + 0.5f * even, 0.5f * (m[1] - m[2]), m[3] + 0.5f * even}};
  }
}

// Converts along every axis. load(i) gives the elements in row-major order, and store(i, vector)
// takes the results in that order.
template <int kRank, int kFrom, int kTo, class Load, class Store>
JB_INLINE void Convert(Load load, Store store) {
  // The line along the first axis that begins at element `i`.
  const auto line = [&](int i) JB_INLINE_LAMBDA {
    Line<kFrom> values;
    JB_UNROLL
    for (int k = 0; k < kFrom; ++k) values.at[k] = load(k * Power(kFrom, kRank - 1) + i);
    return Converted<kTo>(values);
  };
  if constexpr (kRank == 1) {
    const Line<kTo> values = line(0);
    JB_UNROLL
    for (int k = 0; k < kTo; ++k) store(k, values.at[k]);
  } else {
    // The registers do not hold all, so each element is loaded again where it is needed.
    JB_UNROLL
    for (int k = 0; k < kTo; ++k) {
      Convert<kRank - 1, kFrom, kTo>([&](int i) JB_INLINE_LAMBDA { return line(i).at[k]; },
                                     [&](int i, Floats value) JB_INLINE_LAMBDA {
                                       store(k * Power(kTo, kRank - 1) + i, value);
                                     });
    }
  }
}

// A pass over a run takes one vector of each block. The next finds its lines in the cache.
constexpr int64_t kPassSquares = kBlockVectors > 1 ? 14 : kMostSquares;
alignas(64) constexpr float kZeros[kLanes] = {};

// Makes one sheet for some squares of a run, and one vector of each block. In 3-D, that is of the
// depth `near`, plus `sign` times the depth `far`.
template <int kRank, int kFrom, Number kType>
JB_INLINE void TransformPass(const Squares& s, const SquareRun& run, Range squares,
                             uintptr_t corner, int near, int far, float sign, float* points) {
  constexpr int kRows = kRank > 1 ? kFrom : 1, kPoints = kRank > 1 ? kReach : 1;
  constexpr int kLines = kRank > 2 ? 2 * kRows : kRows;
  // The lines are walked from column to column. One that lies outside the image gives zeros.
  uintptr_t lines[kLines], steps[kLines];
  JB_UNROLL
  for (int i = 0; i < kLines; ++i) {
    const int depth = i < kRows ? near : far, row = i % kRows;
    const bool is_within = run.lines >> (depth * kReach + row) & 1;
    const int64_t offset = depth * s.depth_step + row * s.row_step;
    lines[i] = is_within ? corner + offset * WidthOf(kType) : Address(kZeros);
    steps[i] = is_within ? s.col_step * WidthOf(kType) : 0;
  }
  const uint64_t width = run.cols.size();
  int64_t col = squares.begin * kSide - run.cols.begin;
  // The next column, transformed along the other axes.
  const auto next = [&]() JB_INLINE_LAMBDA {
    Line<kRows> values = {};
    if (__builtin_expect(uint64_t(col++) < width, true)) {
      JB_UNROLL
      for (int i = 0; i < kRows; ++i) {
        values.at[i] = LoadFloats<kType>(FloatsAt(lines[i]), 0);
        if constexpr (kRank > 2)
          values.at[i] += sign * LoadFloats<kType>(FloatsAt(lines[kRows + i]), 0);
      }
    }
    JB_UNROLL
    for (int i = 0; i < kLines; ++i) lines[i] = Opaque(lines[i] + steps[i]);
    if constexpr (kRank > 1) {
      return Transformed(values);
    } else {
      return values;
    }
  };
  // Neighbouring squares of inputs share two columns.
  Line<kPoints> cols[kFrom];
  if constexpr (kFrom == kReach) cols[2] = next(), cols[3] = next();
  for (float* const end = points + squares.size() * kSquareFloats; points != end;
       points += kSquareFloats) {
    if constexpr (kFrom == kReach) cols[0] = cols[2], cols[1] = cols[3];
    const auto store = [&](int first, int last) JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int row = 0; row < kPoints; ++row) {
        Line<kFrom> line;
        JB_UNROLL
        for (int k = 0; k < kFrom; ++k) line.at[k] = cols[k].at[row];
        JB_UNROLL
        for (int k = first; k <= last; ++k)
          Store(points + (row * kReach + k) * kLanes, Transformed(line).at[k]);
      }
    };
    // The points that need no later column come first, which frees their registers.
    cols[kFrom - 1] = cols[kFrom - 2] = next();
    if constexpr (kFrom == kReach) store(0, 2);
    cols[kFrom - 1] = next();
    store(kFrom == kReach ? 3 : 0, 3);
  }
}

template <int kRank, int kFrom, Number kType>
[[gnu::noinline]] void TransformSquares(const Squares& given, const float* image, float* points) {
  // The transform along the depth. A gradient's lines of depth 2 are always zeros.
  constexpr int kNear[2][kReach] = {{0, 1, 2, 3}, {0, 0, 0, 1}};
  constexpr int kFar[2][kReach] = {{2, 2, 1, 1}, {2, 1, 1, 2}};
  constexpr float kSigns[kReach] = {-1, 1, -1, -1};
  constexpr bool kIsGradient = kFrom == kSide;
  const Squares s = given;
  for (const SquareRun *run = s.runs, *end = run + s.run_count; run != end; ++run) {
    for (int64_t first = 0; first < run->count; first += kPassSquares) {
      const Range squares = {first, Min(first + kPassSquares, run->count)};
      const int64_t offset = run->offset + first * kSide * s.col_step;
      for (int sheet = 0; sheet < (kRank > 2 ? kReach : 1); ++sheet) {
        for (int lane = 0; lane < kLanes; lane = Opaque(lane + kVectorFloats)) {
          TransformPass<kRank, kFrom, kType>(s, *run, squares,
                                             Address(image) + (offset + lane) * WidthOf(kType),
                                             kNear[kIsGradient][sheet], kFar[kIsGradient][sheet],
                                             kSigns[sheet], points + sheet * s.sheet_floats + lane);
        }
      }
      points += squares.size() * kSquareFloats;
    }
  }
}

// Stops once each lane has had both signs, which most do within a few weights.
JB_INLINE void FindSigns(const WeightSquares& s, const float* weights, WeightSigns& signs) {
  for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
    Mask positive = Load(signs.positive + lane), negative = Load(signs.negative + lane);
    for (int64_t at = lane; at < s.floats && Any(~(positive & negative)); at += kLanes) {
      for (int tap = 0; tap < Power(kTaps, s.rank); ++tap) {
        const Floats weight = Load(weights + at + tap * s.tap_floats);
        positive |= weight > 0, negative |= weight < 0;
      }
    }
    Store(signs.positive + lane, positive);
    Store(signs.negative + lane, negative);
  }
}

template <int kRank>
[[gnu::noinline]] uint32_t TransformTaps(const WeightSquares& given, const float* weights,
                                         float* points) {
  constexpr int kAll = Power(kTaps, kRank);
  const WeightSquares s = given;
  uint32_t wide_inputs = 0;
  for (int64_t at = 0; at < s.floats; at += kVectorFloats) {
    Floats taps[kAll];
    const float* from = weights + at;
    Floats low = Magnitude(Load(from)), high = low;
    JB_UNROLL
    for (int tap = 0; tap < kAll; ++tap, from = Opaque(from + s.tap_floats)) {
      const Floats size = Magnitude(taps[tap] = Load(from));
      low = AtMost(low, size), high = AtLeast(high, size);
    }
    const Mask is_wide = low * kWidestTapSpan < high;
    if (__builtin_expect(Any(is_wide), false))
      wide_inputs |= Any(is_wide & FirstFloats(s.lanes - at % kLanes)) << at / kLanes;
    float* to = points + at;
    Convert<kRank, kTaps, kReach>([&](int tap) JB_INLINE_LAMBDA { return taps[tap]; },
                                  [&](int, Floats point) JB_INLINE_LAMBDA {
                                    Store(to, point);
                                    to = Opaque(to + s.point_floats);
                                  });
  }
  return wide_inputs;
}

template <Number kType>
JB_INLINE Floats SplatNumber(uintptr_t address) {
  if constexpr (kType == Number::kF32) return Splat(*FloatsAt(address));
  uint16_t bits;
  __builtin_memcpy(&bits, reinterpret_cast<const char*>(address), sizeof bits);
  return Floats(Words(Vector<uint16_t>{} + bits) << 16);
}

// Along each axis, the first point goes to the first output alone and the last to the second. So
// the corners can carry terms that must not be transformed.
template <int kRank, Number kType>
[[gnu::noinline]] void AddToCorners(const Squares& given, const float* channel, const float* taps,
                                    float* sums) {
  constexpr int kOutputs = Power(kSide, kRank), kLines = Power(kReach, kRank - 1);
  const Squares s = given;
  for (const SquareRun *run = s.runs, *end = run + s.run_count; run != end; ++run) {
    for (int lane = 0; lane < kLanes; lane = Opaque(lane + kVectorFloats)) {
      // Padding is multiplied, as lax does.
      uintptr_t lines[kLines], steps[kLines];
      JB_UNROLL
      for (int i = 0; i < kLines; ++i) {
        const int64_t offset = run->offset + i / kReach * s.depth_step + i % kReach * s.row_step;
        const bool is_within = run->lines >> i & 1;
        lines[i] = is_within ? Address(channel) + offset * WidthOf(kType) : Address(kZeros);
        steps[i] = is_within ? s.col_step * WidthOf(kType) : 0;
      }
      for (int64_t square = 0; square < run->count; ++square) {
        Floats outputs[kOutputs] = {};
        JB_UNROLL
        for (int k = 0; k < kReach; ++k) {
          const int64_t col = square * kSide + k;
          const bool is_within = col >= run->cols.begin && col < run->cols.end;
          const float* const weights = Opaque(taps + lane);
          JB_UNROLL
          for (int line = 0; line < kLines; ++line) {
            const uintptr_t at = is_within ? lines[line] + col * steps[line] : Address(kZeros);
            const Floats input = SplatNumber<kType>(at);
            JB_UNROLL
            for (int i = 0; i < kOutputs; ++i) {
              const int d = line / kReach - i / 4, r = line % kReach - i / 2 % 2, c = k - i % 2;
              if (Within(d, kTaps) && Within(r, kTaps) && Within(c, kTaps))
                AddProduct(outputs[i], input, Load(weights + ((d * 3 + r) * 3 + c) * kLanes));
            }
          }
        }
        JB_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          const int point = ((i / 4 * kReach + i / 2 % 2) * kReach + i % 2) * (kReach - 1);
          AddTo(sums + square * kSquareFloats + OffsetOfPoint(point, s.sheet_floats) + lane,
                outputs[i]);
        }
      }
    }
    sums += run->count * kSquareFloats;
  }
}

// It grows with the magnitude, but is greatest for zero.
JB_INLINE Vector<uint32_t> RankOf(Floats sum) { return 2 * Vector<uint32_t>(sum) - 1; }

// Writes one vector of each block of some squares of a run. Gives the total of their sums, or NaN
// if one is tiny.
template <int kRank, bool kFinishes>
JB_INLINE Floats UntransformPass(const Squares& s, const SquareRun& run, Range squares,
                                 const float* points, int64_t lane, Mask channels,
                                 const Epilogue& epilogue, float* y) {
  const Finisher finish(epilogue, lane);
  const uint32_t lines = run.lines;
  int64_t at = run.offset + squares.begin * kSide * s.col_step + lane;
  Floats total = {};
  Vector<uint32_t> least = RankOf(total);
  for (int64_t col = squares.begin * kSide, end = squares.end * kSide, width = run.cols.end;
       col != end; col += kSide, at += kSide * s.col_step, points += kSquareFloats) {
    const auto load = [&](int point) JB_INLINE_LAMBDA {
      return Load(points + OffsetOfPoint(point, s.sheet_floats));
    };
    const auto store = [&](int i, Floats sum) JB_INLINE_LAMBDA {
      const int depth = i / (kSide * kSide), row = i / kSide % kSide;
      const bool is_within =
          (i < kSide || lines >> (depth * kReach + row) & 1) && (i % kSide == 0 || col + 1 < width);
      if (__builtin_expect(!is_within, false)) return;
      const int64_t to =
          Opaque(at) + depth * s.depth_step + row * s.row_step + i % kSide * s.col_step;
      total += sum, least = least < RankOf(sum) ? least : RankOf(sum);
      Store(y + to, kFinishes ? Keep(channels, finish(sum, to)) : sum);
    };
    Convert<kRank, kReach, kSide>(load, store);
  }
  return Keep(channels, Floats(Mask(total) | (least < RankOf(Splat(kLeastTransformedSum)))));
}

template <int kRank>
[[gnu::noinline]] bool UntransformSquares(const Squares& given, const float* points, int64_t lanes,
                                          const Epilogue& epilogue, float* y) {
  const Squares s = given;
  Floats poison = {};  // Becomes NaN with any sum that is tiny or not finite.
  for (const SquareRun *run = s.runs, *end = run + s.run_count; run != end; ++run) {
    for (int64_t first = 0; first < run->count; first += kPassSquares) {
      const Range squares = {first, Min(first + kPassSquares, run->count)};
      for (int lane = 0; lane < kLanes; lane = Opaque(lane + kVectorFloats)) {
        poison += 0 * UntransformPass<kRank, true>(s, *run, squares, points + lane, lane,
                                                   FirstFloats(lanes - lane), epilogue, y);
      }
      points += squares.size() * kSquareFloats;
    }
    if (!HasRest(epilogue)) continue;
    ForEachPixels(s, *run, [&](int64_t offset, int64_t count) {
      ApplyRest(epilogue, {0, offset, count, lanes}, y);
    });
  }
  return !Any(poison != 0);
}

// For a narrow result. The sums of a few squares wait in the first-level cache for their epilogue.
template <int kRank>
[[gnu::noinline]] bool UntransformAndRound(const Squares& given, const float* points, int64_t lanes,
                                           const Epilogue& epilogue, float* y) {
  constexpr int64_t kHeldSquares = 16, kRow = kHeldSquares * kSide * kLanes;
  alignas(kLineBytes) float held[Power(kSide, kRank - 1) * kRow];
  const Squares s = given;
  Squares in_held = s;
  in_held.depth_step = kSide * kRow, in_held.row_step = kRow, in_held.col_step = kLanes;
  Floats poison = {};
  for (const SquareRun *run = s.runs, *end = run + s.run_count; run != end; ++run) {
    for (int64_t first = 0; first < run->count; first += kHeldSquares) {
      const int64_t count = Min(kHeldSquares, run->count - first);
      const int64_t width = Min(count * kSide, run->cols.end - first * kSide);
      const SquareRun some = {0, count, {0, width}, run->lines};
      for (int lane = 0; lane < kLanes; lane = Opaque(lane + kVectorFloats)) {
        poison += 0 * UntransformPass<kRank, false>(in_held, some, {0, count}, points + lane, lane,
                                                    FirstFloats(lanes - lane), epilogue, held);
      }
      points += count * kSquareFloats;
      const int64_t together = s.col_step == kLanes ? width : 1;
      for (uint32_t lines = run->lines; lines != 0; lines &= lines - 1) {
        const int depth = __builtin_ctz(lines) / kReach, row = __builtin_ctz(lines) % kReach;
        for (int64_t col = 0; col < width; col += together) {
          const int64_t at = run->offset + depth * s.depth_step + row * s.row_step +
                             (first * kSide + col) * s.col_step;
          ApplyEpilogue(Moved(epilogue, 0, at, 0), lanes, together,
                        held + (depth * kSide + row) * kRow + col * kLanes, Number::kF32,
                        Advanced(y, at, s.type));
        }
      }
    }
  }
  return !Any(poison != 0);
}

}  // namespace

void TransformInputs(const Squares& squares, const float* x, float* points) {
  WithConstant<kMostWinogradRank>(squares.rank, [&](auto rank) {
    WithF32OrBf16(squares.type, [&](auto type) {
      TransformSquares<decltype(rank)::value, kReach, type.value>(squares, x, points);
    });
  });
}

void TransformGradients(const Squares& squares, const float* dy, float* points) {
  WithConstant<kMostWinogradRank>(squares.rank, [&](auto rank) {
    WithF32OrBf16(squares.type, [&](auto type) {
      TransformSquares<decltype(rank)::value, kSide, type.value>(squares, dy, points);
    });
  });
}

uint32_t TransformWeights(const WeightSquares& squares, const float* weights, float* points,
                          WeightSigns& signs) {
  uint32_t wide_inputs = 0;
  WithConstant<kMostWinogradRank>(squares.rank, [&](auto rank) {
    wide_inputs = TransformTaps<decltype(rank)::value>(squares, weights, points);
  });
  FindSigns(squares, weights, signs);
  return wide_inputs;
}

void AddDirectTerms(const Squares& squares, const float* channel, const float* taps, float* sums) {
  WithConstant<kMostWinogradRank>(squares.rank, [&](auto rank) {
    WithF32OrBf16(squares.type, [&](auto type) {
      AddToCorners<decltype(rank)::value, type.value>(squares, channel, taps, sums);
    });
  });
}

void UntransformWeights(const WeightSquares& given, const float* points, float* weights) {
  const WeightSquares s = given;
  WithConstant<kMostWinogradRank>(s.rank, [&](auto rank) {
    for (int64_t at = 0; at < s.floats; at += kVectorFloats) {
      const auto load = [&](int point)
                            JB_INLINE_LAMBDA { return Load(points + at + point * s.point_floats); };
      Convert<decltype(rank)::value, kReach, kTaps>(
          load, [&](int tap, Floats sum)
                    JB_INLINE_LAMBDA { Store(weights + at + tap * s.tap_floats, sum); });
    }
  });
}

bool UntransformOutputs(const Squares& squares, const float* points, int64_t lanes,
                        const Epilogue& epilogue, float* y) {
  bool finite = true;
  WithConstant<kMostWinogradRank>(squares.rank, [&](auto rank) {
    constexpr int kRank = decltype(rank)::value;
    finite = (squares.type == Number::kF32
                  ? UntransformSquares<kRank>
                  : UntransformAndRound<kRank>)(squares, points, lanes, epilogue, y);
  });
  return finite;
}

}  // namespace jb::JB_ISA
