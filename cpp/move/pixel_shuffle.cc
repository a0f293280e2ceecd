#include "move/pixel_shuffle.h"

#include <algorithm>

#include "base/error.h"
#include "move/mapped.h"

namespace jb {

void PixelShuffle(Workers& workers, const PixelShuffleAttributes& attributes, const Tensor& source,
                  const Buffer* sizes, const Tensor& target) {
  const auto [axes, factor, mode, inverse] = attributes;
  RequireSameAxes(source, target);
  Require(Within(mode, 2) && Within(inverse, 2), "mode and inverse are ", mode, " and ", inverse,
          ", not 0 or 1");
  int named = 0;
  for (int axis = 0; axis < source.descriptor.rank(); ++axis) {
    if (std::find(axes.begin(), axes.end(), axis) == axes.end()) {
      RequireSameSize(source, target, axis);
    } else {
      named += source.descriptor.sizes[axis] != kRunTimeSize;
    }
  }
  Require(axes.size == 3 && named == 3, "the axes ", axes, " are not three different static axes");
  const int c = axes[0] + 1, h = axes[1] + 1, w = axes[2] + 1;
  const auto &deep = (inverse ? target : source).view.axes,
             &flat = (inverse ? source : target).view.axes;
  const int64_t channels = flat[c].size;
  const auto is_multiple = [r = factor](int64_t large, int64_t small) {
    return large % r == 0 && large / r == small;
  };
  Require(factor >= 1 && factor <= INT32_MAX && deep[c].size % factor == 0 &&
              is_multiple(deep[c].size / factor, channels) &&
              is_multiple(flat[h].size, deep[h].size) && is_multiple(flat[w].size, deep[w].size),
          "a factor of ", factor, " does not turn ", deep[c].size, " channels of ", deep[h].size,
          "x", deep[w].size, " into ", channels, " of ", flat[h].size, "x", flat[w].size);

  Mapping mapping(source.view, target.view, target.bytes);
  auto& rules = mapping.rules;
  // CRD numbers the deep channels by channel, row and column, and DCR by row, column and channel.
  const bool crd = mode == 1;
  if (inverse) {
    const Term column = {factor, w, 1}, row = {factor, h, 1}, channel = {channels, c, 1};
    rules[c] = crd ? Rule{0, 1, {column, row, channel}} : Rule{0, 1, {channel, column, row}};
    rules[h] = {0, 1, {{deep[h].size, h, factor}}};
    rules[w] = {0, 1, {{deep[w].size, w, factor}}};
  } else {
    const int64_t column_step = crd ? 1 : channels;
    rules[c] = {0, 1, {{channels, c, crd ? factor * factor : 1}}};
    rules[h] = {0, 1, {{factor, c, factor * column_step}, {deep[h].size, h, 1}}};
    rules[w] = {0, 1, {{factor, c, column_step}, {deep[w].size, w, 1}}};
  }
  MoveMapped(workers, mapping, Sizes(source, sizes, target));
}

}  // namespace jb
