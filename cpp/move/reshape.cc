#include "move/reshape.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "layout/sizes.h"
#include "move/copy/copy.h"
#include "move/copy/run_list.h"

namespace jb {
namespace {

// Whether each batch index's present elements are stored first, in logical order.
bool IsLinear(const Descriptor& descriptor) {
  for (int axis = 0; axis < descriptor.rank(); ++axis) {
    if (descriptor.order[axis] != axis) return false;
    if (axis > 0 && descriptor.sizes[axis] == kRunTimeSize) return false;
  }
  return descriptor.blocks.empty();
}

// Linear storage: one line of elements for each batch index.
struct Lines {
  char* data;
  int64_t stride;
  int64_t bytes;
};

// One side of a reshape, with each example's position in its line.
class Sequence {
 public:
  Sequence(const Tensor& tensor, const Buffer* sizes)
      : tensor_(tensor), sizes_(tensor, sizes, true), batch_(tensor.view.axes[0].size) {
    if (sizes_.examples() == 0) return;
    examples_per_line_ = sizes_.examples() / batch_;
    if (!ragged()) return;
    starts_.resize(sizes_.examples() + 1);
    for (int64_t example = 0; example < sizes_.examples(); ++example) {
      starts_[example + 1] = starts_[example] + sizes_.ElementsOfExample(tensor.view, example);
    }
  }

  bool ragged() const { return sizes_.ragged(); }

  int64_t Elements(int64_t line) const {
    if (ragged()) {
      return starts_[(line + 1) * examples_per_line_] - starts_[line * examples_per_line_];
    }
    return examples_per_line_ ? examples_per_line_ * sizes_.ElementsOfExample(tensor_.view, 0) : 0;
  }

  void PackInto(Workers& workers, const Lines& lines) const { CopyAll(workers, lines, true); }
  void UnpackFrom(Workers& workers, const Lines& lines) const { CopyAll(workers, lines, false); }

  // Zeros what PackInto leaves unwritten.
  void ZeroTails(Workers& workers, const Lines& lines) const {
    const int64_t width = tensor_.view.width, capacity = lines.stride / width;
    const auto zero = [&](Workers& helpers, int64_t first, int64_t count) {
      View view;
      view.data = lines.data + first * lines.stride;
      view.end = lines.data + lines.bytes;
      view.width = width;
      view.axes.push_back({count, count});
      view.axes.push_back({Elements(first), capacity});
      view.digits.push_back({0, count, 1, lines.stride});
      view.digits.push_back({1, capacity, 1, width});
      ZeroPadding(helpers, view);
    };
    if (!ragged()) return zero(workers, 0, batch_);
    ForEachExample(workers, batch_, lines.bytes,
                   [&](int64_t line, Workers& helpers) { zero(helpers, line, 1); });
  }

 private:
  void CopyAll(Workers& workers, const Lines& lines, bool packs) const {
    const char* end = lines.data + lines.bytes;
    const auto copy = [&](Workers& helpers, const View& stored, const View& linear) {
      packs ? Copy(helpers, stored, linear, lines.bytes)
            : Copy(helpers, linear, stored, tensor_.bytes);
    };
    if (!ragged()) {
      const View stored = sizes_.Shared(tensor_.view);
      View linear = RowMajorLike(stored, lines.data, end);
      linear.digits[0].stride = lines.stride;
      return copy(workers, stored, linear);
    }
    const int64_t examples = sizes_.examples(), bytes = tensor_.bytes / examples;
    // Planning a tiny example takes far longer than moving it, so those of one size share a plan.
    const bool shares = bytes > 0 && bytes <= kListedBytes && examples >= bytes;
    ForEachExample(
        workers, examples, tensor_.bytes,
        [&, plans = std::unordered_map<int64_t, RunList>()](int64_t example,
                                                            Workers& helpers) mutable {
          const int64_t line = examples == examples_per_line_ ? 0 : example / examples_per_line_;
          const int64_t start = starts_[example] - starts_[line * examples_per_line_];
          char* const linear = lines.data + line * lines.stride + start * tensor_.view.width;
          char* const stored = tensor_.view.data + example * bytes;
          const int64_t key = shares ? sizes_.Key(tensor_.view, example) : 0;
          if (const auto plan = plans.find(key);
              plan != plans.end() && plan->second.size() <= kListedRuns)
            return packs ? plan->second.Run(stored, linear) : plan->second.Run(linear, stored);
          const View view = sizes_.Example(tensor_.view, example),
                     row = RowMajorLike(view, linear, end);
          if (shares && plans.size() < kCachedPlans)
            plans.try_emplace(key, packs ? view : row, packs ? row : view);
          copy(helpers, view, row);
        });
  }

  const Tensor& tensor_;
  const Sizes sizes_;
  const int64_t batch_;
  int64_t examples_per_line_ = 0;
  std::vector<int64_t> starts_;  // Only if ragged.
};

Lines ScratchLines(const Buffer& scratch, const Tensor& source, int64_t longest) {
  const Ints shape = scratch.shape, batch = source.batch_shape;
  const int64_t bytes = CountElements(scratch) * scratch.width;
  Require(scratch.width == source.view.width && shape.size == batch.size + 1 &&
              shape.First(batch.size) == batch && shape[batch.size] >= longest,
          "scratch of shape ", shape, " cannot hold ", longest, " elements for the batch shape ",
          batch);
  return {scratch.data, shape[batch.size] * scratch.width, bytes};
}

}  // namespace

void Reshape(Workers& workers, const Tensor& source, const Buffer* source_sizes,
             const Tensor& target, const Buffer* target_sizes, const Buffer* scratch) {
  RequireSameBatch(source, target);
  const Sequence from(source, source_sizes), to(target, target_sizes);
  const int64_t batch = source.view.axes[0].size;
  const int64_t distinct = from.ragged() || to.ragged() ? batch : std::min<int64_t>(batch, 1);
  int64_t longest = 0;
  for (int64_t line = 0; line < distinct; ++line) {
    Require(from.Elements(line) == to.Elements(line), "the source has ", from.Elements(line),
            " elements and the target ", to.Elements(line));
    longest = std::max(longest, from.Elements(line));
  }
  const bool linear_source = IsLinear(source.descriptor);
  const bool linear_target = IsLinear(target.descriptor);
  Require((scratch != nullptr) == (!linear_source && !linear_target),
          "a scratch result is needed exactly when neither side is linear");
  const Tensor& linear = linear_target ? target : source;
  Lines lines = {linear.view.data, linear.view.digits[0].stride, linear.bytes};
  if (scratch) lines = ScratchLines(*scratch, source, longest);
  if (target.bytes == 0) return;

  if (scratch || linear_target) from.PackInto(workers, lines);
  linear_target ? from.ZeroTails(workers, lines) : to.UnpackFrom(workers, lines);
}

}  // namespace jb
