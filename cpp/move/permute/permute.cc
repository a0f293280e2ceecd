#include "move/permute/permute.h"

#include <algorithm>

#include "base/error.h"
#include "cpu/tuning.h"
#include "layout/sizes.h"
#include "move/copy/copy.h"
#include "move/permute/by_table.h"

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
  const int64_t block = attributes.layout.BlockProduct(axis - 1);
  std::vector<Part> parts;
  parts.reserve(buffers.size());
  int64_t first = 0;
  for (int64_t i = 0; i < sizes.size; ++i) {
    const Tensor tensor = BindPart(attributes, sizes[i], buffers[i]);
    RequireSameBatchAndWidth(like, tensor);
    const View& view = tensor.view;
    for (int other = 1; other < view.axes.size(); ++other) {
      Require(other == axis || view.axes[other].capacity == like.view.axes[other].capacity,
              "the parts have the extents ", like.view.axes[other].capacity, " and ",
              view.axes[other].capacity, " along axis ", other - 1);
    }
    const Axis along = view.axes[axis];
    parts.push_back({view.data, tensor.bytes, first, along.size, along.capacity / block});
    first += along.size;
    Require(first < kMaxBufferBytes, "the parts' sizes add up to more than the limit of 2^62");
  }
  return parts;
}

Digit& DigitOf(View& view, int axis) {
  return *std::find_if(view.digits.begin(), view.digits.end(),
                       [&](const Digit& digit) { return digit.axis == axis; });
}

// Whether the indices of `axis` lie at one stride, as when its block directly follows it.
bool IsEven(const View& view, int axis) {
  const int64_t stride = OffsetAlong(view, axis, 1);
  return std::all_of(view.digits.begin(), view.digits.end(), [&](const Digit& digit) {
    return digit.axis != axis || digit.stride == digit.weight * stride;
  });
}

// Narrows `axis` to the indices from `first` on, which starts a block unless the axis is even.
View Narrowed(View view, int axis, int64_t first, Axis extent) {
  view.data += OffsetAlong(view, axis, first);
  view.axes[axis] = extent;
  if (!IsEven(view, axis)) return view;
  for (int i = view.digits.size() - 1; i >= 0; --i) {
    if (view.digits[i].axis == axis && view.digits[i].weight > 1) view.digits.Take(i);
  }
  DigitOf(view, axis).extent = extent.capacity;
  return view;
}

// Makes the groups of an unblocked axis an axis of their own. A shuffle's target has them as the
// finer of the two.
View Regrouped(View view, int axis, int64_t groups, bool target) {
  if (groups == 1) return view;
  Digit& digit = DigitOf(view, axis);
  const int64_t stride = digit.stride, group_size = view.axes[axis].size / groups;
  view.axes[axis] = {group_size, group_size};
  digit = {axis, group_size, 1, target ? stride * groups : stride};
  view.digits.push_back({view.axes.size(), groups, 1, target ? stride : stride * group_size});
  view.axes.push_back({groups, groups});
  return view;
}

// Whether to run each overlap of two parts as a strided copy. That needs no table, zeros the other
// axes' padding in the same pass, and skips what lies beyond run-time sizes.
bool PrefersCopies(const View& like, int axis, int64_t block, int64_t groups,
                   const std::vector<Part>& inputs, const std::vector<Part>& outputs,
                   bool has_sizes) {
  const int64_t total = inputs.back().first + inputs.back().size;
  const int64_t overlaps = inputs.size() + outputs.size() - 1;
  const auto aligned = [&](const std::vector<Part>& parts) {
    return std::all_of(parts.begin(), parts.end(),
                       [&](const Part& part) { return part.first % block == 0; });
  };
  const bool even = IsEven(like, axis);
  const bool possible = groups == 1 ? even || (aligned(inputs) && aligned(outputs))
                                    : even && overlaps == 1 && total % block == 0;
  if (!possible) return false;

  const Tuning& tuning = ActiveTuning();
  bool padded = has_sizes;
  for (int other = 0; other < like.axes.size(); ++other) {
    padded |= other != axis && like.axes[other].size < like.axes[other].capacity;
  }
  if (padded || total > tuning.long_axis) return true;
  if (groups > 1) return std::min(groups, total / groups) >= tuning.transposed_groups;
  // Each copy decides on threads alone, so it must not fall short where the whole would not.
  int64_t bytes = 0;
  for (const Part& output : outputs) bytes += output.bytes;
  const int64_t threaded = tuning.threaded_bytes;
  const int64_t run_bytes = total / block / overlaps * OffsetAlong(like, axis, block);
  return run_bytes >= tuning.long_run_bytes && (bytes < threaded || bytes / overlaps >= threaded);
}

// Calls visit(select, workers), where select(view) gives the examples of a view to work on.
template <class Visit>
void ForEachShape(Workers& workers, const Sizes& sizes, int64_t bytes, const Visit& visit) {
  if (!sizes.ragged()) return visit([&](const View& view) { return sizes.Shared(view); }, workers);
  ForEachExample(workers, sizes.examples(), bytes, [&](int64_t example, Workers& helpers) {
    visit([&](const View& view) { return sizes.Example(view, example); }, helpers);
  });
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
  const std::vector<Part> inputs = BindParts(attributes, sources, input_buffers, like);
  const std::vector<Part> outputs = BindParts(attributes, targets, output_buffers, like);
  const int64_t total = inputs.back().first + inputs.back().size;
  const int64_t output_total = outputs.back().first + outputs.back().size;
  Require(total == output_total, "the sources add up to ", total, " and the targets to ",
          output_total);
  Require(groups >= 1 && total % groups == 0, groups, " groups do not divide the size ", total);
  const Sizes sizes(like, sizes_operand);
  if (std::all_of(outputs.begin(), outputs.end(), [](const Part& p) { return p.bytes == 0; })) {
    return;
  }

  const int along = static_cast<int>(axis) + 1;
  const int64_t shuffled_groups = inverse ? total / groups : groups;

  const int64_t block = layout.BlockProduct(along - 1);
  if (PrefersCopies(like.view, along, block, shuffled_groups, inputs, outputs, sizes_operand)) {
    for (int64_t first = 0, i = 0, o = 0, count; first < total; first += count) {
      while (inputs[i].first + inputs[i].size <= first) ++i;
      while (outputs[o].first + outputs[o].size <= first) ++o;
      const Part &input = inputs[i], &output = outputs[o];
      count = std::min(input.first + input.size, output.first + output.size) - first;
      const bool ends_output = first + count == output.first + output.size;
      const int64_t room = count + (ends_output ? output.blocks * block - output.size : 0);
      const View from = BindPart(attributes, sources[i], input_buffers[i]).view;
      const View to = BindPart(attributes, targets[o], output_buffers[o]).view;
      const View source = Regrouped(Narrowed(from, along, first - input.first, {count, count}),
                                    along, shuffled_groups, false);
      const View target = Regrouped(Narrowed(to, along, first - output.first, {count, room}), along,
                                    shuffled_groups, true);
      ForEachShape(workers, sizes, output.bytes, [&](const auto& select, Workers& helpers) {
        Copy(helpers, select(source), select(target), output.bytes);
      });
    }
    return;
  }

  PermuteByTable(workers, like.view, along, shuffled_groups, inputs, outputs);
  for (int64_t o = 0; o < targets.size; ++o) {
    View target = BindPart(attributes, targets[o], output_buffers[o]).view;
    target.axes[along].size = target.axes[along].capacity;
    ForEachShape(workers, sizes, outputs[o].bytes, [&](const auto& select, Workers& helpers) {
      ZeroPadding(helpers, select(target));
    });
  }
}

}  // namespace jb
