// Binds the buffers of attention, whose heads may lie in any of three orders.
#include "nn/attention.h"

#include "ffi/records.h"

namespace jb {
namespace {

using namespace nn;

// In the order of their codes in docs/format.md.
enum Order { kBlocked, kByToken, kByHead, kOrders };
constexpr int kOwnAxes = 4, kScoreOpFields = 2;

class Binder {
 public:
  explicit Binder(Call& call) : call_(call) {
    const Ints shape = Checked(call.OperandShape(0));
    batch_ = shape.First(shape.size - kOwnAxes), examples_ = shape[batch_.size];
    Require(!IsInteger(NumberOf(type_)), "attention takes no XLA type ", type_);
  }

  int64_t examples() const {
    int64_t count = examples_;
    for (int64_t extent : batch_) count *= extent;
    return count;
  }
  Ints types() const { return types_; }

  int64_t TokensOf(int64_t operand, int64_t order) const {
    return Checked(call_.OperandShape(operand)).end()[order == kByToken ? -3 : -2];
  }

  Heads Take(const char* name, bool is_result, int64_t order, int64_t heads, int64_t tokens,
             int64_t width) {
    Require(Within(order, kOrders), "the order of ", name, " is ", order, ", outside 0..2");
    Require(order != kBlocked || width % kLanes == 0, "blocks cannot hold heads of width ", width);
    const Buffer buffer = is_result ? call_.Result(type_) : call_.Operand(type_);
    types_.push_back(type_);
    RequireShape(name, buffer.shape, batch_,
                 order == kBlocked   ? List{examples_, heads * width / kLanes, tokens, kLanes}
                 : order == kByToken ? List{examples_, tokens, heads, width}
                                     : List{examples_, heads, tokens, width});
    return {reinterpret_cast<float*>(buffer.data),
            NumberOf(type_),
            width,
            heads * tokens * width,
            order == kByToken ? width : tokens * width,
            order == kBlocked   ? kLanes
            : order == kByToken ? heads * width
                                : width,
            order == kBlocked ? tokens * kLanes : kLanes};
  }

  // Each of its axes may have a size of 1 instead.
  ScoreOperand TakeOperand(bool compares, const Attention& a) {
    const bool is_bool = compares && call_.OperandType(types_.size()) == kBool;
    const ElementType type = is_bool ? kBool : compares ? kS32 : kF32;
    const Buffer buffer = call_.Operand(type);
    types_.push_back(type);
    const int64_t* const own = Checked(buffer.shape).end() - kOwnAxes;
    List shape = {examples_, a.heads, a.queries, a.keys};
    for (int i = 0; i < kOwnAxes; ++i) shape[i] = own[i] == 1 ? 1 : shape[i];
    RequireShape("an operand of the scores", buffer.shape, batch_, shape);
    int64_t steps[kOwnAxes], size = 1;
    for (int i = kOwnAxes - 1; i >= 0; size *= shape[i--]) steps[i] = shape[i] > 1 ? size : 0;
    const float* const values = reinterpret_cast<float*>(buffer.data);
    return {values, examples_, size, steps[0], steps[1], steps[2], steps[3] != 0, is_bool};
  }

 private:
  static Ints Checked(Ints shape) {
    Require(shape.size >= kOwnAxes, "a buffer has ", shape.size, " axes, not 4 or more");
    Require(!std::count(shape.begin(), shape.end(), 0), "attention takes no empty buffer");
    return shape;
  }

  Call& call_;
  const ElementType type_ = call_.OperandType(0);
  Ints batch_;
  int64_t examples_;
  List types_;
};

}  // namespace

void RunAttention(Call& call, const Record& record) {
  const Ints heads = record.fields[Record::kHeads], orders = record.fields[Record::kOrders];
  Require(heads.size == 4 && orders.size == 4, "heads and orders must have 4 entries each");
  for (int64_t count : heads) Require(count > 0 && count <= INT32_MAX, "heads is ", heads);
  Require(heads[0] % heads[1] == 0, heads[0], " heads cannot share ", heads[1], " of keys");
  Binder binder(call);
  Attention a = {};
  a.examples = binder.examples(), a.heads = heads[0], a.key_heads = heads[1];
  a.queries = binder.TokensOf(0, orders[0]), a.keys = binder.TokensOf(1, orders[1]);
  const auto take = [&](const char* name, int which, bool is_result) {
    const bool of_keys = which == 1 || which == 2;
    return binder.Take(name, is_result, orders[which], heads[of_keys], of_keys ? a.keys : a.queries,
                       heads[2 + which / 2]);
  };
  a.q = take("q", 0, false), a.k = take("k", 1, false), a.v = take("v", 2, false);

  Ints ops = record.fields[Record::kScoreOps];
  Require(ops.size % kScoreOpFields == 0 && ops.size <= kMostPostOps * kScoreOpFields,
          "score_ops has ", ops.size, " entries, not 2 for each of up to ", kMostPostOps);
  for (a.softmax = -1; ops.size > 0;) {
    const Ints field = ops.Take(kScoreOpFields);
    Require(Within(field[0], ScoreOp::kKinds), "a score op's kind is ", field[0], ", outside 0..7");
    ScoreOp& op = a.ops.emplace_back(ScoreOp{ScoreOp::Kind(field[0]), FloatOfBits(field[1])});
    if (op.kind == ScoreOp::kSoftmax) {
      Require(std::exchange(a.softmax, a.ops.size() - 1) < 0, "score_ops has two softmaxes");
      continue;
    }
    Require(
        a.softmax < 0 || (op.kind != ScoreOp::kAdd && op.kind < ScoreOp::kSoftmax && op.fill == 0),
        "the score op ", field, " follows the softmax, and is not linear");
    if (op.kind > ScoreOp::kSoftmax) continue;
    const bool compares = op.kind >= ScoreOp::kAtLeast;
    op.a = binder.TakeOperand(compares, a);
    if (compares) op.b = binder.TakeOperand(true, a);
  }
  Require(a.softmax >= 0, "score_ops has no softmax");

  const bool is_gradient = record.kind == Stage::kAttentionGradient;
  a.y = take(is_gradient ? "dy" : "y", 3, !is_gradient);
  if (is_gradient)
    a.dq = take("dq", 0, true), a.dk = take("dk", 1, true), a.dv = take("dv", 2, true);
  const Ints declared = record.fields[Record::kTypes];
  Require(declared.size == 0 || declared == binder.types(), "types is ", declared, ", not ",
          binder.types());
  call.Accept();
  (is_gradient ? AttentionGradient : Attend)(call.workers(), a);
}

}  // namespace jb
