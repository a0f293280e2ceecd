// Translates the network calls that releases have stored into stages.
#include <deque>

#include "ffi/records.h"

namespace jb {
namespace {

using nn::PostOp;
using nn::Stage;

List ListOf(Ints values) { return {values.begin(), values.end()}; }

int64_t LastOf(Ints shape) { return shape.size > 0 ? shape[shape.size - 1] : 0; }

void Append(List& list, const List& more) {
  for (int64_t value : more) list.push_back(value);
}

// An epilogue is five numbers that choose from a fixed list.
List PostOpsOfEpilogue(Ints epilogue) {
  Require(epilogue.size == 5, "epilogue has ", epilogue.size, " entries, not 5");
  Require(Within(epilogue[0] | epilogue[1] | epilogue[2], 2), "the epilogue ", epilogue,
          " has a flag other than 0 or 1");
  List post_ops;
  if (epilogue[0]) Append(post_ops, {PostOp::kMultiply, PostOp::kVector, 0});
  if (epilogue[1]) Append(post_ops, {PostOp::kAdd, PostOp::kVector, 0});
  if (epilogue[2]) Append(post_ops, {PostOp::kAdd, PostOp::kImage, 0});
  if (epilogue[3]) Append(post_ops, {PostOp::kActivate, epilogue[3], epilogue[4]});
  return post_ops;
}

List TakeEpilogue(Call& call) { return PostOpsOfEpilogue(call.Array("epilogue")); }

// In version 1 there is a bias, perhaps a scale, and an `activation`.
List TakeBiasedEpilogue(Call& call, bool scale) {
  if (call.version() > 1) return TakeEpilogue(call);
  const int64_t function = call.Scalar("activation");
  Require(Within(function, 3), "activation is ", function, ", not 0, 1 or 2");
  return PostOpsOfEpilogue(List{scale, 1, 0, function, 0});
}

// A record that owns its fields.
struct Translated {
  Record View() const {
    Record record = {kind, {}, signature};
    std::copy(std::begin(fields), std::end(fields), record.fields);
    return record;
  }

  Stage::Kind kind;
  List fields[Record::kKeys];
  const Signature* signature = nullptr;
};

Translated RecordOf(Stage::Kind kind, int64_t rank, const List& channels, const List& post_ops) {
  return {kind, {{}, {rank}, channels, {}, post_ops}};
}

template <Stage::Kind kKind>
void HandleWindowed(Call& call) {
  const bool is_first = call.version() == 1;
  List w = ListOf(call.Array("window"));
  if (is_first) {
    Require(w.size() == 10, "window has ", w.size(), " entries, not 10");
    for (int i = 6; i < 10; ++i) Require(w[i] >= 0, "a padding is ", w[i], ", below 0");
    const int64_t lanes = kKind == Stage::kInputGradient ? LastOf(call.ResultShape(0)) : nn::kLanes;
    Require(lanes == nn::kLanes, "dx has blocks of ", lanes, ", not ", nn::kLanes);
    w = {w[0], w[2], w[4], 1, w[6], w[7], w[1], w[3], w[5], 1, w[8], w[9]};
  }
  Translated record = RecordOf(kKind, w.size() / 6, ListOf(call.Array("channels")), {});
  List* const fields = record.fields;
  fields[Record::kWindow] = w;
  if (kKind == Stage::kConv) fields[Record::kPostOps] = TakeBiasedEpilogue(call, false);
  if (!is_first) {
    if (kKind == Stage::kInputGradient || kKind == Stage::kMaxPool)
      fields[Record::kPostOps] = TakeEpilogue(call);
    if (kKind <= Stage::kKernelGradient) fields[Record::kWinograd] = {call.ScalarOr0("winograd")};
    if (kKind == Stage::kConv) fields[Record::kPacked] = {call.ScalarOr0("blocked_kernel")};
  }
  RunStages(call, {record.View()}, {call.ScalarOr0("ragged")});
}

// These subtract the operand `center`. Their images have two spatial axes unless they are ragged.
void RunCentered(Call& call, Stage::Kind kind, int center, const Signature* signature = nullptr) {
  const int64_t ragged = call.ScalarOr0("ragged"), channels = LastOf(call.OperandShape(center));
  Translated record = RecordOf(kind, ragged ? ragged : 2, {channels, channels, 1}, {});
  record.signature = signature;
  if (kind == Stage::kMoments) {
    record.fields[Record::kCentered] = {1};
  } else {
    Append(record.fields[Record::kPostOps] = {PostOp::kSubtract, PostOp::kVector, 0},
           TakeBiasedEpilogue(call, true));
  }
  RunStages(call, {record.View()}, {ragged});
}

// A post-op gradient whose dx is left out, or else has a slope and an offset.
template <bool kHasDx>
void HandlePullBack(Call& call) {
  Signature signature = {
      {{"x", Slot::kInput, &Stage::x}, {"dy", Slot::kOutput, &Stage::dy}},
      {{"dscale", Slot::kVector, &Stage::weighted_sums}, {"dbias", Slot::kVector, &Stage::sums}}};
  if (kHasDx) {
    signature.last_operands = {{"slope", Slot::kVector, &Stage::slope},
                               {"offset", Slot::kVector, &Stage::offset}};
    signature.results.insert(signature.results.begin(), {"dx", Slot::kInput, &Stage::dx});
    signature.results.push_back({"dresidual", Slot::kInput, &Stage::dresidual});
  }
  RunCentered(call, Stage::kPostOpGradient, 2, &signature);
}

template <Stage::Kind kKind>
void HandleLayerNorm(Call& call) {
  const int64_t channels = call.Scalar("channels");
  Translated record = RecordOf(kKind, 2, {channels, channels, 1},
                               kKind == Stage::kLayerNorm ? TakeEpilogue(call) : List{});
  record.fields[Record::kEpsilon] = {call.Scalar("epsilon")};
  record.fields[Record::kCentered] = {call.Scalar("centered")};
  RunStages(call, {record.View()});
}

void HandleResample(Call& call) {
  const int64_t channels = call.Scalar("channels"), rank = call.Scalar("rank");
  Translated record = RecordOf(Stage::kResample, rank, {channels, channels, 1}, TakeEpilogue(call));
  record.fields[Record::kCounts] = ListOf(call.Array("counts"));
  record.fields[Record::kSources] = ListOf(call.Array("sources"));
  record.fields[Record::kWeights] = ListOf(call.Array("weights"));
  RunStages(call, {record.View()});
}

// A stage is 21 numbers: its kind, its channels, a window of two axes and an epilogue. The last
// kind is a gate, which multiplies by a vector for each example.
void HandleChain(Call& call) {
  constexpr Stage::Kind kKinds[] = {Stage::kConv, Stage::kMaxPool, Stage::kShuffle,
                                    Stage::kIdentity};
  Ints rest = call.Array("stages");
  Require(rest.size > 0 && rest.size % 21 == 0, "stages ends within a stage");
  std::deque<Translated> translated;
  std::vector<Record> records;
  while (rest.size > 0) {
    const int64_t code = rest.Take(1)[0];
    Require(Within(code, 4), "a stage's kind is ", code, ", outside 0..3");
    const List channels = ListOf(rest.Take(3)), window = ListOf(rest.Take(12));
    const Stage::Kind kind = kKinds[code];
    List post_ops = PostOpsOfEpilogue(rest.Take(5));
    Require(Stage::HasWindow(kind) || window == List{1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0},
            "a shuffle or a gate keeps its image's shape");
    Require(kind != Stage::kIdentity || post_ops.empty(), "a gate takes no epilogue");
    if (kind == Stage::kIdentity) post_ops = {PostOp::kMultiply, PostOp::kPerExample, 0};
    Translated& record = translated.emplace_back(RecordOf(kind, 2, channels, post_ops));
    record.fields[Record::kWindow] = window;
    record.fields[Record::kPacked] = {kind == Stage::kConv};
    records.push_back(record.View());
  }
  RunStages(call, records);
}

}  // namespace

void AddReleasedTargets(std::vector<CallTarget>& targets) {
  const auto add = [&](const char* name, int versions, const char* operation, Handler handler) {
    for (int version = 1; version <= versions; ++version)
      targets.push_back({name, version, operation, handler});
  };
  add("conv", 2, "conv", HandleWindowed<Stage::kConv>);
  add("conv_input_grad", 2, "conv input gradient", HandleWindowed<Stage::kInputGradient>);
  add("conv_kernel_grad", 2, "conv kernel gradient", HandleWindowed<Stage::kKernelGradient>);
  add("max_pool", 2, "max_pool", HandleWindowed<Stage::kMaxPool>);
  add("max_pool_grad", 2, "max_pool gradient", HandleWindowed<Stage::kMaxPoolGradient>);
  add("moments", 1, "moments", [](Call& call) { RunCentered(call, Stage::kMoments, 1); });
  add("normalize", 2, "normalize", [](Call& call) { RunCentered(call, Stage::kIdentity, 1); });
  add("normalize_sums", 2, "normalize sums", HandlePullBack<false>);
  add("normalize_grad", 2, "normalize gradient", HandlePullBack<true>);
  add("layer_norm", 1, "layer norm", HandleLayerNorm<Stage::kLayerNorm>);
  add("layer_norm_grad", 1, "layer norm gradient", HandleLayerNorm<Stage::kLayerNormGradient>);
  add("resample", 1, "resample", HandleResample);
  add("chain", 1, "chain", HandleChain);
}

}  // namespace jb
