#include "move/reorder.h"

#include "cpu/tuning.h"
#include "layout/sizes.h"
#include "move/copy/copy.h"

namespace jb {

void Reorder(Workers& workers, const Tensor& source, const Buffer* sizes_operand,
             const Tensor& target) {
  RequireSameAxes(source, target);
  for (int axis = 0; axis < source.descriptor.rank(); ++axis) RequireSameSize(source, target, axis);
  const Sizes sizes(source, sizes_operand, target);
  if (target.bytes == 0) return;
  const int64_t result_bytes = CountedResultBytes(source.bytes, target.bytes);
  ForEachShape(workers, sizes, target.bytes, [&](const auto& select, int64_t, Workers& helpers) {
    Copy(helpers, select(source.view), select(target.view), result_bytes);
  });
}

}  // namespace jb
