#include "ffi/records.h"

#include <cstring>

namespace jb {
namespace {

using namespace nn;

constexpr const char* kKeyNames[Record::kKeys] = {
    "types",   "rank",     "channels", "window",    "post_ops", "winograd",    "packed",
    "epsilon", "centered", "counts",   "sources",   "weights",  "dense",       "zero_point",
    "widened", "heads",    "orders",   "score_ops", "matrices", "small_inputs"};
constexpr int kWindowFields = 6, kPostOpFields = 3, kUsualRecord = 32;
// The taps times the blocks of inputs. Offsets into their copies then fit 32 bits.
constexpr int64_t kMostByteCells = 1 << 18;

bool Uses(Stage::Kind kind, int64_t key) {
  if (key == Record::kMatrices) return kind == Stage::kResample;
  if (key == Record::kZeroPoint || key == Record::kWidened || key == Record::kSmallInputs)
    return kind == Stage::kConv;
  if (kind >= Stage::kAttention || key >= Record::kHeads)
    return kind >= Stage::kAttention && (key == Record::kTypes || key >= Record::kHeads);
  if (key == Record::kWindow) return Stage::HasWindow(kind);
  if (key == Record::kWinograd || key == Record::kDense) return Stage::Multiplies(kind);
  if (key == Record::kPacked) return kind <= Stage::kInputGradient;
  if (key == Record::kCentered && kind == Stage::kMoments) return true;
  if (key == Record::kCentered || key == Record::kEpsilon) return Stage::IsLayerNorm(kind);
  if (key != Record::kPostOps) return key <= Record::kChannels || kind == Stage::kResample;
  return kind != Stage::kKernelGradient && kind != Stage::kMaxPoolGradient &&
         kind != Stage::kMoments && kind != Stage::kLayerNormGradient;
}

bool IsByte(int64_t type) { return type == kS8 || type == kU8; }

// Only a kernel that is packed may be in bf16.
bool IsPaired(const Record& record) {
  const Ints types = record.fields[Record::kTypes];
  return record.Scalar(Record::kPacked) && !record.Scalar(Record::kWidened) && types.size > 1 &&
         types[1] == kBf16;
}

Conv ConvOf(const Record& record, Ints size, bool dense) {
  const Stage::Kind kind = record.kind;
  const Ints channels = record.fields[Record::kChannels];
  Require(channels.size == 3, "channels has ", channels.size, " entries, not 3");
  const int64_t inputs = channels[0], outputs = channels[1], groups = channels[2];
  for (int64_t count : channels) Require(count <= INT32_MAX, count, " channels are too many");
  Require(Min(inputs, outputs) >= Stage::HasWindow(kind) && groups >= 1 && inputs % groups == 0 &&
              outputs % groups == 0,
          "cannot connect ", inputs, " to ", outputs, " channels in ", groups, " groups");
  Require(!dense || groups == 1, "a dense input takes 1 group, not ", groups);
  Conv conv = {{{}, record.Rank()}, 1, inputs, outputs, groups, dense};
  conv.may_transform = record.Scalar(Record::kWinograd);
  conv.packed = record.Scalar(Record::kPacked);
  conv.paired = IsPaired(record);
  if (conv.paired) conv.microkernel = FindMicrokernel({Number::kBf16, Number::kBf16});
  if (!conv.microkernel) conv.microkernel = FindMicrokernel({Number::kF32, Number::kF32});
  if (const Ints types = record.fields[Record::kTypes]; IsByte(record.InputType())) {
    Require(kind == Stage::kConv && conv.packed && types.size > 2 && IsByte(types[1]),
            "integers need a convolution with a packed kernel of 8 bits");
    Require(!dense || inputs < kLanes, "a dense input of integers has under 16 channels");
    conv.input_type = NumberOf(types[0]), conv.kernel_type = NumberOf(types[1]);
    conv.microkernel = FindMicrokernel({Number::kU8, Number::kS8});
  }
  Require(conv.IsInteger() || !record.Scalar(Record::kZeroPoint, 3),
          "only integers have a zero point");
  conv.small_inputs = record.Scalar(Record::kSmallInputs);
  Require(!conv.small_inputs || (conv.IsInteger() && !record.Scalar(Record::kZeroPoint, 3)),
          "only integers without a zero point have small inputs");

  double taps = 1;
  for (int i = 0; i < size.size; ++i) {
    WindowAxis& axis = conv.window.axes[kAxes - size.size + i] = {size[i], size[i]};
    if (!Stage::HasWindow(kind)) continue;
    const int64_t* w = record.fields[Record::kWindow].data + i * kWindowFields;
    axis = MakeWindowAxis(size[i], w[0], w[1], w[2], w[3], w[4], w[5]);
    Require(axis.spread == 1 || !dense, "a dense input cannot be dilated");
    Require(axis.spread == 1 || Stage::Multiplies(kind) || Stage::IsSumPool(kind),
            "pooling cannot dilate its input");
    taps *= axis.taps;
  }
  const bool is_adjoint = kind == Stage::kInputGradient;
  const bool is_dense_layer =
      taps == 1 && groups == 1 && !dense && conv.window.AllOnes(&WindowAxis::spread);
  if (const Ints types = record.fields[Record::kTypes]; record.Scalar(Record::kWidened)) {
    Require(conv.packed && !conv.IsInteger() && types.size > 2 && is_dense_layer,
            "only the packed kernel of a dense layer in floats can be widened");
    conv.stored_type = NumberOf(types[1]);
  }
  if (is_adjoint && !conv.paired && is_dense_layer && conv.window.AllOnes(&WindowAxis::stride))
    std::swap(conv.packed, conv.packed_forward);
  Require(!is_adjoint || !conv.packed || (conv.paired && groups == 1),
          "an input gradient's packed kernel is a dense layer's, or in pairs with 1 group");
  Require(!conv.paired || (is_adjoint ? conv.Adjoint() : conv).MayPair(),
          "this convolution cannot take its inputs in pairs");
  // No buffer bounds the ones that a sum pool multiplies by.
  const double most =
      Stage::IsSumPool(kind)
          ? 0x1p20 + 8. * conv.window[kDepth].in * conv.window[kHeight].in * conv.window[kWidth].in
          : 0x1p56;
  Require(taps <= most, "a window of ", taps, " taps is too large");
  Require(!conv.IsInteger() || taps * Blocks(inputs) <= kMostByteCells, "a window of ", taps,
          " taps is too large for ", inputs, " channels of integers");
  Require(Stage::Multiplies(kind) || !Stage::HasWindow(kind) || conv.IsDepthwise(),
          "pooling keeps its channels apart");
  Require(Stage::HasWindow(kind) || (inputs == outputs && (groups == 1 || kind == Stage::kShuffle)),
          "a stage of kind ", kind, " cannot have the channels ", channels);
  return conv;
}

PostOps PostOpsOf(Ints fields, bool knows_examples, ElementType result) {
  Require(fields.size % kPostOpFields == 0 && fields.size <= kMostPostOps * kPostOpFields,
          "post_ops has ", fields.size, " entries, not 3 for each of up to ", kMostPostOps);
  PostOps post_ops;
  while (fields.size > 0) {
    const Ints field = fields.Take(kPostOpFields);
    Require(Within(field[0], PostOp::kKinds), "a post-op's kind is ", field[0], ", outside 0..5");
    post_ops.push_back({PostOp::Kind(field[0])});
    PostOp& op = post_ops.back();
    if (op.kind == PostOp::kActivate) {
      Require(field[1] > 0 && field[1] < kFunctions, "activation is ", field[1], ", outside 1..",
              kFunctions - 1);
      op.activation = {Function(field[1]), FloatOfBits(field[2])};
    } else if (op.kind == PostOp::kClip) {
      const int64_t lowest = result == kS8 ? -128 : 0;
      Require(IsByte(result) && fields.size == 0 && lowest <= field[1] && field[1] <= 0 &&
                  Within(field[2], lowest + 256),
              "the clip ", field, " must be the last post-op of an 8-bit result, and keep 0");
      op.low = field[1], op.high = field[2];
    } else {
      Require(Within(field[1], knows_examples ? PostOp::kScalar + 1 : PostOp::kPerExample) &&
                  field[2] == 0,
              "the post-op ", field, " takes neither a vector nor an image");
      op.operand = PostOp::Operand(field[1]);
    }
  }
  return post_ops;
}

// Python may ask about images and results that are empty, which no call has.
bool HasPixels(const Record& record, Ints size) {
  for (int i = 0; i < size.size && Stage::HasWindow(record.kind); ++i) {
    const int64_t* w = record.fields[Record::kWindow].data + i * kWindowFields;
    if (size[i] == 0 || (w[0] - 1.) * w[2] > (size[i] - 1.) * w[3] + w[4] + w[5]) return false;
  }
  return true;
}

}  // namespace

float FloatOfBits(int64_t bits) {
  Require(bits >= 0 && bits <= UINT32_MAX, bits, " is not the bits of an f32");
  const uint32_t word = bits;
  float value;
  std::memcpy(&value, &word, sizeof value);
  return value;
}

int64_t Record::Scalar(Key key, int64_t limit) const {
  const Ints field = fields[key];
  Require(field.size <= 1, kKeyNames[key], " has ", field.size, " entries, not 1");
  const int64_t value = field.size == 0 ? 0 : field[0];
  Require(Within(value, limit), kKeyNames[key], " is ", value, ", outside 0..", limit - 1);
  return value;
}

int Record::Rank() const {
  const int64_t rank = Scalar(kRank, kAxes + 1), entries = fields[kWindow].size;
  Require(!Stage::HasWindow(kind) || entries == rank * kWindowFields, "window has ", entries,
          " entries, not 6 for each of ", rank, " axes");
  Require(rank > 0, "rank is 0, not 1, 2 or 3");
  return rank;
}

ElementType Record::InputType() const {
  const Ints types = fields[kTypes];
  // The vectors are in f32, whatever the images are in.
  const auto narrow =
      std::find_if(types.begin(), types.end(), [](auto type) { return type != kF32; });
  if (narrow == types.end()) return kF32;
  const int64_t type = kind == Stage::kIdentity || Scalar(kWidened) ? types[0] : *narrow;
  Require(!IsInteger(NumberOf(type)) || type == types[0], "no stage takes XLA type ", type);
  return ElementType(type);
}

ElementType Record::OutputType() const {
  const ElementType input = InputType();
  if (input == kF32 && fields[kTypes].size == 0) return input;
  const int64_t last = fields[kTypes].end()[-1];
  if (!IsByte(input)) return kind == Stage::kIdentity && IsByte(last) ? ElementType(last) : input;
  Require(last != kS32 || fields[kPostOps].size == 0, "sums in int32 take no post-ops");
  if (last != kS32) NumberOf(last);
  return ElementType(last);
}

Stage Record::StageOn(Ints size, bool dense) const {
  return {
      kind, ConvOf(*this, size, dense),
      PostOpsOf(fields[kPostOps], kind == Stage::kIdentity || IsByte(InputType()), OutputType()),
      FloatOfBits(Scalar(kEpsilon, int64_t{1} << 32)), Scalar(kCentered) == 1};
}

std::vector<Record> DecodeRecords(Ints stages) {
  std::vector<Record> records;
  records.reserve(Min(stages.size / kUsualRecord + 1, kMostStages));
  do {
    Require(stages.size >= 2 && stages[0] >= 2 && stages[0] <= stages.size,
            "stages ends within a stage");
    Ints rest = stages.Take(stages[0]);
    const int64_t kind = rest.Take(2)[1];
    Require(Within(kind, Stage::kKinds), "a stage's kind is ", kind, ", which is unknown");
    Record& record = records.emplace_back(Record{Stage::Kind(kind)});
    for (bool seen[Record::kKeys] = {}; rest.size > 0;) {
      Require(rest.size >= 2 && Within(rest[1], rest.size - 1), "a stage ends within a field");
      const Ints head = rest.Take(2), values = rest.Take(head[1]);
      const int64_t key = head[0];
      Require(Within(key, Record::kKeys), "a field's key is ", key, ", which is unknown");
      Require(!std::exchange(seen[key], true), "a stage repeats ", kKeyNames[key]);
      Require(Uses(record.kind, key) || values.size == 0 || values == List{0}, "a stage of kind ",
              kind, " takes no ", kKeyNames[key]);
      if (Uses(record.kind, key)) record.fields[key] = values;
    }
  } while (stages.size > 0);
  return records;
}

int64_t ChainLength(Ints stages, List size, bool is_narrow) {
  std::vector<Stage> chain;
  for (const Record& record : DecodeRecords(stages)) {
    if (record.kind >= Stage::kAttention || record.Rank() != 2 || size.size() != 2 ||
        !HasPixels(record, size))
      break;
    const Stage stage = record.StageOn(size, record.Scalar(Record::kDense));
    if (chain.size() == kMostStages || !IsChainable(stage) ||
        !GainsByJoining(chain, stage, is_narrow))
      break;
    chain.push_back(stage);
    size = {stage.conv.window[kHeight].out, stage.conv.window[kWidth].out};
  }
  return Max(chain.size(), 1);
}

Conv ConvOfRecord(Ints stage) {
  const std::vector<Record> records = DecodeRecords(stage);
  Require(records.size() == 1 && records[0].kind <= Stage::kInputGradient,
          "this is not one convolution");
  const Record& record = records[0];
  Conv conv = ConvOf(record, {}, record.Scalar(Record::kDense));
  for (int i = 0, rank = record.Rank(); i < rank; ++i) {
    const int64_t* w = record.fields[Record::kWindow].data + i * kWindowFields;
    conv.window.axes[kAxes - rank + i] = {1, 1, w[0], w[1], w[2], w[3]};
  }
  return record.kind == Stage::kConv ? conv : conv.Adjoint();
}

}  // namespace jb
