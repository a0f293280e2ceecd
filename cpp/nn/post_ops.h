// A stage's post-ops, and the epilogue that its kernels make of them.
#pragma once

#include <algorithm>
#include <vector>

#include "nn/conv/conv.h"
#include "nn/scratch.h"

namespace jb::nn {

// In the order in which they apply.
using PostOps = std::vector<PostOp>;

inline bool Takes(const PostOps& post_ops, PostOp::Operand operand) {
  return std::any_of(post_ops.begin(), post_ops.end(),
                     [&](auto& op) { return op.operand == operand; });
}

class PackedEpilogue {
 public:
  PackedEpilogue(const PostOps& post_ops, const Conv& conv);
  PackedEpilogue(const PackedEpilogue&) = delete;

  // For a kernel whose channels start at `block`, and whose target starts `offset` elements on.
  Epilogue At(int64_t block, int64_t offset, int64_t example = 0) const {
    Epilogue part = whole_;
    part.lane = example * example_lanes_ + block * kLanes, part.offset = offset;
    part.shift += part.lane, part.scale += part.lane, part.bias += part.lane;
    if (part.lead) part.lead += part.lane;
    if (part.residual) part.residual = Advanced(part.residual, offset, part.type);
    return part;
  }
  bool HasRest() const { return whole_.rest != whole_.rest_end; }

 private:
  PostOps post_ops_;
  AlignedFloats vectors_;
  int64_t example_lanes_;  // Unless 0, every vector is kept for each example.
  Epilogue whole_{};
};

}  // namespace jb::nn
