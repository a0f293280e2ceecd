// The targets and their handlers. A move's shapes are checked as they are bound to descriptors.
#include "ffi/records.h"
#include "ffi/sized.h"
#include "layout/sizes.h"
#include "move/convert.h"
#include "move/permute.h"
#include "move/pixel_shuffle.h"
#include "move/reorder.h"
#include "move/reshape.h"
#include "move/slice.h"

namespace jb {
namespace {

std::optional<Buffer> TakeSizes(Call& call, const Descriptor& descriptor) {
  return descriptor.RunTimeAxes() ? std::optional(call.Operand(kS32)) : std::nullopt;
}

const Buffer* OrNull(const std::optional<Buffer>& buffer) { return buffer ? &*buffer : nullptr; }

Tensor TakeSource(Call& call, std::optional<ElementType> type = std::nullopt) {
  const Descriptor descriptor = DecodeDescriptor(call.Array("source"));
  return Bind(descriptor, call.Operand(type));
}

Tensor TakeTarget(Call& call, std::optional<ElementType> type = std::nullopt) {
  const Descriptor descriptor = DecodeDescriptor(call.Array("target"));
  return Bind(descriptor, call.Result(type));
}

void HandleReorder(Call& call) {
  const Tensor source = TakeSource(call), target = TakeTarget(call);
  const auto sizes = TakeSizes(call, source.descriptor);
  call.Accept();
  Reorder(call.workers(), source, OrNull(sizes), target);
}

void HandleReshape(Call& call) {
  const Tensor source = TakeSource(call), target = TakeTarget(call);
  const auto source_sizes = TakeSizes(call, source.descriptor);
  const auto target_sizes = TakeSizes(call, target.descriptor);
  const auto scratch = call.HasMoreResults() ? std::optional(call.Result()) : std::nullopt;
  call.Accept();
  Reshape(call.workers(), source, OrNull(source_sizes), target, OrNull(target_sizes),
          OrNull(scratch));
}

void HandlePermute(Call& call) {
  const PermuteAttributes attributes = {DecodeDescriptor(call.Array("layout")),
                                        call.Scalar("axis"),
                                        call.Scalar("groups"),
                                        call.Scalar("inverse"),
                                        call.Array("sources"),
                                        call.Array("targets")};
  std::vector<Buffer> inputs(attributes.sources.size), outputs(attributes.targets.size);
  for (Buffer& input : inputs) input = call.Operand();
  for (Buffer& output : outputs) output = call.Result();
  const auto sizes = TakeSizes(call, attributes.layout);
  call.Accept();
  Permute(call.workers(), attributes, inputs, OrNull(sizes), outputs);
}

void HandleConvert(Call& call) {
  enum Mode { kCast, kQuantize, kDequantize };
  const int64_t mode = call.Scalar("mode");
  const ElementType from = call.OperandType(0), to = call.ResultType(0);
  Require(mode == kCast || mode == (IsInteger(NumberOf(to)) ? kQuantize : kDequantize), "mode ",
          mode, " cannot give XLA type ", int{to});
  const Tensor source = TakeSource(call, from), target = TakeTarget(call, to);
  const auto take_scales = [&] {
    return mode == kCast ? std::nullopt : std::optional(call.Operand(kF32));
  };
  const auto scale = take_scales(), zero_point = take_scales();
  const auto sizes = TakeSizes(call, source.descriptor);
  call.Accept();
  Convert(call.workers(), {NumberOf(from), NumberOf(to), OrNull(scale), OrNull(zero_point)}, source,
          OrNull(sizes), target);
}

void HandleSlice(Call& call) {
  const Tensor source = TakeSource(call), target = TakeTarget(call);
  const Ints ranges = call.Array("ranges");
  const auto sizes = TakeSizes(call, source.descriptor);
  call.Accept();
  Slice(call.workers(), source, OrNull(sizes), ranges, target);
}

void HandlePixelShuffle(Call& call) {
  const Tensor source = TakeSource(call), target = TakeTarget(call);
  const PixelShuffleAttributes attributes = {call.Array("axes"), call.Scalar("factor"),
                                             call.Scalar("mode"), call.Scalar("inverse")};
  const auto sizes = TakeSizes(call, source.descriptor);
  call.Accept();
  PixelShuffle(call.workers(), attributes, source, OrNull(sizes), target);
}

void HandleCheck(Call& call) {
  const int64_t kind = call.Scalar("kind"), axis = call.Scalar("axis");
  const Buffer value = call.Operand(kS32), low = call.Operand(kS32), high = call.Operand(kS32),
               divisor = call.Operand(kS32), quotient = call.Result(kS32);
  call.Accept();
  CheckSizes(kind, axis, value, low, high, divisor, quotient);
}

}  // namespace

const std::vector<CallTarget>& CallTargets() {
  // Never destroyed, because XLA's threads may still be running at exit.
  static const auto* const targets = [] {
    auto* const all = new std::vector<CallTarget>{
        {"reorder", 1, "reorder", HandleReorder},
        {"reshape", 1, "reshape", HandleReshape},
        {"permute", 1, "permute", HandlePermute},
        {"convert", 1, "convert", HandleConvert},
        {"slice", 1, "slice", HandleSlice},
        {"pixel_shuffle", 1, "pixel shuffle", HandlePixelShuffle},
        {"check", 1, "size check", HandleCheck},
        {"stages", 3, "stages", HandleStages},
        {"sized", 1, "call with run-time sizes", HandleSized},
    };
    AddReleasedTargets(*all);
    return all;
  }();
  return *targets;
}

}  // namespace jb
