// Gives each lane of a block the channel that it is to read.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

template <bool kFirst>
JB_INLINE void MixVector(const Mixing& m, const float* from, Mask indices, Mask own, float* to) {
  for (int64_t row = 0; row < m.rows; ++row, to += m.cols * kLanes) {
    const float* const line = from + row * m.source_line;
    for (int64_t at = 0; at < m.cols * kLanes; at += kLanes) {
      const Floats mixed = Permuted(Load(line + at), indices);
      Store(to + at, kFirst ? mixed : own ? mixed : Load(to + at));
    }
  }
}

}  // namespace

void MixLanes(const Mixing& mixing) {
  const Mixing m = mixing;
  for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
    const Mask channels = Load(m.channels + lane);
    // A pass for each vector of the source that has any of them.
    for (int i = 0; i < kVectorFloats; ++i) {
      const int32_t first = channels[i] / kVectorFloats * kVectorFloats;
      const float* const from = m.source + first / kLanes * m.source_plane + first % kLanes;
      if (i == 0) {
        MixVector<true>(m, from, channels, Mask{}, m.stage + lane);
      } else if (channels[i - 1] < first) {
        MixVector<false>(m, from, channels, channels >= first, m.stage + lane);
      }
    }
  }
}

}  // namespace jb::JB_ISA
