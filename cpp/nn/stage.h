// A stage is one layer of a call, with its buffers. Each kind has a function that runs it.
#pragma once

#include <vector>

#include "base/parallel.h"
#include "nn/conv/conv.h"
#include "nn/post_ops.h"

namespace jb::nn {

// As in Samples. It begins as an axis of one element, which stays as it is. Without `starts`, the
// axis has a matrix, or else is unchanged.
struct SampledAxis {
  std::vector<int64_t> starts = {0, 1}, sources = {0};
  std::vector<float> weights = {1};
};

struct Stage {
  // In the order of their codes in docs/format.md.
  enum Kind {
    kConv,
    kInputGradient,
    kKernelGradient,
    kMaxPool,
    kMaxPoolGradient,
    kSumPool,
    kSumPoolGradient,
    kResample,
    kShuffle,
    kIdentity,
    kMoments,
    kPostOpGradient,
    kLayerNorm,
    kLayerNormGradient,
    kAttention,  // These two have no Stage: see attention.h.
    kAttentionGradient,
    kKinds
  };
  static bool Multiplies(Kind kind) { return kind <= kKernelGradient; }
  static bool HasWindow(Kind kind) { return kind <= kSumPoolGradient; }
  static bool IsSumPool(Kind kind) { return kind == kSumPool || kind == kSumPoolGradient; }
  static bool IsLayerNorm(Kind kind) { return kind == kLayerNorm || kind == kLayerNormGradient; }
  // Whether it adds its tasks' sums, so that the number of threads changes its rounding.
  static bool AddsTasks(Kind kind) {
    return kind == kKernelGradient || kind == kMoments || kind == kPostOpGradient ||
           kind == kLayerNormGradient || kind == kAttentionGradient;
  }

  // A sum pool counts as the convolution that it runs as.
  bool Convolves() const { return kind == kConv || kind == kSumPool; }

  Kind kind;
  // The shape of its forward pass. A pool is depthwise, and a kind without a window has one tap.
  Conv conv;
  PostOps post_ops = {};
  float epsilon = 0;
  bool centered = false;                  // Otherwise a layer norm takes the mean as 0.
  bool ragged = false;                    // Run-time sizes have chosen which examples run together.
  bool is_stencil = false;                // A chain has chosen that method.
  std::vector<SampledAxis> samples = {};  // For all three axes, in resampling.
  // In place of an axis's samples: a weight for each position of y and each of x.
  float *depth_matrix{}, *height_matrix{}, *width_matrix{};
  // Null where it has none. Vectors have a value for each channel, and no padding.
  float *x{}, *y{}, *kernel{}, *dx{}, *dy{}, *dresidual{}, *center{}, *scale{};
  // Of an integer convolution, in the type of x. With a step, each example has its own.
  float* zero_point{};
  int64_t zero_point_step = 0;
  // A post-op gradient adds (x - center) * slope + offset to dx.
  float *slope{}, *offset{};
  // Of x - center or of its gradient, and of their products with x - center.
  float *sums{}, *weighted_sums{};
};

// These may change the stage. Its results must not all be empty, and absent pixels are neither read
// nor written.
void Convolve(Workers& workers, Stage& stage);  // Without a kernel, it pools.
void InputGradient(Workers& workers, Stage& stage);
void KernelGradient(Workers& workers, Stage& stage);
// Of equal values in a window, the first gets the gradient. NaN and -inf follow lax's rule.
void MaxPoolGradient(Workers& workers, Stage& stage);
void Resample(Workers& workers, Stage& stage);
void ApplyPostOps(Workers& workers, Stage& stage);  // `y` may be `x`.
void Moments(Workers& workers, Stage& stage);
// The post-ops subtract the center, and then have any of a scale, a bias, a residual and an
// activation, in that order.
void PostOpGradient(Workers& workers, Stage& stage);
void LayerNorm(Workers& workers, Stage& stage);
void LayerNormGradient(Workers& workers, Stage& stage);

// ---- Chains (chain.cc)

// Whether a chain can hold a stage of this kind and shape.
bool IsChainable(const Stage& stage);
// Whether such a stage should join a chain, or begin one if that is empty. Narrow images are in
// bf16 or f16.
bool GainsByJoining(const std::vector<Stage>& chain, const Stage& stage, bool is_narrow);
// Spares shuffles their pass. The stages then point to the weights that it returns.
[[nodiscard]] std::vector<AlignedFloats> AbsorbShuffles(std::vector<Stage>& stages);
// Lets max pools compare bytes, in a chain whose images have their types.
void RoundBeforePools(std::vector<Stage>& stages);
// Stages that run together. One alone may be cut along its channels too, and not in strips.
struct ChainPart {
  Range stages;
  bool in_strips;
};
std::vector<ChainPart> PartsOfChain(const std::vector<Stage>& stages, int64_t threads);
// From the first's x to the last's y. Kernels are packed, and only the last post-ops take an image.
void RunChain(Workers& workers, std::vector<Stage>& stages);

}  // namespace jb::nn
