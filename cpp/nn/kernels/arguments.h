// What the planners of stages hand to their kernels. Plain data and static functions only: the
// linker would keep just one instruction set's copy of an inline function.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/tuning.h"
#include "nn/image.h"

namespace jb::nn {

// Buffers are addressed as floats even if they hold narrower numbers. This goes `count` of those
// on.
template <class Float>
static Float* Advanced(Float* numbers, int64_t count, Number type) {
  return reinterpret_cast<Float*>(reinterpret_cast<uintptr_t>(numbers) + count * WidthOf(type));
}

// ---- What is applied to sums before they are stored (block.h, post_ops.cc)

// In the order of their codes in docs/format.md.
enum class Function {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kHardSwish,
  kSigmoid,
  kSilu,
  kGelu,
  kExactGelu,
  kRound,  // To the nearest integer. NaN gives 0.
  kRint,   // The same, but NaN stays.
};
inline constexpr int kFunctions = 11;

// These cost so little that kernels apply them in registers.
static constexpr bool IsClamp(Function function) { return function <= Function::kRelu6; }

struct Activation {
  Function function = Function::kNone;
  float slope = 0;  // Of a leaky relu.
};

struct PostOp {
  constexpr bool HasOperand() const { return kind != kActivate && kind != kClip; }

  // In the order of their codes in docs/format.md.
  enum Kind { kAdd, kSubtract, kMultiply, kActivate, kDivide, kClip, kKinds };
  // It has a value for each channel, is stored as the result is, has a vector for each example,
  // has a value for each pixel, or is one value.
  enum Operand { kVector, kImage, kPerExample, kPerPixel, kScalar };

  Kind kind;
  Operand operand = kVector;
  float* values = nullptr;
  Activation activation = {};
  int16_t low = 0, high = 0;  // Of a clip, which is the last post-op of an 8-bit result.
};

// The end of the post-ops of an 8-bit result: clip(round(x / divisor + before) + after).
struct Rounding {
  const float *divisor, *before, *after;
  bool twice;        // Otherwise `after` is 0, and only the result's type rounds.
  bool clears_nan;   // Before `after` is added.
  int8_t low, high;  // For uint8, 128 lower.
};

// A list of post-ops as kernels take it, with whole blocks of each vector. They apply its start,
//
//   clamp((sum + lead + shift) * scale + bias + residual),
//
// in registers, and the rest to values that are still in the cache. Only `lead` and `residual` may
// be null.
struct Epilogue {
  const float *lead, *shift, *scale, *bias, *residual;
  Function clamp;
  bool shifts;  // Otherwise there is no lead, and the shift changes nothing.
  const PostOp *rest, *rest_end;
  int64_t lane, offset;  // Where the kernel's target starts in the vectors and images of the rest.
  // Of the target. Only ApplyEpilogue, UntransformOutputs and integer products take another than
  // f32, and, if there is no rest, a microkernel that rounds to bf16.
  Number type;
  bool has_bf16;   // Whether the CPU rounds to it.
  bool has_start;  // Otherwise that changes nothing.
  int64_t pixel;   // Where the target starts in the operands that have a value for each.
  // An integer product first multiplies its sums by these two, or by `pixel_factors` and the
  // second.
  const float *factors[2], *pixel_factors;
  Rounding rounding;
};

// The post-ops' images have the type of the result, if that is a floating one.
static constexpr Number ImageTypeFor(Number result) {
  return IsInteger(result) ? Number::kF32 : result;
}

// For a target that starts so many lanes, elements and pixels further on. It writes each field
// once: copying a changed one would wait for all the stores of the kernel before.
static inline Epilogue Moved(const Epilogue& e, int64_t lanes, int64_t offset, int64_t pixels) {
  const Rounding& r = e.rounding;
  return {
      e.lead ? e.lead + lanes : nullptr,
      e.shift + lanes,
      e.scale + lanes,
      e.bias + lanes,
      e.residual ? Advanced(e.residual, offset, ImageTypeFor(e.type)) : nullptr,
      e.clamp,
      e.shifts,
      e.rest,
      e.rest_end,
      e.lane + lanes,
      e.offset + offset,
      e.type,
      e.has_bf16,
      e.has_start,
      e.pixel + pixels,
      {e.factors[0] + lanes, e.factors[1] + lanes},
      e.pixel_factors,
      {r.divisor + lanes, r.before + lanes, r.after + lanes, r.twice, r.clears_nan, r.low, r.high}};
}

// ---- One axis of a window

// For k < count, tap first + k * tap_step reads position source + k * source_step.
struct Taps {
  int64_t first, source, count;
};

// The positions first + j * step of the target, for j < count, have the same taps. Those are given
// for j = 0, and read `advance` further on for each next j. Only an input with zeros between its
// elements gives more than one phase.
struct Phase {
  int64_t first, count;
  Taps taps;
};

// What the phases of an axis share.
struct Steps {
  int64_t extent, source_extent;
  int64_t room, source_room;  // What is stored, which may be more.
  int64_t taps;
  int64_t step, advance, tap_step, source_step;
};

// The taps that meet the source, for any of `count` positions of a phase from the j-th on.
static constexpr Taps TapsAt(const Steps& axis, const Phase& phase, int64_t j, int64_t count) {
  const int64_t start = phase.taps.source + j * axis.advance, reach = (count - 1) * axis.advance;
  const Range k =
      StepsWithin(start + reach, axis.source_step, phase.taps.count, axis.source_extent + reach);
  return {phase.taps.first + k.begin * axis.tap_step, start + k.begin * axis.source_step,
          k.end - k.begin};
}

// ---- Convolution as a matrix product (product.cc, pack.cc, outer_product.cc)

// A term is four bytes of a pixel: one input in f32, or two in bf16.
//
// `count` consecutive terms of every pixel's sums. Pixel i has them at the address
// sources[i] + offset, which in a blocked source is that of `lane`.
struct Terms {
  const uintptr_t* sources;
  uintptr_t offset;
  int64_t lane, count;
  int64_t weights;  // Where theirs start, unless the product has dots.
};

// target[pixel][lane] = sum of source[pixel][term] * weights[term][lane].
struct Product {
  // A block for each term, and a plane of those for each of the target's. Dots take what Pack left.
  const float* weights;
  int64_t weights_plane;
  float* target;
  const int64_t* targets;  // Each pixel's offset. Adjacent pixels have none.
  int64_t target_step;     // Between the pixels of a row.
  int64_t target_plane, pixels;
  // Counted from the target's first block. Earlier lanes keep their values; later ones may not.
  Range lanes;
  bool dense;        // The target has no room for other lanes.
  bool pads;         // Zeros the rest of the last block.
  bool accumulates;  // Onto what the target holds.
  // Null until the sums are complete. Its rest is applied by the product that completes a block.
  const Epilogue* epilogue;
};

// Multiply: for pixels that lie anywhere.
struct PatchProduct : Product {
  const Terms* terms;
  int64_t terms_count;
  int64_t next_weights;  // From the weights to those of the next product, which are prefetched.
  int64_t lead_bytes;    // From a pixel's terms to those worth prefetching, or 0 for none.
  // Vectors hold terms and not lanes, which suits few lanes. The source must be blocked.
  bool dots;
};

// MultiplyAdjacent: for adjacent pixels of a blocked source and target.
struct PixelProduct : Product {
  bool are_in_order;  // Each four terms adjoin.
  const float* source;
  const uintptr_t* offsets;  // In bytes, from it to each of the first pixel's terms.
  int64_t terms;
  bool leads;  // Prefetches the source and the residual.
  // From the weights to those of the next product. Unless 0, each panel prefetches the next.
  int64_t next_weights;
};

// MultiplyFewRows: sums[row][lane] = sum of factors[row][term] * weights[term][lane], for a block.
struct FewRows {
  const float* factors;
  int64_t row_step, rows, terms;
  const float* weights;
  Number type;  // That they are widened from.
  float* sums;
};

// Dots are taken for this many lanes at a time.
inline constexpr int kDotLanes = 4;

// The weights of some Terms, from this offset on.
struct WeightRows {
  int64_t offset, lane, count;
};

// Pack lays out the weights of a product.
struct Packing {
  const WeightRows* terms;
  int64_t terms_count;
  const float* weights;  // Those of the first lane.
  int64_t row_stride, lane_stride;
  Range lanes;
  bool dots;
  float* panels;
};

// Pixels at even distances, from an address in the source and an offset into the gradient.
struct PixelRun {
  uintptr_t source;
  int64_t gradient, count;
};

// Rows of a kernel that meet consecutive values of these pixels.
struct KernelRows {
  const PixelRun* runs;
  int64_t run_count, count;
};

// MultiplyOuter: sums[i][row][lane] += sum of source[pixel][row] * gradient[pixel][lane], for
// each rows[i].
struct OuterProduct {
  const KernelRows* rows;
  int64_t rows_count;
  const float* gradient;
  int64_t source_bytes, gradient_floats;  // Between the pixels of a run.
  int64_t gradient_plane;
  Range lanes;
  float* sums;  // Each i has 16 rows, and each row whole blocks.
};

// ---- Convolution of integers or bf16, on sheets (sheet_product.cc, byte_stencil.cc,
// sheet_copies.cc, rounding.cc)

// CopySheet writes `rows` of `cols` pixels for each of `cells`, and up to a vector more. It returns
// whether any byte that it wrote is over 127.
struct SheetCopy {
  int64_t rows, cols;
  Range present_rows, present_cols;    // The others are padding.
  uintptr_t source = 0;                // Of the first that is present.
  uintptr_t source_end = UINTPTR_MAX;  // A dense pixel is shorter than the cell that it fills.
  int64_t source_plane = 0, source_row = 0, source_step = 0;
  // A block of bf16 has two cells. The last may end with lanes that are no channels.
  Range cells = {};
  int64_t cells_of_block = 1, last_bytes = kLanes;
  char* target = nullptr;
  int64_t target_plane = 0;
  int64_t odd_bytes = 0;  // Unless 0, bytes become int16, and the odd ones go so much further on.
  uint8_t padding = 0, flip = 0;
};

// Four bytes of a pixel and their weights in a block, as offsets.
struct SheetTerm {
  uint32_t source, weights;
};

// A whole epilogue, for a block of an 8-bit result: clamp(round(sum * slope + offset) + after).
// The bounds repeat for each pixel of a vector. Or it is only what follows a residual, which may be
// NaN. Its clamp then comes before the rounding, from `least` to `most`, and a NaN becomes `nan`.
struct alignas(kLineBytes) FoldedBlock {
  float slope[kLanes], offset[kLanes], least[kLanes], most[kLanes], nan[kLanes];
  int32_t after[kLanes];
  int8_t low[kLineBytes], high[kLineBytes];
};

// MultiplySheets and ConvolveBytes write `rows` of `cols` pixels, from the sheets that CopySheet
// made.
struct SheetProduct {
  // Sums go to 8 bits in one step, or after the epilogue's start. Or they are stored as f32 or
  // int32, rounded to bf16 by the CPU's instruction, or held for the end of the epilogue. kCached
  // stores them with no prefetch.
  enum Way { kFolded, kRounded, kStored, kHalved, kHeld, kCached };

  const char* source;
  int64_t source_row, source_plane, odd_bytes;
  Range upcoming = {};  // The addresses that the next product reads.
  const SheetTerm* terms;
  int64_t terms_count;
  // Unless 0, each tap has so many terms, and the three taps of a row read neighbouring cells.
  int64_t tap_terms;
  bool has_whole_cells;  // Each four terms are a cell, and their weights adjoin.
  const uint32_t* taps;  // In a stencil, four offsets into a block's source for each term.
  int64_t taps_count;
  const char* weights;
  int64_t weights_plane;
  bool signed_weights;
  bool small_inputs;  // They are at most 127, and not split.
  int32_t zero_point;
  // Only with a zero point. Unless it sums the weights, they have been summed before.
  bool sums_weights;
  uint32_t* weight_sums;
  Way way;
  float* target;
  int64_t lanes, rows, cols, target_plane, target_row, target_step;
  const FoldedBlock* folded;
  Epilogue epilogue;
};

// ---- Winograd's algorithm (winograd.cc, points.cc)

// Along each of the last `rank` axes, a square has two outputs that read four inputs by three taps.
inline constexpr int kWinogradSide = 2, kWinogradReach = 4, kWinogradTaps = 3,
                     kMostWinogradRank = 3;

static constexpr int Power(int base, int rank) { return rank ? base * Power(base, rank - 1) : 1; }

// A square's points follow one another, in sheets of up to 16: those of one point in depth. An odd
// number of lines keeps the squares out of each other's sets in the cache.
inline constexpr int kSheetPoints = kWinogradReach * kWinogradReach;
inline constexpr int64_t kSquareFloats = (kSheetPoints + 1) * kLanes;

static constexpr int64_t OffsetOfPoint(int64_t point, int64_t sheet_floats) {
  return point / kSheetPoints * sheet_floats + point % kSheetPoints * kLanes;
}

// Squares that follow one another along the width.
struct SquareRun {
  int64_t offset;  // Of the first one's corner, which may lie outside the image.
  int64_t count;
  Range cols;      // Those that lie within, from that corner on.
  uint32_t lines;  // A bit for each line that does: 4 times its depth, plus its row.
};

// Squares of one block of an image. Their points are (sheets, blocks, squares).
struct Squares {
  const SquareRun* runs;
  int64_t run_count, count, rank, sheet_floats;
  int64_t depth_step, row_step, col_step;  // Between a square's pixels.
  Number type;                             // f32 or bf16, except in a result.
};

// Calls visit(offset, count) for the consecutive pixels of a run that lie within.
template <class Visit>
static void ForEachPixels(const Squares& s, const SquareRun& run, Visit visit) {
  const int64_t count = s.col_step == kLanes ? run.cols.size() : 1;
  for (uint32_t lines = run.lines; lines != 0; lines &= lines - 1) {
    const int line = __builtin_ctz(lines);
    const int64_t first =
        run.offset + line / kWinogradReach * s.depth_step + line % kWinogradReach * s.row_step;
    for (int64_t col = run.cols.begin; col < run.cols.end; col += count)
      visit(first + col * s.col_step, count);
  }
}

// A run of weights at each of the taps, and at each point.
struct WeightSquares {
  int64_t rank, floats, tap_floats, point_floats;
  int64_t lanes = kLanes;  // That are channels.
};

// The signs that TransformWeights has met in each lane, as masks.
struct WeightSigns {
  int32_t positive[kLanes], negative[kLanes];
};

// The transforms' rounding is relative to a channel's largest tap, and under 1e-5 of it. So it
// cannot outweigh a tap that is within this factor. TransformWeights gives a bit for each input
// whose taps span more in some lane, as with a zero among others. AddDirectTerms takes those.
inline constexpr float kWidestTapSpan = 0x1p16f;
// Points underflow one by one, which could give a smaller sum the wrong sign.
inline constexpr float kLeastTransformedSum = 0x1p-100f;

// At each point, MultiplyPoints gives sums[block][square] as the sum of
// inputs[segment][square][term] * weights[block][segment][term]. CorrelatePoints is its transpose,
// from the inputs and the sums to the weights.
struct PointProduct {
  const float* inputs;
  float *weights, *sums;
  int64_t points, weight_floats, input_sheet, sum_sheet;
  int64_t squares, segments, lanes;
  int64_t terms[kMostWinogradSegments];  // How many each segment has.
  bool accumulates;
  const Range *upcoming, *upcoming_end;  // Addresses that will be needed soon, in that order.
};

// ---- The same for integers (byte_squares.cc)

inline constexpr int kByteSquareSide = 4, kByteSquareReach = 6;

// TransformSheets makes a sheet for each point, cell and half, whose rows of squares adjoin.
struct SheetSquares {
  const char* source;
  int64_t source_row, source_plane, rows, cols, cells;
  int16_t zero_point;
  char* target;
  int64_t target_plane, point_bytes;
};

// TransformBytes reads (squares, 9 taps, terms) of int8, and writes (squares, terms, halves) at
// each point of a row.
struct ByteWeights {
  const char* source;
  int64_t squares, terms, row;
  char* target;
  int64_t point_bytes;
};

// ---- The signs of a kernel gradient's terms (signs.cc)

// MarkSigns gives each lane a word for so many pixels. A pixel's two bits say that it is positive,
// and that it is negative.
inline constexpr int64_t kWordPixels = 16;

struct RowPair {
  int64_t x, dy;
};

// The sums of one tap and one input. FindDoubtfulSums gives the number of `doubtful` ranges of
// outputs: those where a sum is not finite, or no term has its sign. 0 has both signs.
struct SignedTerms {
  const RowPair *rows, *rows_end;
  int64_t x_words, dy_words;  // Of a row.
  int64_t shift;              // From a column of dy to that of x.
  const int32_t *x = nullptr, *dy = nullptr;
  const int32_t* live = nullptr;  // 0 for an output whose dy is all zeros.
  int64_t dy_plane = 0, outputs = 0;
  float* sums = nullptr;
  Range* doubtful = nullptr;
  int32_t *positive = nullptr, *negative = nullptr;  // For those outputs, 0 if no term is so.
};

// ---- Windows over one block of channels (depthwise.cc, sliding.cc, pool.cc, mix.cc)

// ConvolveBand and MaximizeBand write the target, and RouteBand adds each of its gradients to the
// source's at the element that lax would choose. Weights and their sums hold a block for each tap.
struct Stencil {
  Steps rows, cols;
  int64_t taps;          // Of all slabs that a window has.
  const Taps* row_taps;  // For each row of the target, those that meet the source.
  const Phase* phases;   // Of the columns.
  int64_t phase_count;
  int64_t float_sum_terms;  // As in Tuning.
  Number source_type;       // A window that slides may take and give bf16.
};

// Rows and columns of the source that a window's taps from `tap` on slide over: one for each step
// in depth, and for each input of a group.
struct Slab {
  int64_t source, tap;
};

// Some rows of the target at one depth, and the positions `cols` of each of their phases.
struct Band {
  const float* source;
  const Slab* slabs;
  int64_t slab_count, line_floats;
  Range rows, cols;
  int64_t lanes;  // That are channels.
};

// A kernel gradient is sums + totals. CorrelateBand adds to the sums, and drains them.
struct TapSums {
  float* sums;
  double* totals;
  int64_t additions;  // To any one sum, since they were drained.
  Range touched;      // The taps added to since then. Only long windows narrow it.
};

// MixLanes copies rows of pixels, giving each lane of the target any channel of the source.
struct Mixing {
  const float* source;  // In its first block.
  int64_t source_plane, source_line, rows, cols;
  const int32_t* channels;  // For each lane of the target's blocks.
  float* target;
  int64_t blocks = 1, target_plane = 0;
};

// ---- Passes over one block of channels (normalize.cc)

// Their `sums` receive two blocks: the sums of a value, and of its product with x - center.
// A gradient's epilogue has no shift, and its rest is at most an activation.
struct ChannelBlock {
  const float *center, *slope, *offset;
  Epilogue epilogue;
  int64_t lanes;
};

// ---- Passes over all channels of some pixels (layer_norm.cc)

struct Layers {
  int64_t channels, plane, pixels;
  float epsilon;
  bool centered;
  Epilogue epilogue;
};

// ---- Attention (rows.h, head_rows.cc, scores.cc)

// MultiplyRows: target[row][lane] = sum of factors[row][term] * vectors[term][lane]. It takes whole
// vectors of lanes.
struct RowProduct {
  const float* factors;
  int64_t row_step, term_step;
  const float* vectors;
  int64_t vector_step;
  float* target;
  int64_t target_step, rows, terms, lanes;
  bool accumulates;
};

// Consecutive tokens of one head. PackRows gives each a row of terms, with zeros up to a whole
// block. TurnRows transposes 16 such rows, and PairRows makes pairs of two rows' bf16.
struct HeadRows {
  float* data;
  Number type;
  int64_t count, width, token_step, block_step;
};

// A step is 0 along an axis where it is the same throughout. A problem has so many examples.
struct ScoreOperand {
  const float* values;
  int64_t examples, problem_step, example_step, head_step, query_step;
  bool by_key;
  bool is_bool;  // Otherwise each value has four bytes.
};

// A mask compares two operands of int32 or bool, and gives `fill` where that fails.
struct ScoreOp {
  // In the order of their codes in docs/format.md.
  enum Kind {
    kMultiply,
    kDivide,
    kAdd,
    kAtLeast,
    kAbove,
    kSoftmax,
    kRoundToBf16,
    kRoundToF16,
    kKinds
  };

  Kind kind;
  float fill;
  ScoreOperand a = {}, b = {};
};

// A row for each query, in which key 0 would come first. The keys start at a block.
//
// VisibleKeys leaves out the blocks at both ends that the last masks before the softmax hide from
// all queries. SoftenScores applies the ops, and returns whether such keys would get 0. For a
// gradient it ends with the softmax. PullBackScores then takes the gradients to those of the
// products, and applies the rest.
struct Scores {
  float* values;
  int64_t line, example, head;
  Range queries, keys;
  const ScoreOp *ops, *softmax, *ops_end;
  bool paired;  // The probabilities become bf16, from the start of each row on.
};

// ---- Weighted sums of pixels (resample.cc)

// Position i of the target sums the sources from starts[i] to starts[i + 1], times their weights.
struct Samples {
  const int64_t *starts, *sources;
  const float* weights;
};

// ResampleRow sums whole lines of the source into `mixed`, and samples that for the target.
// Both have the epilogue's type. If that is narrow, it has no rest and no residual.
struct ResampledRow {
  const float* source;
  const int64_t* lines;  // Offsets into it.
  const float* line_weights;
  int64_t line_count, source_width, width, lanes;
  Samples cols;
  float* mixed;
};

}  // namespace jb::nn
