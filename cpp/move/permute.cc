#include "move/permute.h"

#include "base/error.h"
#include "layout/sizes.h"
#include "move/mapped.h"

namespace jb {
namespace {

Tensor BindPart(const PermuteAttributes& attributes, int64_t size, const Buffer& buffer) {
  const int axis = static_cast<int>(attributes.axis);
  Descriptor descriptor = attributes.layout;
  Require(size >= 0 || (size == kBufferExtent && descriptor.BlockProduct(axis) == 1),
          "a part has the size ", size, " along axis ", axis);
  descriptor.sizes[axis] = size;
  return Bind(descriptor, buffer);
}

std::vector<Part> BindParts(const PermuteAttributes& attributes, Ints sizes,
                            const std::vector<Buffer>& buffers, const Tensor& like) {
  const int axis = static_cast<int>(attributes.axis) + 1;
  std::vector<Part> parts;
  parts.reserve(buffers.size());
  int64_t first = 0;
  for (int64_t i = 0; i < sizes.size; ++i) {
    const Tensor tensor = BindPart(attributes, sizes[i], buffers[i]);
    RequireSameBatch(like, tensor);
    const View& view = tensor.view;
    for (int other = 1; other < view.axes.size(); ++other) {
      Require(other == axis || view.axes[other].capacity == like.view.axes[other].capacity,
              "the parts have the extents ", like.view.axes[other].capacity, " and ",
              view.axes[other].capacity, " along axis ", other - 1);
    }
    parts.emplace_back(view, first);
    first += view.axes[axis].size;
    Require(first < kMaxBufferBytes, "the parts' sizes add up to more than the limit of 2^62");
  }
  return parts;
}

}  // namespace

void Permute(Workers& workers, const PermuteAttributes& attributes,
             const std::vector<Buffer>& input_buffers, const Buffer* sizes_operand,
             const std::vector<Buffer>& output_buffers) {
  const auto& [layout, axis, groups, inverse, sources, targets] = attributes;
  Require(axis >= 0 && axis < layout.rank(), "axis ", axis, " is outside the layout's ",
          layout.rank(), " axes");
  Require(layout.sizes[axis] == 0, "the layout's size at the permuted axis must be 0, not ",
          layout.sizes[axis]);
  Require(inverse == 0 || inverse == 1, "inverse is ", inverse, ", not 0 or 1");
  for (int64_t count : {sources.size, targets.size}) {
    Require(count >= 1 && count <= kMaxParts, count, " parts are outside 1..", kMaxParts);
  }
  const Tensor like = BindPart(attributes, sources[0], input_buffers[0]);
  const int along = static_cast<int>(axis) + 1;
  Mapping mapping(BindParts(attributes, sources, input_buffers, like),
                  BindParts(attributes, targets, output_buffers, like), along, 0);
  const auto end_of = [&](const Part& last) { return last.first + last.view.axes[along].size; };
  const int64_t total = end_of(mapping.sources.back()),
                output_total = end_of(mapping.targets.back());
  Require(total == output_total, "the sources add up to ", total, " and the targets to ",
          output_total);
  Require(groups >= 1 && total % groups == 0, groups, " groups do not divide the size ", total);
  const Sizes sizes(like, sizes_operand);
  for (const Part& target : mapping.targets) mapping.result_bytes += BytesOf(target.view);
  if (mapping.result_bytes == 0) return;
  const int64_t shuffled = inverse ? total / groups : groups;
  mapping.rules[along] = {
      0, 1, {{shuffled, along, total / shuffled}, {total / shuffled, along, 1}}};
  MoveMapped(workers, mapping, sizes);
}

}  // namespace jb
