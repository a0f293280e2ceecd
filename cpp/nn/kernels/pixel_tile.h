// Consecutive pixels of one block in registers, where a branch serves all their vectors.
#pragma once

#include "nn/kernels/block.h"

namespace jb::JB_ISA {

inline constexpr int kTilePixels = Min(8 / kBlockVectors, 4);

template <int kPixels>
struct PixelTile {
  static constexpr int kCount = kPixels * kBlockVectors;

  JB_INLINE int64_t OffsetOf(int k) const { return start + k * kVectorFloats; }

  // Replaces each vector with changed(it, which of its block, which of the tile).
  template <class Changed>
  JB_INLINE void Change(Changed changed) {
    JB_UNROLL
    for (int k = 0; k < kCount; ++k) at[k] = changed(at[k], k % kBlockVectors, k);
  }

  // Prefetches for a later tile.
  template <Cache kInto, Number kType>
  JB_INLINE void Lead(const float* image) const {
    constexpr int kLines = CeilDiv(kPixels * WidthOf(kType), sizeof(float));
    JB_UNROLL
    for (int i = 0; i < kLines; ++i)
      Prefetch<kInto>(Advanced(image, start, kType), kLeadFloats + i * kLanes);
  }

  template <Number kType>
  JB_INLINE void LoadFrom(const float* image) {
    JB_UNROLL
    for (int k = 0; k < kCount; ++k) at[k] = LoadFloats<kType>(image, OffsetOf(k));
  }

  // Two vectors are narrowed as quickly as one.
  template <Number kType>
  JB_INLINE void StoreTo(float* image, bool has_bf16) {
    if constexpr (kType == Number::kF32 || kBlockVectors == 1) {
      JB_UNROLL
      for (int k = 0; k < kCount; ++k)
        StoreFloats<kType>(Advanced(image, OffsetOf(k), kType), 0, at[k], has_bf16);
    } else {
      StoreVectors<kType>(reinterpret_cast<char*>(Advanced(image, start, kType)), at);
    }
  }

  int64_t start;
  Floats at[kCount] = {};
};

// Calls visit(tile) for tiles of up to kMost that cover these pixels.
template <int kMost, class Visit>
JB_INLINE void ForPixelTiles(Range pixels, Visit visit) {
  int64_t at = pixels.begin * kLanes;
  for (; at + kMost * kLanes <= pixels.end * kLanes; at += kMost * kLanes)
    visit(PixelTile<kMost>{at});
  for (; kMost > 1 && at < pixels.end * kLanes; at += kLanes) visit(PixelTile<1>{at});
}

}  // namespace jb::JB_ISA
