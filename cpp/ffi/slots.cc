#include "ffi/slots.h"

namespace jb {

using namespace nn;

namespace {

constexpr Slot kX = {"x", Slot::kInput, &Stage::x}, kDx = {"dx", Slot::kInput, &Stage::dx};
constexpr Slot kY = {"y", Slot::kOutput, &Stage::y}, kDy = {"dy", Slot::kOutput, &Stage::dy};
constexpr Slot kDresidual = {"dresidual", Slot::kInput, &Stage::dresidual};
constexpr Slot kKernel = {"the kernel", Slot::kKernel, &Stage::kernel};
constexpr Slot kCenter = {"center", Slot::kVector, &Stage::center};
constexpr Slot kScale = {"the scale", Slot::kVector, &Stage::scale};
constexpr Slot kSums = {"the sums", Slot::kVector, &Stage::sums};
constexpr Slot kWeighted = {"the weighted sums", Slot::kVector, &Stage::weighted_sums};

}  // namespace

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

}  // namespace jb
