// Gives each lane of a block the channel that it is to read.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {

void MixLanes(const Mixing& mixing) {
  const Mixing m = mixing;
  for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
    // The vectors of the source that have any of these channels, and the lanes that take each.
    const Mask channels = Load(m.channels + lane);
    const float* sources[kVectorFloats];
    Mask takers[kVectorFloats];
    Mask taken = {};
    int count = 0;
    for (int i = 0; i < kVectorFloats; ++i) {
      const int32_t first = channels[i] / kVectorFloats * kVectorFloats;
      if (taken[i]) continue;
      sources[count] = m.source + first / kLanes * m.source_plane + first % kLanes;
      taken |= takers[count++] = (channels & -kVectorFloats) == first;
    }
    const auto mix = [&](auto mixed) JB_INLINE_LAMBDA {
      float* to = m.stage + lane;
      for (int64_t row = 0; row < m.rows; ++row) {
        const int64_t end = row * m.source_line + m.cols * kLanes;
        for (int64_t at = row * m.source_line; at < end; at += kLanes, to += kLanes)
          Store(to, mixed(at));
      }
    };
    const auto of_first = [&, first = sources[0]](int64_t at)
                              JB_INLINE_LAMBDA { return Permuted(Load(first + at), channels); };
    if (count == 1) {
      mix(of_first);
      continue;
    }
    mix([&](int64_t at) JB_INLINE_LAMBDA {
      Floats mixed = of_first(at);
      for (int i = 1; i < count; ++i)
        mixed = takers[i] ? Permuted(Load(sources[i] + at), channels) : mixed;
      return mixed;
    });
  }
}

}  // namespace jb::JB_ISA
