// The tables of kernels and of microkernels, whose rows are chosen by the CPU's features.
#pragma once

#include <cstdint>
#include <vector>

#include "base/integers.h"
#include "cpu/isa.h"

namespace jb {

// The types that kernels convert between, and then that of an integer convolution's sums.
enum class Number { kF32, kBf16, kF16, kS8, kU8, kS32 };
inline constexpr int kNumbers = 5;
static constexpr bool IsInteger(Number type) { return type >= Number::kS8; }
static constexpr int WidthOf(Number type) {
  return type == Number::kF32 || type == Number::kS32 ? 4 : IsInteger(type) ? 1 : 2;
}

// What a load takes, and how far a swizzle can move it. Of two that cost the same, the first is
// taken, since a shorter load crosses fewer lines.
enum class Swizzle {
  kBytesOfGranule,   // 16 bytes, which can go anywhere.
  kBytesInGranules,  // A whole vector, whose bytes stay within their 16-byte granules.
  kWords32,          // A whole vector of 4-byte words.
  kWords16,          // A whole vector of 2-byte words.
  kBytes,            // A whole vector of bytes.
};

struct SwizzleSupport {
  int vector_bytes;
  int count;  // The instruction set has the first so many.
};

// Defined, with what each kernel does, in number_runs.h and in each room's kernels/arguments.h.
struct Box;
struct BoxStrides;
struct NumberRuns;
struct Bursts;
namespace nn {
struct Band;
struct SheetCopy;
struct SheetSquares;
struct ByteWeights;
struct SheetProduct;
struct ChannelBlock;
struct Epilogue;
struct FewRows;
struct FoldedBlock;
struct HeadRows;
struct Layers;
struct Mixing;
struct OuterProduct;
struct Packing;
struct PatchProduct;
struct PixelProduct;
struct PointProduct;
struct ResampledRow;
struct RowProduct;
struct Scores;
struct SignedTerms;
struct Squares;
struct Stencil;
struct TapSums;
struct WeightSigns;
struct WeightSquares;
}  // namespace nn

// X(result, name, parameters...) for each function that jb::<instruction set> defines.
#define JB_KERNELS(X)                                                                            \
  X(void, CopyBox, const BoxStrides&, const Box&)                                                \
  X(int64_t, TiledBytes, const BoxStrides&, const Box&)                                          \
  X(void, StreamRun, char* dst, const char* src, int64_t bytes)                                  \
  X(SwizzleSupport, SupportedSwizzles, Features)                                                 \
  X(void, FillBursts, const Bursts&)                                                             \
  X(void, ConvertNumbers, const NumberRuns&)                                                     \
  X(void, TransformInputs, const nn::Squares&, const float* x, float* points)                    \
  X(void, TransformGradients, const nn::Squares&, const float* dy, float* points)                \
  X(uint32_t, TransformWeights, const nn::WeightSquares&, const float* weights, float* points,   \
    nn::WeightSigns&)                                                                            \
  X(void, AddDirectTerms, const nn::Squares&, const float* channel, const float* taps,           \
    float* sums)                                                                                 \
  X(void, UntransformWeights, const nn::WeightSquares&, const float* points, float* weights)     \
  X(bool, UntransformOutputs, const nn::Squares&, const float* points, int64_t lanes,            \
    const nn::Epilogue&, float* y)                                                               \
  X(void, MarkSigns, const float* row, Number type, int64_t pixels, int32_t* words)              \
  X(int64_t, FindDoubtfulSums, const nn::SignedTerms&)                                           \
  X(bool, CopySheet, const nn::SheetCopy&)                                                       \
  X(void, TransformSheets, const nn::SheetSquares&)                                              \
  X(void, TransformBytes, const nn::ByteWeights&)                                                \
  X(void, UntransformSums, const nn::SheetProduct&, int64_t point_bytes, char* room)             \
  X(bool, FoldEpilogue, const nn::Epilogue&, int64_t lanes, float largest_sum, nn::FoldedBlock*) \
  X(void, MixLanes, const nn::Mixing&)                                                           \
  X(void, ConvolveBand, const nn::Stencil&, const nn::Band&, const float* weights,               \
    const nn::Epilogue&, float* y)                                                               \
  X(void, CorrelateBand, const nn::Stencil&, const nn::Band&, const float* dy, nn::TapSums&)     \
  X(void, MaximizeBand, const nn::Stencil&, const nn::Band&, const nn::Epilogue&, float* y)      \
  X(void, RouteBand, const nn::Stencil&, const nn::Band&, const float* dy, float* dx)            \
  X(void, RouteBandToTotals, const nn::Stencil&, const nn::Band&, const float* dy, double* dx)   \
  X(void, SumMoments, const nn::ChannelBlock&, int64_t pixels, const float* x, float* sums)      \
  X(void, ApplyEpilogue, const nn::Epilogue&, int64_t lanes, int64_t pixels, const float* x,     \
    Number x_type, float* y)                                                                     \
  X(void, PullBackPixels, const nn::ChannelBlock&, int64_t pixels, const float* x,               \
    const float* dy, float* dx, float* dresidual, float* sums)                                   \
  X(void, NormalizeLayers, const nn::Layers&, const float* x, float* y)                          \
  X(void, PullBackLayers, const nn::Layers&, const float* x, const float* dy, float* dx,         \
    float* sums)                                                                                 \
  X(void, WidenPairs, const float* pairs, int64_t count, float* target)                          \
  X(void, WidenWeights, const float* weights, Number type, int64_t count, float* target)         \
  X(void, PackRows, const nn::HeadRows&, bool paired, float* target, int64_t step)               \
  X(void, UnpackRows, const nn::HeadRows&, const float* source, int64_t step, bool has_bf16)     \
  X(void, TurnRows, const float* rows, int64_t step, float* target, int64_t target_step)         \
  X(void, PairRows, const float* rows, int64_t step, int64_t count, float* target)               \
  X(Range, VisibleKeys, const nn::Scores&)                                                       \
  X(bool, SoftenScores, const nn::Scores&, bool is_gradient)                                     \
  X(void, PullBackScores, const nn::Scores&, float* gradients)                                   \
  X(void, ResampleRow, const nn::ResampledRow&, const nn::Epilogue&, float* y)

struct Kernels {
  const char* isa;  // The namespace that they are compiled into.
  Features needs;
#define JB_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
  JB_KERNELS(JB_POINTER)
#undef JB_POINTER
};

// The first that the active features allow. Their address stands for the instruction set.
const Kernels& ActiveKernels();

// It sums them in f32, or in int32. The rows for uint8 times int8 take either on both sides.
struct ProductTypes {
  Number source, weights;
};

// The inner loop of a matrix product, in each form that the planners call it in.
struct Microkernel {
  const char* name;
  ProductTypes types;
  Features needs;
  int vector_lanes;
  // Planners cut pixels, channels and Winograd's squares at multiples of these, which whole tiles
  // fill.
  int tile_pixels, tile_channels, tile_squares;
  int packed_block;     // Of the outputs, in the weights that it reads.
  bool rounds_to_bf16;  // Whether Multiply and MultiplyAdjacent can, in their registers.
  // A row that takes only packed weights has just the two that multiply them.
  void (*Pack)(const nn::Packing&);
  void (*Multiply)(const nn::PatchProduct&);          // Any convolution or input gradient.
  void (*MultiplyAdjacent)(const nn::PixelProduct&);  // One tap, with packed weights.
  void (*MultiplyOuter)(const nn::OuterProduct&);     // A kernel gradient.
  void (*MultiplyPoints)(const nn::PointProduct&);    // Winograd's algorithm.
  void (*CorrelatePoints)(const nn::PointProduct&);   // Its kernel gradient.
  void (*MultiplyFewRows)(const nn::FewRows&);        // A dense layer with packed weights.
  void (*MultiplyRows)(const nn::RowProduct&);        // Attention.
  // A row for integers has just these, and one for bf16 the first too.
  void (*MultiplySheets)(const nn::SheetProduct&) = nullptr;
  void (*ConvolveBytes)(const nn::SheetProduct&) = nullptr;  // Depthwise.
  void (*MultiplyInt16)(const nn::SheetProduct&) = nullptr;  // Winograd's, where it can gain.
  bool splits_bytes = false;   // Whether it multiplies pairs of int16.
  bool matches_signs = false;  // Whether its inputs are signed as the weights are.
};

// The first row that has these types and that the active features allow, or null.
const Microkernel* FindMicrokernel(ProductTypes types);

std::vector<Microkernel> AllMicrokernels();

}  // namespace jb
