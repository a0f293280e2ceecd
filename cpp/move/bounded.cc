#include "move/bounded.h"

#include <algorithm>

#include "move/copy/copy.h"
#include "move/gather/gather.h"

namespace jb {

void GatherPresent(Workers& workers, const Mapping& mapping, const Sizes& sizes) {
  if (mapping.result_bytes == 0) return;
  if (sizes.axes().empty()) return Gather(workers, mapping);
  // Each size needs a plan of its own, which costs more than moving a small example whole.
  const int64_t bytes = mapping.result_bytes;
  const bool whole = sizes.ragged() && bytes / sizes.examples() < ActiveTuning().task_bytes;
  if (whole) Gather(workers, mapping);
  ForEachShape(workers, sizes, bytes, [&](const auto& select, int64_t, Workers& helpers) {
    for (const Part& target : mapping.targets) {
      View view = select(target.view);
      for (int axis = 0; axis < view.axes.size(); ++axis) {
        const bool run_time = std::count(sizes.axes().begin(), sizes.axes().end(), axis);
        if (!run_time) view.axes[axis].size = view.axes[axis].capacity;
      }
      ZeroPadding(helpers, view);
    }
    if (whole) return;
    Mapping present = mapping;
    for (Part& source : present.sources) source.view = select(source.view);
    for (Part& target : present.targets) {
      target.view = select(target.view);
      for (int axis : sizes.axes()) target.view.axes[axis].capacity = target.view.axes[axis].size;
    }
    const View& like = present.targets[0].view;
    present.rules[0] = Rule::Keeping(0, like.axes[0].size);
    for (int axis : sizes.axes()) present.rules[axis] = Rule::Keeping(axis, like.axes[axis].size);
    Gather(helpers, present);
  });
}

}  // namespace jb
