// What the network operations hand to their kernels. Plain data and static functions only: the
// linker would keep just one instruction set's copy of an inline function.
#pragma once

#include <cstdint>

#include "base/integers.h"
#include "nn/epilogue.h"
#include "nn/image.h"

namespace jb::nn {

// ---- Convolution as a matrix product (product.cc)

// `count` consecutive terms of a product's sums, from these offsets into its factors.
struct Terms {
  int64_t scalars, vectors, count;
};

// Multiply: target[block][pixel] = epilogue(sum of source[pixel][term] * weights[term][block]).
// Without a bias, the sum adds to what the target holds.
struct Product {
  const float* source;
  const Terms* terms;
  int64_t terms_count;
  const float* weights;  // As Pack left them.
  Epilogue epilogue;
  float* target;
  int64_t target_plane, pixels;
  // Counted from the target's first block. Earlier lanes keep their values; later ones become 0.
  Range lanes;
};

// Pack copies `count` of a matrix's `depth` rows, from `row` on, into panels for Multiply.
struct Packing {
  const float* source;  // The element for the first row and the first lane.
  int64_t row_stride, lane_stride, row, count, depth;
  Range lanes;
  float* panels;
};

// MultiplyOuter: sums[row][block] += sum of source[term][row] * gradient[block][term].
struct OuterProduct {
  const float *source, *gradient;
  const Terms* terms;
  int64_t terms_count, rows, blocks, gradient_plane;
  float* sums;  // Each row has `blocks` whole blocks.
};

// Where one tap meets the source along an axis: position first + j * step of the target, if it is
// below `end`, reads source + j * source_step.
struct Meetings {
  int64_t first, end, step, source, source_step;
};

// Stage copies what one tap reads, or zeros, for `pixels` consecutive positions from (row, col).
struct Staging {
  const float* plane;
  Meetings rows, cols;
  // A dense row is read at dense_start + col * dense_step floats, whatever `cols` is.
  bool dense;
  int64_t dense_start, dense_step;
  int64_t row_floats, width, row, col, pixels;
  float* stage;
};

// ---- Windows over one block of channels (depthwise.cc, pool.cc)

// For k < count, tap first + k * tap_step reads position source + k * source_step.
struct Taps {
  int64_t first, source, count;
};

// The positions first + j * step of the target, for j < count, have the same taps. Those are given
// for j = 0, and read `advance` further on for each next j. Forward has one phase, and backward one
// for each position within a stride.
struct Phase {
  int64_t first, count;
  Taps taps;
};

struct StencilAxis {
  int64_t extent, source_extent, taps;
  int64_t step, advance, tap_step, source_step;
};

// The taps that meet the source, for any of `count` positions of a phase from the j-th on.
static constexpr Taps TapsAt(const StencilAxis& axis, const Phase& phase, int64_t j,
                             int64_t count) {
  const int64_t start = phase.taps.source + j * axis.advance, reach = (count - 1) * axis.advance;
  const Range k =
      StepsWithin(start + reach, axis.source_step, phase.taps.count, axis.source_extent + reach);
  return {phase.taps.first + k.begin * axis.tap_step, start + k.begin * axis.source_step,
          k.end - k.begin};
}

// ConvolveBand and MaximizeBand write the target, and RouteBand adds each of its gradients to the
// source's at the element that lax would choose. Weights and their sums hold a block for each tap,
// in row-major order.
struct Stencil {
  StencilAxis rows, cols;
  const Taps* row_taps;  // For each row of the target, those that meet the source.
  const Phase* phases;   // Of the columns.
  int64_t phase_count;
  int64_t float_sum_terms;  // As in Tuning.
};

// A kernel gradient is sums + totals. CorrelateBand adds to the sums, and drains them.
struct TapSums {
  float* sums;
  double* totals;
  int64_t additions;  // To any one sum, since they were drained.
  Range touched;      // The taps added to since then. Only long windows narrow it.
  bool drained;
};

// Some rows of the target of one plane, of which `lanes` are channels. Kernels take whole planes.
struct Band {
  const float* source;
  Range rows;
  int64_t lanes;
};

// ---- Passes over one block of channels (normalize.cc)

// Their `sums` receive two blocks: the sums of a value, and of its product with x - center.
struct ChannelBlock {
  float center[kLanes], scale[kLanes], bias[kLanes], slope[kLanes], offset[kLanes];
  int64_t lanes;
  Activation activation;
};

}  // namespace jb::nn
