// Seeded attention, and dense layers with narrow weights, against naive loops.
#include "typed_array.h"

namespace jb::testing {
namespace {

void ExpectNear(const TypedArray& found, const std::vector<double>& expected, double tolerance,
                const TestCall& call) {
  double scale = 1;
  for (double value : expected) scale = std::fmax(scale, std::abs(value));
  for (size_t i = 0; i < expected.size(); ++i) {
    const bool is_near = std::isnan(expected[i])
                             ? std::isnan(found[i])
                             : std::abs(found[i] - expected[i]) <= tolerance * scale;
    Expect(is_near, "it gives ", found[i], ", not ", expected[i], ", at ", i, " of ",
           Ints(found.shape), ", type ", found.type, ", stages ", *call.Array("stages"));
  }
}

// Held as (examples, heads, tokens, width).
struct TestHeads : Values {
  TestHeads(const Shape& shape, Random& random)
      : Values(Filled(Values(shape), random)), order(random.Between(shape[3] % kLanes != 0, 2)) {}

  double& At(int64_t n, int64_t head, int64_t token, int64_t i) {
    return all[((n * shape[1] + head) * shape[2] + token) * shape[3] + i];
  }
  TestHeads Zeros() const {
    TestHeads zeros = *this;
    return zeros.all.assign(size(), 0), zeros;
  }
  Shape InOrderShape() const {
    return order == 0   ? Shape{shape[0], shape[1] * shape[3] / kLanes, shape[2], kLanes}
           : order == 1 ? Shape{shape[0], shape[2], shape[1], shape[3]}
                        : shape;
  }
  std::vector<double> InOrder() const {
    std::vector<double> stored(size());
    const int64_t heads = shape[1], tokens = shape[2], width = shape[3];
    const int64_t lanes = order == 0 ? kLanes : order == 1 ? heads * width : width;
    for (int64_t i = 0; i < size(); ++i) {
      const int64_t channel = i / width / tokens % heads * width + i % width;
      const int64_t first = i - i % (heads * tokens * width);
      stored[first + (channel / lanes * tokens + i / width % tokens) * lanes + channel % lanes] =
          all[i];
    }
    return stored;
  }

  int64_t order;
};

struct TestScoreOp {
  double Operand(int which, const Shape& index) const {
    int64_t at = 0;
    for (int axis = 0; axis < 4; ++axis)
      at = at * operands[which].shape[axis] + index[axis] % operands[which].shape[axis];
    return operands[which][at];
  }
  // Or else its derivative times x.
  double Applied(double x, const Shape& index, bool is_linear) const {
    const double a = Operand(0, index);
    if (kind == ScoreOp::kAdd) return is_linear ? x : x + a;
    if (kind < ScoreOp::kAdd) return kind == ScoreOp::kMultiply ? x * a : x / a;
    const bool keeps = kind == ScoreOp::kAbove ? a > Operand(1, index) : a >= Operand(1, index);
    return keeps ? x : is_linear ? 0 : fill;
  }

  ScoreOp::Kind kind;
  float fill;
  std::vector<Values> operands;
};

TestScoreOp RandomScoreOp(Random& random, const Shape& scores, bool is_late) {
  const auto kind = ScoreOp::Kind(random.Of({0, 1, is_late ? 0 : 2, 3, 3, 4}));
  const bool is_mask = kind >= ScoreOp::kAtLeast, is_banded = is_mask && random.OneIn(2);
  const float fills[] = {-INFINITY, -3e38f, -1e9f, -2000, -1};
  TestScoreOp op = {kind, is_mask && !is_late ? fills[random.Between(0, 4)] : 0, {}};
  const int64_t sign = random.Of({1, -1}), shift = random.Between(-5, 40);
  for (int which = 0; which <= is_mask; ++which) {
    Shape shape = scores;
    for (int axis = 0; axis < 4; ++axis)
      shape[axis] = (is_banded ? axis == 2 + which : random.OneIn(2)) ? shape[axis] : 1;
    Values& values = op.operands.emplace_back(Filled(Values(shape), random));
    const bool is_bool = is_mask && random.OneIn(2);
    for (int64_t i = 0; i < values.size(); ++i) {
      if (is_bool) values[i] = values[i] > 0;
      if (is_banded) values[i] = sign * (i + shift * !which);
      if (kind < ScoreOp::kAdd) values[i] = std::ldexp(sign, (values[i] + 2) * (kind ? 1 : -1));
    }
  }
  return op;
}

void CheckAttention(Workers& workers, Random& random) {
  const int64_t examples = random.Between(1, 2), key_heads = random.Between(1, 2),
                group = random.Between(1, 2), queries = random.Of({1, 2, 7, 13}),
                keys = random.OneIn(4) ? random.Between(60, 150) : random.Between(1, 40);
  const int64_t heads = key_heads * group, width = random.Of({1, 7, 16, 16, 33, 48}),
                value_width = random.Of({3, 16, 16, 21, 80});
  TestHeads q({examples, heads, queries, width}, random),
      k({examples, key_heads, keys, width}, random),
      v({examples, key_heads, keys, value_width}, random),
      dy({examples, heads, queries, value_width}, random);
  TestHeads y = dy.Zeros(), dq = q.Zeros(), dk = k.Zeros(), dv = v.Zeros();
  std::vector<TestScoreOp> early, late;
  for (int64_t left = random.Of({0, 1, 2, 2, 3}); left > 0; --left)
    early.push_back(RandomScoreOp(random, {examples, heads, queries, keys}, false));
  if (random.OneIn(4))
    late.push_back(RandomScoreOp(random, {examples, heads, queries, keys}, true));

  // Where f32 would round a sum with the fill, f64 is no oracle.
  for (size_t i = 0; i + 1 < early.size(); ++i) {
    if (early[i + 1].kind < ScoreOp::kAtLeast)
      std::for_each_n(early.begin(), i + 1, [](auto& op) { op.fill = -1; });
  }
  bool has_nan = false;
  for (int64_t row = 0; row < examples * heads * queries; ++row) {
    const int64_t n = row / queries / heads, h = row / queries % heads, t = row % queries;
    const auto through = [&](const std::vector<TestScoreOp>& ops, double x, int64_t s,
                             bool is_linear) {
      for (const TestScoreOp& op : ops) x = op.Applied(x, {n, h, t, s}, is_linear);
      return x;
    };
    const auto product = [&](TestHeads& a, TestHeads& b, int64_t s) {
      return std::inner_product(&a.At(n, h, t, 0), &a.At(n, h, t, 0) + a.shape[3],
                                &b.At(n, h / group, s, 0), 0.);
    };
    std::vector<double> p(keys), dp(keys);
    for (int64_t s = 0; s < keys; ++s) {
      p[s] = through(early, product(q, k, s), s, false);
      dp[s] = through(late, product(dy, v, s), s, true);
    }
    const double largest = *std::max_element(p.begin(), p.end());
    has_nan |= largest == -INFINITY;
    for (double& score : p) score = std::exp(score - largest);
    const double total = std::accumulate(p.begin(), p.end(), 0.);
    const double mean = std::inner_product(p.begin(), p.end(), dp.begin(), 0.) / total;
    for (int64_t s = 0; s < keys; ++s) {
      const double weight = through(late, p[s] / total, s, false);
      const double gradient = through(early, p[s] / total * (dp[s] - mean), s, true);
      for (int64_t i = 0; i < value_width; ++i) {
        y.At(n, h, t, i) += weight * v.At(n, h / group, s, i);
        dv.At(n, h / group, s, i) += weight * dy.At(n, h, t, i);
      }
      for (int64_t i = 0; i < width; ++i) {
        dq.At(n, h, t, i) += gradient * k.At(n, h / group, s, i);
        dk.At(n, h / group, s, i) += gradient * q.At(n, h, t, i);
      }
    }
  }

  const auto type = ElementType(random.Of({kF32, kF32, kBf16, kF16}));
  const auto run = [&](Stage::Kind kind, const std::vector<TestHeads*>& results) {
    TestCall call;
    std::deque<TypedArray> arrays;
    const auto buffer = [&](const TestHeads& x) {
      return arrays.emplace_back(x.InOrderShape(), type, x.InOrder()).Buffer();
    };
    call.arrays["heads"] = {heads, key_heads, width, value_width};
    call.arrays["orders"] = {q.order, k.order, v.order, y.order};
    call.operands = {buffer(q), buffer(k), buffer(v)};
    Shape& codes = call.arrays["score_ops"];
    for (const auto* ops : {&early, &late}) {
      if (ops == &late) codes.insert(codes.end(), {ScoreOp::kSoftmax, 0});
      for (const TestScoreOp& op : *ops) {
        codes.insert(codes.end(), {op.kind, BitsOf(op.fill)});
        for (const Values& x : op.operands) {
          const bool is_bool =
              std::all_of(x.all.begin(), x.all.end(), [](double v) { return v == 0 || v == 1; });
          const ElementType own = op.kind < ScoreOp::kAtLeast ? kF32 : is_bool ? kBool : kS32;
          call.operands.push_back(arrays.emplace_back(x.shape, own, x.all).Buffer());
        }
      }
    }
    if (kind == Stage::kAttentionGradient) call.operands.push_back(buffer(dy));
    for (const TestHeads* result : results) call.results.push_back(buffer(result->Zeros()));
    call.EndStage(kind);
    ForEachIsa([&] {
      const auto found = arrays.end() - results.size();
      for (auto each = found; each != arrays.end(); ++each)
        std::fill(each->bytes.begin(), each->bytes.end(), 0x55);
      const auto failure = call.Run("stages_v3", workers);
      Expect(!failure, failure ? failure->message : "");
      for (size_t i = 0; i < results.size(); ++i)
        ExpectNear(found[i], results[i]->InOrder(), type == kF32 ? 1e-4 : 1.5e-2, call);
    });
  };
  run(Stage::kAttention, {&y});
  if (!has_nan) run(Stage::kAttentionGradient, {&dq, &dk, &dv});
}

void CheckWidened(Workers& workers, Random& random) {
  const int64_t inputs = random.Between(1, random.OneIn(3) ? 700 : 40),
                outputs = random.Between(1, 70);
  const Conv conv = {WindowOf({Same(random.Of({1, 1, 3, 12}), 1)}), random.Between(1, 2), inputs,
                     outputs, 1};
  const auto type = ElementType(random.Of({kF32, kF32, kBf16, kF16}));
  const auto stored = ElementType(random.Of({kS8, kU8, kBf16, kF16}));
  const Values x = Filled(InputsOf(conv), random);
  Values kernel = KernelOf(conv), y = OutputsOf(conv);
  for (double& weight : kernel.all) weight = random.Between(0, 255) - (stored == kU8 ? 0 : 128);
  for (int64_t i = 0; i < y.size(); ++i) {
    for (int64_t term = 0; term < inputs; ++term)
      y[i] += x[i / outputs * inputs + term] * kernel[term * outputs + i % outputs];
  }
  Values packed = InBlocksOfOutputs(kernel);
  std::replace_if(packed.all.begin(), packed.all.end(), [](double w) { return std::isnan(w); }, 9);
  TypedArray source(x, type, NAN), weights(packed.shape, stored, packed.all),
      found(OutputsOf(conv), type, 1);
  TestCall call = CallOf(conv);
  call.scalars["rank"] = call.scalars["packed"] = call.scalars["widened"] = 1;
  call.arrays["types"] = {type, stored, type};
  call.EndStage(Stage::kConv);
  call.operands = {source.Buffer(), weights.Buffer()}, call.results = {found.Buffer()};
  ForEachIsa([&] {
    std::fill(found.bytes.begin(), found.bytes.end(), 0x55);
    const auto failure = call.Run("stages_v3", workers);
    Expect(!failure, failure ? failure->message : "");
    ExpectNear(found, TypedArray::StoredExactly(y, 0), type == kF32 ? 0 : 0x1p-8, call);
  });
}

void CheckTransformers() {
  Random random(11);
  ThreadPools pools;
  for (int i = 0; i < ScaledCount(160); ++i) {
    VaryTuning(random);
    CheckAttention(pools[random.Bits()], random);
    CheckWidened(pools[random.Bits()], random);
  }
}

const bool kTransformersAdded = AddSuite("transformers", CheckTransformers);

}  // namespace
}  // namespace jb::testing
