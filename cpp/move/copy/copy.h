// The strided copy engine: reorder and reshape.
#pragma once

#include <optional>

#include "base/parallel.h"
#include "layout/tensor.h"
#include "move/copy/plan.h"

namespace jb {

// Copies the present elements of a source to the same indices of a target, and zeros the rest of
// the target. It serves all views with the axes and strides of those that it was made for.
class Copier {
 public:
  // `result_bytes` is the size of the whole result that `target` lies in.
  Copier(const View& source, const View& target, int64_t result_bytes);

  void Run(Workers& workers, const View& source, const View& target) const;

 private:
  const int64_t result_bytes_;
  std::optional<CopyPlan> plan_;  // Empty where the gather engine does better.
};

inline void Copy(Workers& workers, const View& source, const View& target, int64_t result_bytes) {
  Copier(source, target, result_bytes).Run(workers, source, target);
}

// Zeros the padding of `target`, and leaves its elements alone.
void ZeroPadding(Workers& workers, const View& target);

}  // namespace jb
