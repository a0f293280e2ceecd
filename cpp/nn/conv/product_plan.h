// How the product of a convolution's patches and weights is cut to fit caches and threads.
#pragma once

#include "base/even_cut.h"
#include "base/integers.h"
#include "nn/conv/patches.h"

namespace jb::nn {

// A task writes one piece of `channels` for one piece of `chunks`:
//
//   for each slice of the patches' segments:
//     pack the weights of that slice and these channels    (they stay in the second-level cache)
//     for each of these chunks:
//       target[chunk][channels] += patches[chunk][slice] * weights    (patches stay in the first)
struct ProductPlan {
  int64_t Tasks() const { return channels.pieces() * chunks.pieces(); }
  Range ChannelsOf(int64_t task) const { return channels[task / chunks.pieces()]; }
  Range ChunksOf(int64_t task) const { return chunks[task % chunks.pieces()]; }
  Chunk ChunkAt(int64_t i) const { return {i / pixels.pieces(), pixels[i % pixels.pieces()]}; }
  EvenCut Slices(int64_t segments) const { return EvenCut::AtMost(segments, slice_segments); }

  int64_t threads, slice_segments;
  int64_t slices_per_drain;  // Of the target into totals.
  EvenCut channels;          // The target's, among tasks.
  EvenCut pixels;            // One example's, into chunks.
  EvenCut chunks;            // Those of all examples, among tasks.
};

ProductPlan PlanProduct(const Workers& workers, const ConvPass& pass, const Patches& patches);

}  // namespace jb::nn
