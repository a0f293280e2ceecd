// The rows of attention's scores: their ops, their softmax, and the gradient of both.
#include "nn/kernels/block.h"
#include "simd/exponential.h"

namespace jb::JB_ISA {
namespace {

// A score this far below the largest has a probability of 0.
constexpr float kNegligible = 128;
// A mask with a larger fill seldom makes its keys negligible.
constexpr float kHidingFill = -1000;

// What an operand has for one query.
class OperandRow {
 public:
  JB_INLINE OperandRow(const ScoreOperand& o, const Scores& s, int64_t query)
      : width_(o.is_bool ? 1 : 4),
        step_(o.query_step * width_),
        end_(s.keys.end),
        by_key_(o.by_key) {
    const int64_t example =
        s.example / o.examples * o.problem_step + s.example % o.examples * o.example_step;
    values_ = reinterpret_cast<const char*>(o.values) + (example + s.head * o.head_step) * width_ +
              query * step_;
  }

  JB_INLINE void Next() { values_ += step_; }

  // The bits, which may be an integer's.
  JB_INLINE Mask At(int64_t key) const {
    if (!by_key_) {
      int32_t word = uint8_t(*values_);
      if (width_ == 4) __builtin_memcpy(&word, values_, sizeof word);
      return Mask{} + word;
    }
    if (__builtin_expect(key + kVectorFloats <= end_, true)) return Read(values_ + key * width_);
    char last[kVectorBytes] = {};
    __builtin_memcpy(last, values_ + key * width_, (end_ - key) * width_);
    return Read(last);
  }

 private:
  JB_INLINE Mask Read(const char* at) const {
    return width_ == 4 ? Mask(Load(at)) : Mask(LoadWidened<uint8_t>(at));
  }

  const int64_t width_, step_, end_;
  const bool by_key_;
  const char* values_;
};

// Replaces each vector with change(it, its first key).
template <class Change>
JB_INLINE void Replace(float* row, Range keys, Change change) {
  for (int64_t key = keys.begin; key < keys.end; key += kVectorFloats)
    Store(row + key, change(Load(row + key), key));
}

JB_INLINE bool IsMask(const ScoreOp& op) {
  return op.kind == ScoreOp::kAtLeast || op.kind == ScoreOp::kAbove;
}

JB_INLINE Mask Kept(const ScoreOp& op, const OperandRow& a, const OperandRow& b, int64_t key) {
  return op.kind == ScoreOp::kAbove ? a.At(key) > b.At(key) : a.At(key) >= b.At(key);
}

template <Number kType>
void Round(const Scores& s, float* row) {
  for (int64_t i = 0; i < s.queries.size(); ++i, row += s.line) {
    Replace(row, s.keys, [](Floats x, int64_t) JB_INLINE_LAMBDA {
      float narrow[kVectorFloats];
      StoreFloats<kType>(narrow, 0, x, false);
      return LoadFloats<kType>(narrow, 0);
    });
  }
}

// For a gradient, adding and rounding change nothing, and what a mask hides gets 0.
void Apply(const ScoreOp op, const Scores s, float* row, bool is_gradient) {
  if (is_gradient && (op.kind == ScoreOp::kAdd || op.kind > ScoreOp::kSoftmax)) return;
  if (op.kind == ScoreOp::kRoundToBf16) return Round<Number::kBf16>(s, row);
  if (op.kind == ScoreOp::kRoundToF16) return Round<Number::kF16>(s, row);
  OperandRow a(op.a, s, s.queries.begin), b(IsMask(op) ? op.b : op.a, s, s.queries.begin);
  const Floats fill = Splat(is_gradient ? 0 : op.fill);
  for (int64_t i = 0; i < s.queries.size(); ++i, row += s.line, a.Next(), b.Next()) {
#define JB_REPLACE(result) \
  Replace(row, s.keys, [&](Floats x, int64_t key) JB_INLINE_LAMBDA { return result; })
    op.kind == ScoreOp::kMultiply ? JB_REPLACE(x * Floats(a.At(key)))
    : op.kind == ScoreOp::kDivide ? JB_REPLACE(x / Floats(a.At(key)))
    : op.kind == ScoreOp::kAdd    ? JB_REPLACE(x + Floats(a.At(key)))
                                  : JB_REPLACE(Kept(op, a, b, key) ? x : fill);
#undef JB_REPLACE
  }
}

// The masks just before the softmax, if they hide keys.
JB_INLINE const ScoreOp* HidingMasks(const Scores& s) {
  const ScoreOp* first = s.softmax;
  while (first != s.ops && IsMask(first[-1]) && first[-1].fill < kHidingFill) --first;
  return first;
}

bool IsHidden(const ScoreOp& op, const Scores& s, Range keys) {
  OperandRow a(op.a, s, s.queries.begin), b(op.b, s, s.queries.begin);
  const int64_t rows = op.a.query_step || op.b.query_step ? s.queries.size() : 1;
  Mask any = {};
  for (int64_t i = 0; i < rows; ++i, a.Next(), b.Next()) {
    for (int64_t key = keys.begin; key < keys.end; key += kVectorFloats)
      any |= Kept(op, a, b, key) & FirstFloats(keys.end - key);
    if (i == 0 && Any(any)) return false;
  }
  return !Any(any);
}

template <int kDistance = 1>
JB_INLINE Floats MaximumAcross(Floats value) {
  if constexpr (kDistance < kVectorFloats) {
    const auto all = std::make_integer_sequence<int, kVectorFloats>();
    return MaximumAcross<2 * kDistance>(AtLeast(value, Exchanged<kDistance>(value, all)));
  }
  return value;
}

// Of term(key), to all floats. Short sums are totalled, so that a long row does not drift.
template <class Term>
JB_INLINE Floats SumOfRow(Range keys, Term term) {
  constexpr int64_t kRun = 64 * kVectorFloats;
  Floats total = {};
  for (int64_t first = keys.begin; first < keys.end; first += kRun) {
    Floats sum = {};
    for (int64_t key = first; key < Min(first + kRun, keys.end); key += kVectorFloats)
      sum += term(key);
    total += sum;
  }
  return SumAcross(total);
}

// Gives the floats after the last key a value.
JB_INLINE void FillTail(float* row, int64_t end, float value) {
  const int64_t last = (end - 1) / kVectorFloats * kVectorFloats;
  Store(row + last, FirstFloats(end - last) ? Load(row + last) : Splat(value));
}

JB_INLINE Floats MaximumOfRow(const float* row, Range keys) {
  Floats even = Splat(-kInfinity), odd = even;
  int64_t key = keys.begin;
  for (; key + kVectorFloats < keys.end; key += 2 * kVectorFloats)
    even = AtLeast(even, Load(row + key)), odd = AtLeast(odd, Load(row + key + kVectorFloats));
  if (key < keys.end) even = AtLeast(even, Load(row + key));
  return MaximumAcross(AtLeast(even, odd));
}

// With AVX-512, only a CPU with its BF16 multiplies pairs.
JB_INLINE void Narrow(float* row, Range keys, Floats factor) {
  for (int64_t key = keys.begin; key < keys.end; key += kVectorFloats)
    StoreFloats<Number::kBf16>(row, key, Load(row + key) * factor, kVectorFloats == kLanes);
}

// Each is its own transpose.
void ApplyLateOps(const Scores& s, float* rows) {
  for (const ScoreOp* op = s.softmax + 1; op != s.ops_end; ++op) Apply(*op, s, rows, false);
}

}  // namespace

Range VisibleKeys(const Scores& s) {
  const ScoreOp* const masks = HidingMasks(s);
  const auto is_hidden = [&](int64_t block) {
    const Range keys = {block * kLanes, Min((block + 1) * kLanes, s.keys.end)};
    const ScoreOp* op = masks;
    while (op != s.softmax && !IsHidden(*op, s, keys)) ++op;
    return op != s.softmax;
  };
  Range blocks = {0, Blocks(s.keys.end)};
  while (blocks.size() > 1 && is_hidden(blocks.end - 1)) --blocks.end;
  while (blocks.size() > 1 && is_hidden(blocks.begin)) ++blocks.begin;
  return {blocks.begin * kLanes, Min(blocks.end * kLanes, s.keys.end)};
}

bool SoftenScores(const Scores& given, bool is_gradient) {
  const Scores s = given;
  float fill = -kInfinity;
  for (const ScoreOp* op = HidingMasks(s); op != s.softmax; ++op)
    fill = op->fill > fill ? op->fill : fill;
  for (const ScoreOp* op = s.ops; op != s.softmax; ++op) Apply(*op, s, s.values, false);
  const bool has_rest = !is_gradient && s.softmax + 1 != s.ops_end;
  bool is_above = true;
  float* row = s.values;
  for (int64_t i = 0; i < s.queries.size(); ++i, row += s.line) {
    FillTail(row, s.keys.end, -kInfinity);
    const Floats largest = MaximumOfRow(row, s.keys);
    is_above &= largest[0] - fill > kNegligible;
    const Floats share = 1 / SumOfRow(s.keys, [&](int64_t key) JB_INLINE_LAMBDA {
                           const auto [above, below] =
                               Exponential::Decay(Capped(largest - Load(row + key), Splat(88)));
                           const Floats power = above / below;
                           return Store(row + key, power), power;
                         });
    if (s.paired && !has_rest) {
      Narrow(row, s.keys, share);
    } else {
      Replace(row, s.keys, [=](Floats x, int64_t) JB_INLINE_LAMBDA { return x * share; });
    }
  }
  if (!has_rest) return is_above;
  ApplyLateOps(s, s.values);
  for (int64_t i = 0; s.paired && i < s.queries.size(); ++i) {
    FillTail(s.values + i * s.line, s.keys.end, 0);
    Narrow(s.values + i * s.line, s.keys, Splat(1));
  }
  return is_above;
}

void PullBackScores(const Scores& given, float* gradients) {
  const Scores s = given;
  ApplyLateOps(s, gradients);
  for (int64_t i = 0; i < s.queries.size(); ++i) {
    const float* const weights = s.values + i * s.line;
    float* const row = gradients + i * s.line;
    FillTail(row, s.keys.end, 0);
    const Floats mean = SumOfRow(s.keys, [&](int64_t key) JB_INLINE_LAMBDA {
      return Load(weights + key) * Load(row + key);
    });
    Replace(row, s.keys, [&](Floats x, int64_t key) JB_INLINE_LAMBDA {
      return Load(weights + key) * (x - mean);
    });
  }
  for (const ScoreOp* op = s.softmax; op != s.ops;) Apply(*--op, s, gradients, true);
  ApplyLateOps(s, s.values);
}

}  // namespace jb::JB_ISA
