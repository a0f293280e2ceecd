// y = softmax(the score ops of q * transposed k) * v, for each head of each example.
#pragma once

#include <vector>

#include "base/parallel.h"
#include "nn/kernels/arguments.h"

namespace jb::nn {

// The heads of all examples. Steps count elements.
struct Heads {
  HeadRows Of(int64_t example, int64_t head, Range tokens) const {
    const int64_t at = example * example_step + head * head_step + tokens.begin * token_step;
    return {Advanced(data, at, type), type, tokens.size(), width, token_step, block_step};
  }

  float* data;
  Number type;
  int64_t width, example_step, head_step, token_step, block_step;
};

// No count is 0. Consecutive heads share a head of keys and values.
struct Attention {
  int64_t examples, heads, key_heads, queries, keys;
  Heads q, k, v, y;  // For a gradient, `y` is its cotangent.
  std::vector<ScoreOp> ops;
  int64_t softmax;  // Its index. Those after it are linear.
  Heads dq = {}, dk = {}, dv = {};
};

void Attend(Workers& workers, const Attention& attention);
void AttentionGradient(Workers& workers, const Attention& attention);

}  // namespace jb::nn
