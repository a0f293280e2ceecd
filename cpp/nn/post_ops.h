// A stage's post-ops, and the epilogue that its kernels make of them.
#pragma once

#include <algorithm>
#include <vector>

#include "base/small_vector.h"
#include "nn/conv/conv.h"
#include "nn/scratch.h"

namespace jb::nn {

// In the order in which they apply.
inline constexpr int kMostPostOps = 16;
using PostOps = SmallVector<PostOp, kMostPostOps>;

inline bool Takes(const PostOps& post_ops, PostOp::Operand operand) {
  return std::any_of(post_ops.begin(), post_ops.end(),
                     [&](auto& op) { return op.operand == operand; });
}

// Whether they have no rest, and take no image.
bool AreInRegisters(const PostOps& post_ops);

class PackedEpilogue {
 public:
  PackedEpilogue(const PostOps& post_ops, const Conv& conv);
  PackedEpilogue(const PackedEpilogue&) = delete;

  // For a kernel whose channels start at `block`, and whose target starts `offset` elements on.
  Epilogue At(int64_t block, int64_t offset, int64_t example = 0) const {
    const int64_t pixel =
        pixels_ ? example * pixels_ + (offset - example * example_size_ - block * plane_) / kLanes
                : 0;
    return Moved(whole_, example * example_lanes_ + block * kLanes, offset, pixel);
  }
  // For an integer product, a block for each 16 of `Epilogue::lane`. Null unless the result has 8
  // bits and one step can stand for all, or for those after a residual.
  const FoldedBlock* Folded(const Conv& conv, AlignedFloats& room) const;
  bool HasResidual() const { return whole_.residual; }
  bool HasRest() const { return whole_.rest != whole_.rest_end; }
  bool RestReads(const float* image) const {
    return std::any_of(whole_.rest, whole_.rest_end, [&](auto& op) { return op.values == image; });
  }

 private:
  PostOps post_ops_;
  AlignedFloats vectors_;
  const float *zeros_, *ones_;
  int64_t example_lanes_;  // Unless 0, every vector is kept for each example.
  // Of the result. The first is 0 unless an operand has a value for each pixel.
  int64_t pixels_, example_size_, plane_;
  Epilogue whole_{};
};

}  // namespace jb::nn
