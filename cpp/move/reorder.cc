#include "move/reorder.h"

#include "base/error.h"
#include "layout/sizes.h"
#include "move/copy/copy.h"

namespace jb {

void Reorder(Workers& workers, const Tensor& source, const Buffer* sizes_operand,
             const Tensor& target) {
  RequireSameBatchAndWidth(source, target);
  const int rank = source.descriptor.rank();
  Require(rank == target.descriptor.rank(), "the source has ", rank, " axes and the target ",
          target.descriptor.rank());
  for (int axis = 0; axis < rank; ++axis) {
    const bool run_time = source.descriptor.sizes[axis] == kRunTimeSize;
    Require(run_time == (target.descriptor.sizes[axis] == kRunTimeSize), "axis ", axis,
            " has a run-time size on one side only");
    const int64_t from = source.view.axes[axis + 1].size, to = target.view.axes[axis + 1].size;
    Require(run_time || from == to, "axis ", axis, " has the size ", from, " in the source and ",
            to, " in the target");
  }
  const Sizes from(source, sizes_operand), to(target, sizes_operand);
  if (target.bytes == 0) return;
  if (!from.ragged()) {
    return Copy(workers, from.Shared(source.view), to.Shared(target.view), target.bytes);
  }
  ForEachExample(workers, from.examples(), target.bytes, [&](int64_t example, Workers& helpers) {
    Copy(helpers, from.Example(source.view, example), to.Example(target.view, example),
         target.bytes);
  });
}

}  // namespace jb
