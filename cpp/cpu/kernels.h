// The table of kernels: the functions that are compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace jb {

// Defined, with what each kernel does, in move/kernels/arguments.h and nn/kernels/arguments.h.
struct Box;
struct BoxStrides;
struct Gather;
struct GatherSupport;
struct Lookahead;
struct Stretch;
struct Transfer;
namespace nn {
struct Band;
struct ChannelBlock;
struct Epilogue;
struct OuterProduct;
struct Packing;
struct Product;
struct Staging;
struct Stencil;
struct TapSums;
}  // namespace nn

// X(result, name, parameters...) for each function that jb::<instruction set> defines.
#define JB_KERNELS(X)                                                                          \
  X(void, CopyBox, const BoxStrides&, const Box&, Lookahead&)                                  \
  X(void, TransferUnits, const Transfer*, int64_t count, const Stretch&, int64_t first_byte,   \
    int64_t bytes, Lookahead&)                                                                 \
  X(GatherSupport, SupportedGather, void)                                                      \
  X(void, RunGather, const Gather&, const Stretch&, Lookahead&)                                \
  X(void, Pack, const nn::Packing&)                                                            \
  X(void, Stage, const nn::Staging&)                                                           \
  X(void, Multiply, const nn::Product&)                                                        \
  X(void, MultiplyOuter, const nn::OuterProduct&)                                              \
  X(void, ConvolveBand, const nn::Stencil&, const nn::Band&, const float* weights,             \
    const nn::Epilogue&, float* target)                                                        \
  X(void, CorrelateBand, const nn::Stencil&, const nn::Band&, const float* dy, nn::TapSums&)   \
  X(void, MaximizeBand, const nn::Stencil&, const nn::Band&, float* y)                         \
  X(void, RouteBand, const nn::Stencil&, const nn::Band&, const float* dy, float* dx)          \
  X(void, RouteBandToTotals, const nn::Stencil&, const nn::Band&, const float* dy, double* dx) \
  X(void, SumMoments, const nn::ChannelBlock&, int64_t pixels, const float* x, float* sums)    \
  X(void, NormalizePixels, const nn::ChannelBlock&, int64_t pixels, const float* x, float* y)  \
  X(void, PullBackPixels, const nn::ChannelBlock&, int64_t pixels, const float* x,             \
    const float* dy, float* dx, float* sums)

struct Kernels {
#define JB_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
  JB_KERNELS(JB_POINTER)
#undef JB_POINTER
};

// Those of ActiveIsa(). Their address stands for the instruction set.
const Kernels& ActiveKernels();

}  // namespace jb
