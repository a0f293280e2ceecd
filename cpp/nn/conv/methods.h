// The methods that conv.cc chooses among, and what they share.
#pragma once

#include <functional>

#include "nn/writer.h"

namespace jb::nn {

// ---- Products

// A task writes one piece of `channels` for one share of the pixels of one phase:
//
//   for each span of the patches' segments:
//     pack the weights of that span and these channels    (they stay in the second-level cache)
//     for each chunk of these pixels:
//       y[chunk][channels] += patches[chunk][span] * weights    (patches stay in the first)
//
// The phases of a share follow one another, since they read the same part of the source.
struct ProductTasks {
  ProductTasks(const Workers& workers, const Conv& conv, int64_t phases, Range outputs);

  Workload workload() const { return {threads, channels.pieces() * shares * phases}; }
  Range ChannelsOf(int64_t task) const { return channels[task / phases / shares]; }
  // A small phase may leave a share empty.
  Range PixelsOf(int64_t task, int64_t pixels) const {
    return EvenCut::Into(pixels, shares,
                         pixels < 4 * shares * tile ? 1 : tile)[task / phases % shares];
  }

  int64_t threads, phases, shares, tile;
  EvenCut channels;
};

// Whether ProductWriter rounds in its registers, if the post-ops have no rest.
bool RoundsPatches(const Conv& conv);

bool HasFewRows(const Stage& stage);
void ConvolveFewRows(Workers& workers, const Stage& stage);
void ConvolveSheets(Workers& workers, const Stage& stage);
// Whether the product can read it as it is, without a copy.
bool ImageServesAsSheets(const Conv& conv);

// ---- Winograd's algorithm

// Along how many axes it gains most. 0 if it is not allowed, or would not gain.
int WinogradRank(const Conv& conv);
int WinogradGradientRank(const Conv& conv);
void ConvolveByWinograd(Workers& workers, const Stage& stage, int rank);
// A sum that is not finite may spread to the other taps of its pair of channels.
void KernelGradientByWinograd(Workers& workers, const Stage& stage, int rank);
// Mends its finite sums whose terms all have another sign. Returns whether all are finite.
bool KeepGradientSigns(Workers& workers, const Stage& stage);

// ---- Kernel gradients

void KernelGradientAsProduct(Workers& workers, const Stage& stage);
void KernelGradientAsStencil(Workers& workers, const Stage& stage);

struct Share {
  Range Of(int64_t items) const { return EvenCut::Into(items, count)[index]; }

  int64_t index, count;
};

// A small kernel has too few pieces for the threads, so its gradient is summed for shares of the
// batch apart. They are added in a fixed order, which keeps the result repeatable. Each thread
// calls its copy of sum(piece, share, a kernel to write that piece of).
void SumShares(Workers& workers, const Stage& stage, Workload pieces, int64_t tasks_per_thread,
               int64_t most_shares, const std::function<void(int64_t, Share, float*)>& sum);

// ---- Non-finite values

// Whether lax multiplies the zeros around and between the inputs, in a convolution and in its
// kernel's gradient.
bool MultipliesZeros(const Conv& conv);
bool GradientMultipliesZeros(const Conv& conv);
// Of the numbers that take the room of `count` floats.
bool AllFinite(Workers& workers, const float* values, int64_t count, Number type = Number::kF32);
// Redoes the sums of the channels that have a weight that is not finite.
void MendOutputs(Workers& workers, const Stage& stage, bool multiplies_zeros);
// Adds the products with zeros, which the kernels skip.
void MendKernelGradient(Workers& workers, const Stage& stage);

}  // namespace jb::nn
