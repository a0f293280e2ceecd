// The sizes at which the planners and kernels change strategy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jb {

inline constexpr int kLineBytes = 64;
// Swizzles are cheapest within these 16-byte portions of a vector.
inline constexpr int kGranuleBytes = 16;

// Longer runs are written with aligned stores.
inline constexpr int kLongCopyBytes = 8 * kLineBytes;
// From this length on, `memcpy` writes lines without fetching them first.
inline constexpr int64_t kLibraryCopyBytes = 2 << 10;
// The fewest vectors that pay for setting up a pass of a gather, and the most that it takes.
inline constexpr int kGatheredSteps = 8, kMostGatheredSteps = 48;
// How far the network kernels prefetch ahead.
inline constexpr int64_t kLeadFloats = 32 * kLineBytes / sizeof(float);
// The same for the kernel gradient's patches, and in pixels for a product's.
inline constexpr int64_t kGradientLeadFloats = 16 * kLineBytes / sizeof(float), kLeadPixels = 16;
// A box with fewer rows than this loops over its columns inside.
inline constexpr int64_t kLoopedRows = 4;
// The pixels in a register tile. Image networks' widths are mostly multiples of 7.
inline constexpr int kStencilColumns = 7, kLayerPixels = 8;
// As float_sum_terms below: the channels of a pixel, and the terms of a resized one.
inline constexpr int64_t kLayerSumChannels = 2048, kResampledTerms = 256;

// What the planners take things to cost, fitted to transposes of 2 to 196 rows and columns.
// As multiples of a plain copy in the cache: tiles, and a gather with each pick of its vectors.
inline constexpr double kTileCost = 2.2, kGatherCost = 2, kPickCost = 0.6;
// As bytes of such a copy: a cell that is copied alone, and finding the next box.
inline constexpr double kLoneCellBytes = 56, kBoxWalkBytes = 4000;
// As picks: what a gather's tile adds to each vector, and one of its rounds of interleaves.
inline constexpr double kTileToll = 1.5, kInterleavePicks = 0.6;
// As picks: one that shares its permute, and what a load of a whole line adds if it lies in two.
inline constexpr double kPairedPick = 0.6, kStraddleToll = 0.6;
// With fewer picks for a vector, no tile could save any.
inline constexpr int kTiledPicks = 4;

// What arrays have room for.
// Where a kernel call writes what is then streamed.
inline constexpr int64_t kScratchBytes = 64 << 10;
// Each thread's scratch, which stays in the second-level cache.
inline constexpr int64_t kMatrixFloats = 64 * 1024;
inline constexpr int64_t kMostSpanSegments = 32, kMostChunkPixels = 192, kMostTileChannels = 128;
// The segments that a task of a kernel gradient sums, and the blocks of outputs that it sums them
// for.
inline constexpr int64_t kMostGradientSegments = 16, kMostGradientBlocks = 12;
inline constexpr int64_t kMostSquares = 192, kMostWinogradSegments = 16, kMostWinogradBlocks = 8;
// Of the squares' inputs at all points: 4 MB.
inline constexpr int64_t kMostTransformedBlocks = 64 << 10;

// ---- Results
// Calls with a result of this size ask for huge pages. Each result that holds one and stays alive
// may take a memory mapping of its own, of which a process has about 65,000.
inline constexpr int64_t kHugePageBytes = 128 << 10;

// ---- Threads
// How long a helper waits for the next call. XLA's own work may wait as long for that thread.
inline constexpr int64_t kLingeringMicroseconds = 200;

// ---- Moves
// The most tasks that a thread claims in one move.
inline constexpr int64_t kMoveTasksPerThread = 32;
// A lead may be so many times the usual, to cover the starts of a box's rows too.
inline constexpr int64_t kLeadRange = 4;
// A smaller box or item needs a long loop around it to pay for the call.
inline constexpr int64_t kLeastBoxBytes = 2 << 10;
// A side of a box takes in further loops until it is this long in memory.
inline constexpr int64_t kSideBytes = 256;
// Ragged examples of no more bytes share a list of their runs, if they have no more of those.
inline constexpr int64_t kListedBytes = 1 << 10, kListedRuns = 64;
// Tiles cross so few columns before they take the next rows, and so use up a source's lines.
inline constexpr int64_t kInnerColumns = 32;
// Shorter runs of one scale are converted together, from an array of scales. The others must
// fill the widest vector of floats.
inline constexpr int64_t kScaledRun = kLineBytes / sizeof(float);

// ---- Gathers
// Runs of this length fill whole cache lines, so writing them in separate passes wastes little.
inline constexpr int64_t kLongRunBytes = 512;
// A loop of fewer steps, or over fewer bytes, goes into the table.
inline constexpr int64_t kLoopedSteps = 8;
inline constexpr int64_t kLoopedBytes = 512;
// With more transfers, the steps of a loop over few bytes may suit tiles, so it stays a loop.
inline constexpr int64_t kUnrolledTransfers = 48;
// A shorter burst takes several steps at a time, until it is whole vectors.
inline constexpr int64_t kUnrolledBytes = 256;
// Transfers are copied as runs if they are so long on average, or if all are so long.
inline constexpr int64_t kMeanRunBytes = 128, kLeastRunBytes = 48;
// What a run costs beyond its stores, in picks.
inline constexpr int64_t kRunCost = 5;
// Addresses that are this far apart fall into the same set of a first-level cache.
// It may hold only so many of them.
inline constexpr int64_t kSetBytes = 4 << 10, kWays = 8;
// The most plans that are kept.
inline constexpr size_t kCachedPlans = 256;

// ---- Networks
// What a stencil's load and store of one vector cost, in vector operations.
inline constexpr int64_t kStencilPixelOperations = 8;
// For depthwise convolution and pooling.
inline constexpr int64_t kBandTasksPerThread = 16;
// Groups with no more outputs and inputs than these run as a stencil, on copies of their inputs.
inline constexpr int64_t kMixedOutputs = 15;
inline constexpr int64_t kMixedInputs = 15;
// Widening a whole image takes as long as widening each pixel so often in chunks.
inline constexpr double kMostWidenings = 8;
// The most that a thread keeps for such a chunk.
inline constexpr int64_t kMostChunkCopyFloats = 256 << 10;
// The examples that are widened to f32 at a time have at least so many floats for each weight.
inline constexpr int64_t kWidenedPerWeight = 8;
// Where each task has sums of its own for every channel.
inline constexpr int64_t kSumTasksPerThread = 4;

// ---- Convolution as a product: see nn/conv/methods.h
// Shorter chunks do not pay for a pass over the packed weights.
inline constexpr int64_t kLeastChunkPixels = 48;
// What it costs to sum the floats of a pixel's dots, in vector operations.
inline constexpr int64_t kDotSumOperations = 16;
// Where tasks can use the same packed weights.
inline constexpr int64_t kProductTasksPerThread = 8;
// Where there are more weights than pixels.
inline constexpr int64_t kWeightTasksPerThread = 2;

// ---- Its kernel gradient
// With fewer, shares of the batch are summed apart.
inline constexpr int64_t kGradientTasksPerThread = 3;

// ---- Winograd's algorithm: see nn/conv/winograd.cc
// What it costs to transform a block to or from one point, in vector operations.
inline constexpr int64_t kPointOperations = 4;
// The segments, and the blocks of outputs, whose transformed weights stay in the cache.
inline constexpr int64_t kWinogradSegments = 8;
inline constexpr int64_t kWinogradBlocks = 2;
// The most that a tile prefetches for each 16 terms.
inline constexpr int64_t kMostUpcomingLines = 16;
// What a chunk's inputs and sums take of the second-level cache, where a thread keeps all weights.
inline constexpr int64_t kPointFloats = 48 << 10;

// ---- Pointwise convolutions: see nn/conv/pointwise.cc
// With more, they are prefetched, and a chunk has so many times the inputs.
inline constexpr int64_t kPointwiseWeights = 128 << 10, kLongChunk = 4;
// What the inputs of a chunk take of the second-level cache.
inline constexpr int64_t kPointwiseFloats = 16 << 10;
// Examples with fewer share the tiles of a product.
inline constexpr int64_t kLeastPointwisePixels = 4;
// The pixels of a chunk whose sums are then rounded to a narrower type.
inline constexpr int64_t kRoundedPixels = 72;

// ---- Integer convolutions: see nn/conv/sheet_product.cc
// A chunk takes at least so many columns.
inline constexpr int64_t kSheetColumns = 64;
// A stencil copies several blocks at once if they have no more pixels than this.
inline constexpr int64_t kStencilSheetPixels = 768;
// What Winograd's transforms cost, in vector operations: of a square's block of sums, of one of its
// inputs, and of an input's weights for a block.
inline constexpr double kByteSumOperations = 360, kByteInputOperations = 19,
                        kByteWeightOperations = 110;
// With so many inputs of all squares, a chunk outgrows the cache by enough to double a term's time.
inline constexpr double kSpilledByteInputs = 128 << 10;
// The time of a term where a lone block loads a factor for each, over that of a panel's.
inline constexpr double kLoneBlockToll = 1.4;
// A chunk has so many squares, or more while their points take no more than this multiple of
// `sheet_bytes`. It has at most one for so many of `sheet_pixels`.
inline constexpr int64_t kLeastByteSquares = 32, kPointsPerSheetByte = 6, kSheetPixelsPerSquare = 6;
// The taps times the inputs, if they are bf16. A sum in f32 then errs by less than its rounding.
inline constexpr int64_t kMostSheetInputs = 1 << 15;

// ---- A few rows: see nn/conv/few_rows.cc
inline constexpr int64_t kFewRows = 8;
// With more inputs, a sum would need totals in f64.
inline constexpr int64_t kMostFewRowInputs = 1 << 15;
// How far ahead the weights are prefetched.
inline constexpr int64_t kWeightLeadBytes = 4 << 10;

// ---- Attention: see nn/attention.cc
// The scores of a few queries take no more, unless they are one tile's.
inline constexpr int64_t kScoreFloats = 512 << 10;
// A thread keeps no larger scratch after the call.
inline constexpr int64_t kKeptAttentionFloats = 1 << 20;

// ---- Chains: see nn/chain.cc
// A chain ends before the rows that one row of its result needs exceed this.
inline constexpr int64_t kMostStripFloats = 1 << 20;
// Without pairs, a narrow image between calls is rounded and widened again. So a chain keeps
// images that are so many times smaller, and kernels that are so many times larger.
inline constexpr double kConvertedImageToll = 7;
// The most that all kernels of a chain may have, since each strip reads them.
inline constexpr int64_t kChainedKernelFloats = 192 << 10;
// The largest image between two parts of a chain.
inline constexpr int64_t kMostSharedFloats = 1 << 20;
// The time of a stage's own tasks, over that of even strips.
inline constexpr double kLoneStageToll = 1.15;

// What depends on the CPU, and what tests change so that small tensors reach a path. Those without
// a value here follow from the CPU's caches and features, in tuning.cc.
struct Tuning {
  // ---- Threads
  // The most that are taken of XLA's. With 0, as many as the process has CPUs for.
  int64_t most_threads = 0;
  // Unless 0, work is cut for so many, and one thread runs and times it all: see xla.h.
  int64_t modelled_threads = 0;

  // ---- Moves
  // Below this, waking a thread costs more than it saves.
  int64_t threaded_bytes = 512 << 10;
  // The least work that a thread claims at a time.
  int64_t task_bytes = 128 << 10;
  // With fewer ragged examples, threads share the work within each.
  int64_t examples_per_thread = 8;
  // What one kernel call moves.
  int64_t box_bytes;
  // The same where it is crowded, or then streamed. Memory is then read or written in short turns.
  int64_t streamed_box_bytes;
  // Smaller tensors come from the cache, and prefetching them only costs time.
  int64_t prefetch_bytes;
  // How much work lies between a prefetch and its use. That must fit the first-level cache.
  int64_t lead_bytes = 4 << 10;
  // Results of this size and more bypass the cache.
  int64_t streaming_bytes;
  // Shorter runs lose more by the lines at their ends than they gain.
  int64_t streamed_run_bytes = 2 << 10;
  // A conversion's chunk, which shares the second-level cache with its scratch.
  int64_t converted_bytes;

  // ---- Gathers
  // Looking up a plan takes as long as copying this much.
  int64_t gather_setup_bytes = 64 << 10;
  // The most transfers of a table, before those that continue one another are joined.
  int64_t table_transfers = 16 << 10;
  // The longest burst of several transfers.
  int64_t burst_bytes = 4 << 10;
  // What each vector of a team writes before the next has its turn.
  int64_t portion_bytes = 3072;
  // A smaller table is not worth the search for tiles.
  int64_t tiled_table_bytes = 16 << 10;
  // The memory that the kept plans may take.
  int64_t cached_plan_bytes = 32 << 20;

  // ---- Networks
  // The vector operations that are worth waking a thread for.
  int64_t thread_operations = 8'000;
  // A sum runs in f32 for this many additions, and is then added to a total in f64.
  int64_t float_sum_terms = 256;
  // The same for additions of such sums, where a microkernel made them.
  int64_t float_sum_partials = 64;
  // Longer rows are cut, so that a few of them stay in the cache and can be shared.
  int64_t band_columns = 504;
  // What a stencil's copies of the inputs of small groups take of the second-level cache.
  int64_t mixed_floats;
  // The images of the examples that are widened to f32 at a time.
  int64_t widened_floats = 512 << 10;

  // ---- Convolution as a product: see nn/conv/methods.h
  // The segments of a patch whose weights are packed at a time.
  int64_t span_segments = kMostSpanSegments;
  // A chunk's patches stay in the first-level cache.
  int64_t chunk_floats;
  // What a task's results may take of the second-level cache: half, if it passes over them again.
  int64_t task_pixels;

  // ---- Its kernel gradient
  // The pixels for which sums stay in registers.
  int64_t gradient_pixels = 128;

  // ---- Winograd's algorithm: see nn/conv/winograd.cc
  // What one of its operations costs, where one of a direct convolution's costs 100.
  int64_t winograd_percent = 105;
  // The squares that a large kernel's weights are transformed for at a time.
  int64_t winograd_squares = 102;
  // A thread keeps all transformed weights if they are no more than this.
  int64_t kept_weight_floats = 256 << 10;
  // The squares of a chunk in a kernel gradient.
  int64_t gradient_squares = 96;

  // ---- Integer convolutions: see nn/conv/sheet_product.cc
  // The most pixels of a chunk, and what its copies take of the second-level cache.
  int64_t sheet_pixels = 448;
  int64_t sheet_bytes = 192 << 10;
  // Smaller images of bf16 take patches.
  int64_t least_sheet_pixels = 32;

  // ---- A few rows: see nn/conv/few_rows.cc
  // With fewer, finishing each block alone would take much of its time.
  int64_t least_few_row_inputs = 128;

  // ---- Attention: see nn/attention.cc
  // The most that are taken at a time.
  int64_t attention_queries = 48;

  // ---- Chains of layers: see nn/chain.cc
  // What the rows that a thread keeps take of the second-level cache. They may spill into a fast
  // last level, since thin strips copy the rows that they share many times.
  int64_t strip_floats;
  // An image stays in a chain if one example has so many floats, and this share of
  // those of the kernels before and after it.
  int64_t chained_image_floats = 8 << 10;
  int64_t chained_image_percent = 100;
  // What it costs to pass a block of a pixel to another core, in vector operations.
  int64_t shared_block_operations = 32;
};

static inline int64_t BoxBytes(const Tuning& tuning, bool streaming) {
  return streaming ? tuning.streamed_box_bytes : tuning.box_bytes;
}

// The thresholds assume a source of the result's size. A smaller one leaves more of the cache.
static inline int64_t CountedResultBytes(int64_t source, int64_t result) {
  return source < result ? source + (result - source) / 2 : result;
}

// Any values within these ranges give right results.
struct TuningField {
  const char* name;
  int64_t Tuning::* value;
  int64_t least, most;
};
extern const TuningField kTuningFields[sizeof(Tuning) / sizeof(int64_t)];

// What it refers to never changes and is never freed, so its address stands for its values.
const Tuning& ActiveTuning();
// These refuse unknown names and values out of range. They may be called while kernels run.
void SetTuning(const Tuning& tuning);
void SetTuning(const char* name, int64_t value);

}  // namespace jb
