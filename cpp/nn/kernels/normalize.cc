// Passes over consecutive pixels of one block of channels: batch normalization.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

// A ChannelBlock in registers.
struct Channels {
  explicit Channels(const ChannelBlock& block) : clamp(block.activation) {
    for (int v = 0; v < kBlockVectors; ++v) {
      center[v] = Load(block.center + v * kVectorFloats);
      scale[v] = Load(block.scale + v * kVectorFloats);
      bias[v] = Load(block.bias + v * kVectorFloats);
      slope[v] = Load(block.slope + v * kVectorFloats);
      offset[v] = Load(block.offset + v * kVectorFloats);
      own[v] = FirstFloats(block.lanes - v * kVectorFloats);
    }
  }

  Floats center[kBlockVectors], scale[kBlockVectors], bias[kBlockVectors], slope[kBlockVectors],
      offset[kBlockVectors];
  Mask own[kBlockVectors];
  Clamp clamp;
};

struct Sums {
  void Add(int v, Floats value, Floats centered) {
    plain[v] += value;
    weighted[v] += value * centered;
  }

  void StoreTo(float* sums) const {
    for (int v = 0; v < kBlockVectors; ++v) {
      Store(sums + v * kVectorFloats, plain[v]);
      Store(sums + kLanes + v * kVectorFloats, weighted[v]);
    }
  }

  Floats plain[kBlockVectors] = {}, weighted[kBlockVectors] = {};
};

}  // namespace

void SumMoments(const ChannelBlock& block, int64_t pixels, const float* x, float* result) {
  const Channels channels(block);
  Sums sums;
  for (int64_t at = 0; at < pixels * kLanes; at += kLanes) {
    Prefetch<kSecondLevel>(x, at + 2 * kLeadFloats);
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats centered = Load(x + at + v * kVectorFloats) - channels.center[v];
      sums.Add(v, centered, centered);
    }
  }
  sums.StoreTo(result);
}

void NormalizePixels(const ChannelBlock& block, int64_t pixels, const float* x, float* y) {
  const Channels channels(block);
  for (int64_t at = 0; at < pixels * kLanes; at += kLanes) {
    Prefetch<kSecondLevel>(x, at + kLeadFloats);
    Prefetch(y, at + kLeadFloats);
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats centered = Load(x + at + v * kVectorFloats) - channels.center[v];
      const Floats value = centered * channels.scale[v] + channels.bias[v];
      Store(y + at + v * kVectorFloats, Keep(channels.own[v], channels.clamp(value)));
    }
  }
}

// Without `dx`, gives only the sums.
void PullBackPixels(const ChannelBlock& block, int64_t pixels, const float* x, const float* dy,
                    float* dx, float* result) {
  const Channels channels(block);
  const Gate gate(block.activation);
  const bool clamps = block.activation != Activation::kNone;
  Sums sums;
  for (int64_t at = 0; at < pixels * kLanes; at += kLanes) {
    Prefetch<kSecondLevel>(x, at + kLeadFloats);
    Prefetch<kSecondLevel>(dy, at + kLeadFloats);
    if (dx) Prefetch(dx, at + kLeadFloats);
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats centered = Load(x + at + v * kVectorFloats) - channels.center[v];
      Floats gradient = Load(dy + at + v * kVectorFloats);
      if (clamps) {
        const Floats value = centered * channels.scale[v] + channels.bias[v];
        gradient = Keep(gate(value), gradient);
      }
      sums.Add(v, gradient, centered);
      if (!dx) continue;
      // A zero slope adds nothing, even where x is infinite.
      const Floats slope = channels.slope[v];
      const Floats indirect = Keep(slope != 0, centered) * slope + channels.offset[v];
      gradient = gradient * channels.scale[v] + indirect;
      Store(dx + at + v * kVectorFloats, Keep(channels.own[v], gradient));
    }
  }
  sums.StoreTo(result);
}

}  // namespace jb::JB_ISA
