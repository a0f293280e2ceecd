// The handlers of moves. Their buffers' shapes are checked as they are bound to descriptors.
#include <optional>
#include <vector>

#include "ffi/targets.h"
#include "layout/sizes.h"
#include "move/permute/permute.h"
#include "move/reorder.h"
#include "move/reshape.h"

namespace jb {
namespace {

std::optional<Buffer> TakeSizes(Call& call, const Descriptor& descriptor) {
  return descriptor.RunTimeAxes() ? std::optional(call.Operand(kS32)) : std::nullopt;
}

const Buffer* OrNull(const std::optional<Buffer>& buffer) { return buffer ? &*buffer : nullptr; }

Tensor TakeSource(Call& call) {
  const Descriptor descriptor = DecodeDescriptor(call.Array("source"));
  return Bind(descriptor, call.Operand());
}

Tensor TakeTarget(Call& call) {
  const Descriptor descriptor = DecodeDescriptor(call.Array("target"));
  return Bind(descriptor, call.Result());
}

}  // namespace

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

void HandleCheck(Call& call) {
  const int64_t kind = call.Scalar("kind"), axis = call.Scalar("axis");
  const Buffer value = call.Operand(kS32), low = call.Operand(kS32), high = call.Operand(kS32),
               divisor = call.Operand(kS32), quotient = call.Result(kS32);
  call.Accept();
  CheckSizes(kind, axis, value, low, high, divisor, quotient);
}

}  // namespace jb
