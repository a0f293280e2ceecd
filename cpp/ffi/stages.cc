// The one call that runs networks. It binds its buffers to its stages, and runs each problem: each
// index of the axes that come before an image's.
#include <cstring>

#include "base/small_vector.h"
#include "cpu/workload.h"
#include "ffi/records.h"
#include "nn/widened.h"

namespace jb {
namespace {

using namespace nn;

constexpr Slot kX = {"x", Slot::kInput, &Stage::x}, kDx = {"dx", Slot::kInput, &Stage::dx};
constexpr Slot kY = {"y", Slot::kOutput, &Stage::y}, kDy = {"dy", Slot::kOutput, &Stage::dy};
constexpr Slot kDresidual = {"dresidual", Slot::kInput, &Stage::dresidual};
constexpr Slot kKernel = {"the kernel", Slot::kKernel, &Stage::kernel};
constexpr Slot kCenter = {"center", Slot::kVector, &Stage::center};
constexpr Slot kScale = {"the scale", Slot::kVector, &Stage::scale};
constexpr Slot kSums = {"the sums", Slot::kVector, &Stage::sums};
constexpr Slot kWeighted = {"the weighted sums", Slot::kVector, &Stage::weighted_sums};

constexpr Slot kZeroPoints[] = {{"the zero point", Slot::kScalar, &Stage::zero_point},
                                {"the zero points", Slot::kScalars, &Stage::zero_point}};

constexpr Slot kMatrices[kAxes] = {{"a matrix", Slot::kDepthMatrix, &Stage::depth_matrix},
                                   {"a matrix", Slot::kHeightMatrix, &Stage::height_matrix},
                                   {"a matrix", Slot::kWidthMatrix, &Stage::width_matrix}};
// What the field `matrices` says of an axis.
enum Sampling { kListed, kUnchanged, kByMatrix, kSamplings };

Number NumberOrSums(ElementType type) { return type == kS32 ? Number::kS32 : NumberOf(type); }

struct Kind {
  void (*run)(Workers&, Stage&);  // Null if it runs only as a chain.
  Signature signature;
};

const Kind& KindOf(Stage::Kind kind) {
  static const Kind* const kinds = new Kind[Stage::kAttention]{
      {Convolve, {{kX, kKernel}, {kY}}},
      {InputGradient, {{kDy, kKernel}, {kDx}}},
      {KernelGradient, {{kX, kDy}, {kKernel}}},
      {Convolve, {{kX}, {kY}}},
      {MaxPoolGradient, {{kX, kDy}, {kDx}}},
      {Convolve, {{kX}, {kY}}},
      {InputGradient, {{kDy}, {kDx}}},
      {Resample, {{kX}, {kY}}},
      {nullptr, {{kX}, {kY}}},
      {ApplyPostOps, {{kX}, {kY}}},
      {Moments, {{kX, kCenter}, {kSums, kWeighted}}},
      {PostOpGradient, {{kX, kDy}, {kDx, kWeighted, kSums, kDresidual}}},
      {LayerNorm, {{kX}, {kY}}},
      {LayerNormGradient, {{kX, kDy, kScale}, {kDx, kWeighted, kSums}}},
  };
  return kinds[kind];
}

bool Lacks(const Stage& stage, const Slot& slot) {
  if (slot.pointer == kDresidual.pointer) return !Takes(stage.post_ops, PostOp::kImage);
  return stage.kind == Stage::kMoments && !stage.centered &&
         (slot.pointer == kCenter.pointer || slot.pointer == kWeighted.pointer);
}

// An image has axes for its examples, its blocks and its lanes, beside the spatial ones.
constexpr int kOtherImageAxes = 3;
using Shape = SmallVector<int64_t, kAxes + kOtherImageAxes + 1>;

// Of the buffers of one stage.
using Types = SmallVector<int64_t, kMostPostOps + 8>;

Shape ShapeOf(const Conv& conv, Slot::Shape slot) {
  const auto around = [&](Shape shape, int64_t WindowAxis::* extent, const Shape& last) {
    for (int axis = kAxes - conv.window.rank; axis < kAxes; ++axis)
      shape.push_back(conv.window[axis].*extent);
    for (int64_t size : last) shape.push_back(size);
    return shape;
  };
  const int64_t examples = conv.examples, blocks = Blocks(conv.outputs), rows = conv.GroupInputs();
  if (const int axis = slot - Slot::kDepthMatrix; axis >= 0)
    return {conv.window[axis].out, conv.window[axis].in};
  if (slot == Slot::kVector) return {conv.outputs};
  if (slot == Slot::kPerExample) return {examples, conv.outputs};
  if (slot == Slot::kScalar) return {};
  if (slot == Slot::kScalars) return {examples};
  if (slot == Slot::kPerPixel) return around({examples}, &WindowAxis::out, {});
  if (slot == Slot::kKernel && conv.IsInteger()) {
    if (conv.IsByteStencil()) return {blocks, conv.SheetTerms(), kLanes, 4};
    return around({blocks}, &WindowAxis::taps, {conv.SheetTerms(), kLanes, 4});
  }
  if (slot == Slot::kKernel && conv.paired)
    return around({blocks}, &WindowAxis::taps, {CeilDiv(rows, 2), kLanes, 2});
  if (slot == Slot::kKernel && (conv.packed || conv.packed_forward))
    return around({blocks}, &WindowAxis::taps, {rows, kLanes});
  if (slot == Slot::kKernel) return around({}, &WindowAxis::taps, {rows, conv.outputs});
  if (slot == Slot::kOutput) return around({examples, blocks}, &WindowAxis::out, {kLanes});
  if (conv.dense_input) return around({examples, 1}, &WindowAxis::in, {conv.inputs});
  return around({examples, Blocks(conv.inputs)}, &WindowAxis::in, {kLanes});
}

Ints SizeOfImage(Ints shape, int rank) {
  Require(shape.size >= rank + kOtherImageAxes, "a buffer has ", shape.size, " axes, not ",
          rank + kOtherImageAxes, " or more");
  return Ints(shape.end() - 1 - rank, rank);
}

// Each axis takes its samples from the fronts of the record's lists.
void SetSamples(Stage& stage, const Record& record, Ints size) {
  Ints counts = record.fields[Record::kCounts], sources = record.fields[Record::kSources],
       weights = record.fields[Record::kWeights];
  Require(sources.size == weights.size, "there are ", sources.size, " sources and ", weights.size,
          " weights");
  Ints samplings = record.fields[Record::kMatrices];
  Require(samplings.size == 0 || samplings.size == size.size, "matrices has ", samplings.size,
          " entries");
  stage.samples.resize(kAxes - size.size);
  for (int64_t extent : size) {
    WindowAxis& axis = stage.conv.window.axes[stage.samples.size()];
    Require(axis.in > 0 && extent > 0, "an image has a spatial axis of size 0");
    const int64_t sampling = samplings.size ? samplings.Take(1)[0] : int64_t{kListed};
    Require(Within(sampling, kSamplings) && (sampling != kUnchanged || extent == axis.in),
            "matrices has ", sampling, " for an axis from ", axis.in, " to ", extent);
    axis.out = extent;
    stage.samples.push_back({{}, {}, {}});
    if (sampling != kListed) continue;
    Require(extent <= counts.size, "counts has too few entries for the result");
    SampledAxis& samples = stage.samples.back() = {{0}, {}, {}};
    for (int64_t count : counts.Take(extent)) {
      Require(Within(count, sources.size + 1), "a count of ", count, " does not fit the sources");
      samples.starts.push_back(samples.starts.back() + count);
      for (int64_t source : sources.Take(count)) {
        Require(Within(source, axis.in), "source ", source, " lies outside an axis of size ",
                axis.in);
        samples.sources.push_back(source);
      }
      for (int64_t bits : weights.Take(count)) samples.weights.push_back(FloatOfBits(bits));
    }
  }
  Require(counts.size == 0 && sources.size == 0,
          "counts or sources has too many entries for the result");
}

// Whether they subtract, multiply by and add a vector, and then at most add an image and activate.
bool HasGradient(const PostOps& post_ops) {
  auto next = post_ops.begin();
  const auto take = [&](PostOp::Kind kind, PostOp::Operand operand = PostOp::kVector) {
    return next != post_ops.end() && next->kind == kind && next->operand == operand &&
           (++next, true);
  };
  if (!take(PostOp::kSubtract) || !take(PostOp::kMultiply) || !take(PostOp::kAdd)) return false;
  take(PostOp::kAdd, PostOp::kImage);
  take(PostOp::kActivate);
  return next == post_ops.end();
}

class Problems {
 public:
  Problems(Call& call, const std::vector<Record>& records, int64_t ragged)
      : call_(call),
        rank_(records[0].Rank()),
        chained_(records.size() > 1 || !KindOf(records[0].kind).run) {
    const Ints shape = call.OperandShape(0);
    batch_ = shape.First(SizeOfImage(shape, rank_).data - 2 - shape.data);
    examples_ = shape[batch_.size];
    Require(records.size() <= kMostStages, "a chain has over ", kMostStages, " stages");
    stages_.reserve(records.size()), bindings_.reserve(call.buffer_count());
    for (const Record& record : records) Add(record, &record == &records.back());
    if (records[0].InputType() != kF32 || output_ != kF32 || chained_) ChooseConversion(ragged);
    if (!ragged) return;
    Require(ragged == rank_, "ragged is ", ragged, " for images of ", rank_, " axes");
    const Stage::Kind kind = stages_[0].kind;
    Require(!chained_ && kind != Stage::kResample && !Stage::IsLayerNorm(kind),
            "chains, resampling and layer norms cannot be ragged");
    const Buffer sizes = call.Operand(kS32);
    RequireShape("the sizes", sizes.shape, batch_, List{examples_, rank_, 3});
    sizes_ = reinterpret_cast<const AxisSizes*>(sizes.data);
    stages_[0].ragged = true;
  }

  void Run() const {
    call_.Accept();
    int64_t count = call_.HasWork();
    for (int64_t extent : batch_) count *= extent;
    double elements = 0;
    for (const Binding& binding : bindings_) elements += binding.size;
    // Threads share whole problems if that keeps them all busy, and otherwise each one's work.
    const int64_t threads = ThreadsFor(call_.workers(), count * elements / kLanes);
    const bool apart = threads > 1 && (count % threads == 0 ||
                                       count >= threads * ActiveTuning().examples_per_thread);
    ParallelFor(call_.workers(), {apart ? threads : 1, count}, [&](int64_t problem) {
      Workers& workers = apart ? CallingThread() : call_.workers();
      const bool is_whole = !sizes_ && examples_ <= widened_examples_;
      is_whole ? Solve(workers, problem, {0, examples_}) : SolveInRuns(workers, problem);
    });
  }

 private:
  // What a ragged call says of one axis of one example.
  struct AxisSizes {
    int32_t in, out, pad;
  };

  // Where each problem has its part of a buffer, and where a stage keeps that address.
  struct Binding {
    float* data;
    int64_t size, example_size;
    Number type;
    bool is_result;
    bool sums;  // Over the examples.
    size_t stage, post_op;
    float* Stage::* pointer;  // Null for a post-op.
  };

  void Add(const Record& record, bool is_last) {
    const Signature& signature =
        record.signature ? *record.signature : KindOf(record.kind).signature;
    const bool is_first = stages_.empty();
    input_ = record.InputType();
    Require(is_first || input_ == output_, "a stage takes XLA type ", input_,
            " after one that gives ", output_);
    output_ = record.OutputType();
    const bool is_adjoint = signature.operands[0].shape == Slot::kOutput;
    Require(record.Rank() == rank_, "the stages' ranks differ");
    const Shape before = is_first ? Shape{} : ShapeOf(stages_.back().conv, Slot::kOutput);
    const Ints given = is_adjoint ? call_.ResultShape(0) : call_.OperandShape(0);
    const Ints size = SizeOfImage(is_first ? given : Ints(before.begin(), before.size()), rank_);
    const int64_t lanes = *size.end(), channels = is_first ? 0 : stages_.back().conv.outputs;
    const bool dense = Stage::HasWindow(record.kind) && lanes != kLanes;
    Stage& stage = stages_.emplace_back(record.StageOn(size, dense));
    stage.conv.examples = examples_;
    if (stage.kind == Stage::kResample)
      SetSamples(stage, record, SizeOfImage(call_.ResultShape(0), rank_));

    Require(!record.Scalar(Record::kDense) || lanes == stage.conv.inputs, "x is not dense");
    Require(!is_adjoint || !dense || stage.post_ops.empty(), "a dense dx takes no post-ops");
    Require(!Stage::IsLayerNorm(stage.kind) || !std::count(size.begin(), size.end(), 0),
            "an image has a spatial axis of size 0");
    Require(stage.kind != Stage::kPostOpGradient || record.signature || HasGradient(stage.post_ops),
            "there is no gradient of the post-ops ", Ints(record.fields[Record::kPostOps]));
    Require(!stage.conv.paired || input_ == kBf16, "a kernel in bf16 needs images in bf16");
    Require(!chained_ || IsChainable(stage), "a chain cannot hold stage ", stages_.size() - 1);
    Require(!chained_ || stage.kind != Stage::kConv || stage.conv.packed,
            "a chain's kernels are packed");
    Require(is_last || !Takes(stage.post_ops, PostOp::kImage),
            "only the last stage's post-ops take an image");
    Require(is_first || stage.conv.inputs == channels, "a stage takes ", stage.conv.inputs,
            " channels after one that gives ", channels);

    Types types;
    kernel_ = stage.conv.IsInteger() || stage.conv.IsWidened()
                  ? ElementType(record.fields[Record::kTypes][1])
              : stage.conv.paired ? kBf16
                                  : kF32;
    for (size_t i = 0; i < signature.operands.size(); ++i) {
      const bool is_turned = is_adjoint && stage.conv.packed && i > 0;
      Bind(is_turned ? stage.conv.Adjoint() : stage.conv, signature.operands[i], types,
           is_first || i > 0);
    }
    for (int i = 0; i < record.fields[Record::kMatrices].size; ++i) {
      if (record.fields[Record::kMatrices][i] == kByMatrix)
        Bind(stage.conv, kMatrices[kAxes - rank_ + i], types, true);
    }
    if (const int64_t which = record.Scalar(Record::kZeroPoint, 3)) {
      Bind(stage.conv, kZeroPoints[which - 1], types, true);
      stage.zero_point_step = which - 1;
    }
    const Slot slots[] = {{"a post-op's vector", Slot::kVector, nullptr},
                          {"a post-op's image", Slot::kOutput, nullptr},
                          {"a post-op's vectors", Slot::kPerExample, nullptr},
                          {"a post-op's pixels", Slot::kPerPixel, nullptr},
                          {"a post-op's scalar", Slot::kScalar, nullptr}};
    for (int i = 0; i < stage.post_ops.size(); ++i) {
      const PostOp& op = stage.post_ops[i];
      if (op.HasOperand())
        Bind(is_adjoint ? stage.conv.Adjoint() : stage.conv, slots[op.operand], types, true, false,
             i);
    }
    for (const Slot& slot : signature.last_operands) Bind(stage.conv, slot, types, true);
    for (const Slot& slot : signature.results) Bind(stage.conv, slot, types, is_last, true);
    const Ints declared = record.fields[Record::kTypes], found(types.begin(), types.size());
    Require(declared.size == 0 || declared == found, "types is ", declared, ", not ", found);
  }

  ElementType TypeOf(const Conv& conv, const Slot& slot) const {
    switch (slot.shape) {
      case Slot::kInput:
        return conv.dense_input && conv.TermInputs() == 1 ? kF32 : input_;
      case Slot::kOutput:
        // A post-op's image is never of integers.
        return conv.dense_output || (!slot.pointer && IsInteger(NumberOrSums(output_))) ? kF32
                                                                                        : output_;
      case Slot::kKernel:
        return kernel_;
      case Slot::kScalar:
      case Slot::kScalars:
        return slot.pointer ? input_ : kF32;
      default:
        return kF32;
    }
  }

  // Adds the type of one of the latest stage's buffers. If it is the call's, this takes it.
  void Bind(const Conv& conv, const Slot& slot, Types& types, bool is_given, bool is_result = false,
            size_t post_op = 0) {
    if (Lacks(stages_.back(), slot)) return;
    const ElementType type = TypeOf(conv, slot);
    types.push_back(type);
    if (!is_given) return;
    const Buffer buffer = is_result ? call_.Result(type) : call_.Operand(type);
    const Shape shape = ShapeOf(conv, slot.shape);
    RequireShape(slot.name, buffer.shape, batch_, Ints(shape.begin(), shape.size()));
    int64_t size = 1;
    for (int64_t extent : shape) size *= extent;
    const bool is_shared = slot.shape >= Slot::kKernel;
    bindings_.push_back({reinterpret_cast<float*>(buffer.data), size,
                         is_shared ? 0 : size / Max(examples_, 1), NumberOrSums(type), is_result,
                         is_result && is_shared, stages_.size() - 1, post_op, slot.pointer});
  }

  // Stages convert narrow images as they go, if they can. Or else a few examples are widened for
  // them.
  void ChooseConversion(bool ragged) {
    Stage& first = stages_[0];
    const Conv& conv = first.conv;
    chained_ |= !ragged && IsChainable(first) && !GivesAnyType(first);
    const bool is_product =
        conv.TermInputs() > 1 || (first.kind == Stage::kConv && conv.dense_input);
    const bool is_pass = first.kind == Stage::kIdentity || first.kind == Stage::kMoments ||
                         first.kind == Stage::kPostOpGradient ||
                         (first.kind == Stage::kLayerNorm && AreInRegisters(first.post_ops));
    if (chained_ || is_product || is_pass) {
      first.conv.input_type = bindings_[0].type,
      stages_.back().conv.output_type = NumberOrSums(output_);
      return;
    }
    widens_ = true;
    int64_t each = 1, shared = 0;
    for (const Binding& b : bindings_)
      each += b.example_size, shared += b.example_size ? 0 : b.size;
    // Each run of examples reads all the weights again.
    widened_examples_ =
        CeilDiv(Max(ActiveTuning().widened_floats, kWidenedPerWeight * shared), each);
  }

  void Solve(Workers& workers, int64_t problem, Range examples,
             const AxisSizes* sizes = nullptr) const {
    std::vector<Stage> stages = stages_;
    for (Stage& stage : stages) stage.conv.examples = examples.size();
    Widened widened(workers);
    for (const Binding& b : bindings_) {
      float* data = Advanced(b.data, problem * b.size + examples.begin * b.example_size, b.type);
      if (widens_ && b.type != Number::kF32 && b.example_size > 0)
        data = widened.Add(data, examples.size() * b.example_size, b.type, b.is_result);
      (b.pointer ? stages[b.stage].*b.pointer : stages[b.stage].post_ops[b.post_op].values) = data;
    }
    // A stage without a window reads only the sizes of the result.
    const bool has_window = Stage::HasWindow(stages[0].kind);
    for (int i = 0; sizes && i < rank_; ++i) {
      const auto [in, out, pad] = sizes[i];
      Crop(stages[0].conv.window.axes[kAxes - rank_ + i], has_window ? in : out, out,
           has_window ? pad : 0);
    }
    chained_ ? RunChain(workers, stages) : KindOf(stages[0].kind).run(workers, stages[0]);
    widened.RoundResults();
  }

  // Consecutive examples of equal sizes run together, as far as they may be widened at once.
  void SolveInRuns(Workers& workers, int64_t problem) const {
    const auto for_each_sum = [&](const auto& visit) {
      for (const Binding& b : bindings_) {
        if (b.sums) std::for_each_n(b.data + problem * b.size, b.size, visit);
      }
    };
    const auto sizes = [&](int64_t example) {
      return sizes_ ? sizes_ + (problem * examples_ + example) * rank_ : nullptr;
    };
    for_each_sum([](float& sum) { sum = 0; });
    Totals totals;
    for (int64_t first = 0, end = 0; first < examples_; first = end) {
      while (end < examples_ && end - first < widened_examples_ &&
             (!sizes_ || !std::memcmp(sizes(first), sizes(end), rank_ * sizeof *sizes_)))
        ++end;
      Solve(workers, problem, {first, end}, sizes(first));
      totals.Drain(for_each_sum);
    }
    totals.Restore(for_each_sum);
  }

  Call& call_;
  const int rank_;
  ElementType input_, output_, kernel_;  // Of the latest stage.
  bool chained_, widens_ = false;
  int64_t widened_examples_ = INT64_MAX;
  Ints batch_;
  int64_t examples_;
  std::vector<Stage> stages_;
  std::vector<Binding> bindings_;
  const AxisSizes* sizes_ = nullptr;
};

}  // namespace

void RunStages(Call& call, const std::vector<Record>& records, int64_t ragged) {
  for (const Record& record : records) {
    if (record.kind < Stage::kAttention) continue;
    Require(records.size() == 1 && !ragged, "attention cannot be chained or ragged");
    return RunAttention(call, record);
  }
  Problems(call, records, ragged).Run();
}

}  // namespace jb
