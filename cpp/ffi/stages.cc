// The one call that runs networks. It binds its buffers to its stages, and runs each problem: each
// index of the axes that come before an image's.
#include <cstring>

#include "cpu/workload.h"
#include "ffi/slots.h"
#include "nn/conv/methods.h"
#include "nn/widened.h"

namespace jb {
namespace {

using namespace nn;

Number NumberOrSums(ElementType type) { return type == kS32 ? Number::kS32 : NumberOf(type); }

// Of the buffers of one stage.
using Types = SmallVector<int64_t, kMostPostOps + 8>;

// It holds no address, so it serves every run of a compiled call.
class Problems {
 public:
  Problems(Call& call, const std::vector<Record>& records, StageOptions options)
      : rank_(records[0].Rank()),
        chained_(records.size() > 1 || !KindOf(records[0].kind).run),
        joins_(options.joined) {
    const int64_t ragged = options.ragged;
    const Ints shape = call.OperandShape(0);
    batch_.assign(shape.begin(), SizeOfImage(shape, rank_).data - 2);
    examples_ = shape[batch_.size()];
    Require(Within(options.joined, 2), "joined is ", options.joined, ", not 0 or 1");
    Require(records.size() <= kMostStages, "a chain has over ", kMostStages, " stages");
    stages_.reserve(records.size()), bindings_.reserve(call.buffer_count());
    for (const Record& record : records) Add(call, record, &record == &records.back());
    if (ragged) TakeSizes(call, ragged);
    if (records[0].InputType() != kF32 || output_ != kF32 || chained_) ChooseConversion();
    if (joins_) TakeJoined(call);
    call.Accept(Overwritable());
    count_ = call.HasWork();
    for (int64_t extent : batch_) count_ *= extent;
  }

  // Makes its one example the first of `count`, if that spares transforming weights for each.
  bool Repeat(int64_t count, Ints steps, int64_t operands) {
    Conv& conv = stages_[0].conv;
    if (stages_[0].kind != Stage::kConv || chained_ || sizes_ >= 0 || count_ != 1 ||
        examples_ != 1 || input_ != kF32 || !WinogradRank(conv))
      return false;
    const int64_t results = steps[operands];
    for (size_t i = 1; i < bindings_.size(); ++i) {
      const Binding& b = bindings_[i];
      if (steps[b.buffer + b.is_result * operands] != (b.example_size ? results : 0)) return false;
    }
    if (steps[0] == 0) return false;
    conv.input_example = steps[0] / sizeof(float), conv.output_example = results / sizeof(float);
    examples_ = count, stages_[0].ragged = true;
    return true;
  }

  void operator()(const Frame& frame, Workers& all) const {
    // Threads share whole problems if that keeps them all busy, and otherwise each one's work.
    const int64_t threads = ThreadsFor(all, count_ * elements_ / kLanes);
    const bool apart = threads > 1 && (count_ % threads == 0 ||
                                       count_ >= threads * ActiveTuning().examples_per_thread);
    ParallelFor(all, {apart ? threads : 1, count_}, [&](int64_t problem) {
      Workers& workers = apart ? CallingThread() : all;
      const bool is_whole = sizes_ < 0 && examples_ <= widened_examples_;
      is_whole ? Solve(frame, workers, problem, {0, examples_})
               : SolveInRuns(frame, workers, problem);
    });
  }

 private:
  // What a ragged call says of one axis of one example.
  struct AxisSizes {
    int32_t in, out, pad;
  };

  // Where each problem has its part of a buffer, and where a stage keeps that address.
  struct Binding {
    float* Of(const Frame& frame, int64_t problem, int64_t example = 0) const {
      char* const data = (is_result ? frame.Result(buffer) : frame.Operand(buffer)).buffer.data;
      return Advanced(reinterpret_cast<float*>(data),
                      start + problem * size + example * example_size, type);
    }

    int64_t buffer;  // Among the operands or the results.
    int64_t start, size, example_size;
    Number type;
    bool is_result;
    bool sums;  // Over the examples.
    size_t stage, post_op;
    float* Stage::* pointer;  // Null for a post-op.
  };

  // The images of an integer convolution's post-ops, if it gives f32.
  List Overwritable() const {
    List operands;
    const Stage& last = stages_.back();
    for (const Binding& b : bindings_) {
      const bool is_image =
          !b.pointer && stages_[b.stage].post_ops[b.post_op].operand == PostOp::kImage;
      if (is_image && last.conv.IsInteger() && output_ == kF32) operands.push_back(b.buffer);
    }
    return operands;
  }

  void TakeSizes(Call& call, int64_t ragged) {
    Require(ragged == rank_, "ragged is ", ragged, " for images of ", rank_, " axes");
    const Stage::Kind kind = stages_[0].kind;
    Require(!chained_ && kind != Stage::kResample && !Stage::IsLayerNorm(kind),
            "chains, resampling and layer norms cannot be ragged");
    sizes_ = call.operands_taken();
    RequireShape("the sizes", call.Operand(kS32).shape, batch_, List{examples_, rank_, 3});
    stages_[0].ragged = true;
  }

  void TakeJoined(Call& call) {
    for (Binding& b : bindings_) {
      if (b.buffer < 0) b.buffer = call.operands_taken(), b.size = joined_;
    }
    RequireShape("the joined vectors", call.Operand(kF32).shape, batch_, Ints(&joined_, 1));
  }

  void Add(Call& call, const Record& record, bool is_last) {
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
    const Ints given = is_adjoint ? call.ResultShape(0) : call.OperandShape(0);
    const Ints size = SizeOfImage(is_first ? given : Ints(before.begin(), before.size()), rank_);
    const int64_t lanes = *size.end(), channels = is_first ? 0 : stages_.back().conv.outputs;
    const bool dense = Stage::HasWindow(record.kind) && lanes != kLanes;
    Stage& stage = stages_.emplace_back(record.StageOn(size, dense));
    stage.conv.examples = examples_;
    if (stage.kind == Stage::kResample)
      SetSamples(stage, record, SizeOfImage(call.ResultShape(0), rank_));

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
      Bind(call, is_turned ? stage.conv.Adjoint() : stage.conv, signature.operands[i], types,
           is_first || i > 0);
    }
    for (int i = 0; i < record.fields[Record::kMatrices].size; ++i) {
      if (record.fields[Record::kMatrices][i] == kByMatrix)
        Bind(call, stage.conv, kMatrices[kAxes - rank_ + i], types, true);
    }
    if (const int64_t which = record.Scalar(Record::kZeroPoint, 3)) {
      Bind(call, stage.conv, kZeroPoints[which - 1], types, true);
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
        Bind(call, is_adjoint ? stage.conv.Adjoint() : stage.conv, slots[op.operand], types, true,
             false, i);
    }
    for (const Slot& slot : signature.last_operands) Bind(call, stage.conv, slot, types, true);
    for (const Slot& slot : signature.results) Bind(call, stage.conv, slot, types, is_last, true);
    const Ints declared = record.fields[Record::kTypes], found(types.begin(), types.size());
    Require(declared.size == 0 || declared == found, "types is ", declared, ", not ", found);
  }

  ElementType TypeOf(const Slot& slot) const {
    switch (slot.shape) {
      case Slot::kInput:
        return input_;
      case Slot::kOutput:
        // A post-op's image is never of integers.
        return !slot.pointer && IsInteger(NumberOrSums(output_)) ? kF32 : output_;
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
  void Bind(Call& call, const Conv& conv, const Slot& slot, Types& types, bool is_given,
            bool is_result = false, size_t post_op = 0) {
    if (Lacks(stages_.back(), slot)) return;
    const ElementType type = TypeOf(slot);
    types.push_back(type);
    if (!is_given) return;
    const Shape shape = ShapeOf(conv, slot.shape);
    const bool is_shared = slot.shape >= Slot::kKernel;
    const bool is_joined = joins_ && is_shared && !slot.pointer;
    const int64_t buffer = is_joined   ? -1
                           : is_result ? call.results_taken()
                                       : call.operands_taken();
    if (!is_joined) {
      RequireShape(slot.name, (is_result ? call.Result(type) : call.Operand(type)).shape, batch_,
                   Ints(shape.begin(), shape.size()));
    }
    int64_t size = 1;
    for (int64_t extent : shape) size *= extent;
    elements_ += size;
    bindings_.push_back({buffer, is_joined ? std::exchange(joined_, joined_ + size) : 0, size,
                         is_shared ? 0 : size / Max(examples_, 1), NumberOrSums(type), is_result,
                         is_result && is_shared, stages_.size() - 1, post_op, slot.pointer});
  }

  // Stages convert narrow images as they go, if they can. Or else a few examples are widened at a
  // time: by a convolution, which knows its method, or here.
  void ChooseConversion() {
    Stage& first = stages_[0];
    const bool convolves = Stage::HasWindow(first.kind) && first.kind != Stage::kMaxPoolGradient;
    const bool is_pass = first.kind == Stage::kIdentity || first.kind == Stage::kMoments ||
                         first.kind == Stage::kPostOpGradient ||
                         ((first.kind == Stage::kLayerNorm || first.kind == Stage::kResample) &&
                          AreInRegisters(first.post_ops));
    widens_ = !(chained_ || convolves || is_pass);
    if (!widens_) {
      first.conv.input_type = bindings_[0].type;
      stages_.back().conv.output_type = NumberOrSums(output_);
      return;
    }
    int64_t each = 1, shared = 0;
    for (const Binding& b : bindings_)
      each += b.example_size, shared += b.example_size ? 0 : b.size;
    widened_examples_ = WidenedExamples(each, shared);
  }

  void Solve(const Frame& frame, Workers& workers, int64_t problem, Range examples,
             const AxisSizes* sizes = nullptr) const {
    std::vector<Stage> stages = stages_;
    for (Stage& stage : stages) stage.conv.examples = examples.size();
    Widened widened(workers);
    for (const Binding& b : bindings_) {
      float* data = b.Of(frame, problem, examples.begin);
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
  void SolveInRuns(const Frame& frame, Workers& workers, int64_t problem) const {
    const auto for_each_sum = [&](const auto& visit) {
      for (const Binding& b : bindings_) {
        if (b.sums) std::for_each_n(b.Of(frame, problem), b.size, visit);
      }
    };
    const auto* const table =
        sizes_ < 0 ? nullptr : reinterpret_cast<AxisSizes*>(frame.Operand(sizes_).buffer.data);
    const auto sizes = [&](int64_t example) {
      return table ? table + (problem * examples_ + example) * rank_ : nullptr;
    };
    for_each_sum([](float& sum) { sum = 0; });
    Totals totals;
    for (int64_t first = 0, end = 0; first < examples_; first = end) {
      while (end < examples_ && end - first < widened_examples_ &&
             (!table || !std::memcmp(sizes(first), sizes(end), rank_ * sizeof *table)))
        ++end;
      Solve(frame, workers, problem, {first, end}, sizes(first));
      totals.Drain(for_each_sum);
    }
    totals.Restore(for_each_sum);
  }

  const int rank_;
  ElementType input_, output_, kernel_;  // Of the latest stage.
  const bool chained_, joins_;
  bool widens_ = false;
  int64_t widened_examples_ = INT64_MAX;
  List batch_;
  int64_t count_, examples_;
  double elements_ = 0;  // Of a problem.
  int64_t joined_ = 0;   // The floats in that operand.
  int64_t sizes_ = -1;   // Which operand has them.
  std::vector<Stage> stages_;
  std::vector<Binding> bindings_;
};

StageOptions OptionsOf(Call& call) { return {call.ScalarOr0("ragged"), call.ScalarOr0("joined")}; }

}  // namespace

void RunStages(Call& call, const std::vector<Record>& records, StageOptions options) {
  for (const Record& record : records) {
    if (record.kind < Stage::kAttention) continue;
    Require(records.size() == 1 && !options.ragged && !options.joined,
            "attention cannot be chained or ragged, and has no vectors to join");
    return RunAttention(call, record);
  }
  call.Run(Problems(call, records, options));
}

void HandleStages(Call& call) {
  RunStages(call, DecodeRecords(call.Array("stages")), OptionsOf(call));
}

bool RunStagesRepeated(Call& call, int64_t count, Ints steps) {
  const std::vector<Record> records = DecodeRecords(call.Array("stages"));
  if (records.size() > 1 || !records[0].Scalar(Record::kWinograd)) return false;
  Problems problems(call, records, OptionsOf(call));
  if (!problems.Repeat(count, steps, call.operands_taken())) return false;
  return call.Run(std::move(problems)), true;
}

}  // namespace jb
