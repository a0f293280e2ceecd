// Register tiles of broadcast scalars times vectors: every convolution but the depthwise one.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

// A tile's sums, one row of vectors and one broadcast fill the registers.
#if defined(__AVX512F__)
constexpr int kPanelBlocks = kWidestTileBlocks, kTilePixels = kWidestTilePixels;
constexpr int kOuterBlocks = 3, kOuterRows = 8;
#elif defined(__AVX2__) || defined(__aarch64__)
constexpr int kPanelBlocks = 1, kTilePixels = 6, kOuterBlocks = 1, kOuterRows = 6;
#else
constexpr int kPanelBlocks = 1, kTilePixels = 2, kOuterBlocks = 1, kOuterRows = 2;
#endif

// Calls body(first, size) for the fewest pieces of at most kMost, of even sizes: a small last tile
// would wait on the latency of its few sums.
template <int kMost, class Body>
JB_INLINE void ForEvenPieces(int64_t count, Body body) {
  const uint32_t pieces = CeilDiv(count, kMost);
  const uint32_t size = uint32_t(count) / pieces, larger = uint32_t(count) % pieces;
  for (int64_t piece = 0, first = 0; piece < pieces; ++piece) {
    body(first, size + (piece < larger));
    first += size + (piece < larger);
  }
}

template <int kPixels, int kBlocks>
[[gnu::noinline]] void MultiplyTile(const Product& p, int64_t block, int64_t pixel,
                                    const float* weights) {
  constexpr int kVectors = kBlocks * kBlockVectors;
  const int64_t plane = p.target_plane;
  float* const target = p.target + block * plane + pixel * kLanes;
  const auto at = [&](int i, int v) {
    return target + v / kBlockVectors * plane + i * kLanes + v % kBlockVectors * kVectorFloats;
  };

  Floats sums[kPixels][kVectors];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const float* bias = p.epilogue.bias;
    const Floats start = bias ? Load(bias + block * kLanes + v * kVectorFloats) : Floats{};
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) sums[i][v] = start;
  }

  const Terms* terms = p.terms;
  const Terms* const last_terms = terms + p.terms_count;
  int64_t target_ahead = 0;
  do {
    const float* scalars = p.source + terms->scalars + pixel * kLanes;
    const float* const end = scalars + terms->count;
    // One line a step: the next tile's source, and this tile's target.
    int64_t ahead = 0;
    const float* const next_source = scalars + kPixels * kLanes;
    const float* const next_target = target + target_ahead;
    do {
      Floats vectors[kVectors];
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) vectors[v] = Load(weights + v * kVectorFloats);
      if (kPixels > 4) {
        Prefetch<kSecondLevel>(next_source, ahead);
        Prefetch(next_target, ahead);
        if (kBlocks > 1) Prefetch(next_target + plane, ahead);
      }
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        const Floats scalar = Splat(scalars[i * kLanes]);
        JB_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] += scalar * vectors[v];
      }
      weights += kBlocks * kLanes;
      ahead += kLanes;
    } while (++scalars != end);
    target_ahead = kPixels * kLanes;
  } while (++terms != last_terms);

  // Starting from the target's sums would round every term to their size.
  if (!p.epilogue.bias) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) sums[i][v] += Load(at(i, v));
    }
  }
  if (p.epilogue.activation != Activation::kNone) {
    const Clamp clamp(p.epilogue.activation);
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) sums[i][v] = clamp(sums[i][v]);
    }
  }
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int64_t lane = block * kLanes + v * kVectorFloats;
    if (lane >= p.lanes.begin && lane + kVectorFloats <= p.lanes.end) {
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) Store(at(i, v), sums[i][v]);
    } else {
      const Mask earlier = FirstFloats(p.lanes.begin - lane), own = FirstFloats(p.lanes.end - lane);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        Store(at(i, v), earlier ? Load(at(i, v)) : Keep(own, sums[i][v]));
      }
    }
  }
}

template <int kRows, int kBlocks>
[[gnu::noinline]] void OuterTile(const OuterProduct& p, int64_t block, int64_t row) {
  constexpr int kVectors = kBlocks * kBlockVectors;
  const int64_t plane = p.gradient_plane;
  Floats sums[kRows][kVectors];
  JB_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[i][v] = Floats{};
  }
  const Terms* terms = p.terms;
  do {
    const float* scalars = p.source + terms->scalars + row;
    const float* gradient = p.gradient + terms->vectors + block * plane;
    const int64_t length = terms->count * kLanes;
    for (int64_t at = 0; at < length; at += kLanes) {
      Floats vectors[kVectors];
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        vectors[v] =
            Load(gradient + v / kBlockVectors * plane + v % kBlockVectors * kVectorFloats + at);
      }
      Prefetch(scalars, at + kGradientLeadFloats);
      JB_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats scalar = Splat(scalars[at + i]);
        JB_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] += scalar * vectors[v];
      }
    }
  } while (++terms != p.terms + p.terms_count);
  const int64_t pitch = p.blocks * kLanes;
  float* to = p.sums + row * pitch + block * kLanes;
  JB_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* sum = to + i * pitch + v * kVectorFloats;
      Store(sum, Load(sum) + sums[i][v]);
    }
  }
}

}  // namespace

void Pack(const Packing& packing) {
  const Packing p = packing;
  const int64_t blocks = Blocks(p.lanes.end);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t panel = block / kPanelBlocks * kPanelBlocks;
    const int64_t pitch = Min(kPanelBlocks, blocks - panel) * kLanes;
    float* to = p.panels + (panel * p.depth + block - panel) * kLanes + p.row * pitch;
    const int64_t first = Max(p.lanes.begin - block * kLanes, 0);
    const int64_t count = Min(p.lanes.end - block * kLanes, kLanes) - first;
    const float* from = p.source + (block * kLanes + first - p.lanes.begin) * p.lane_stride;
    for (int64_t row = 0; row < p.count; ++row, to += pitch) {
      const float* values = from + row * p.row_stride;
      if (count == kLanes && p.lane_stride == 1) {
        Prefetch<kSecondLevel>(values, p.count * p.row_stride);
        for (int at = 0; at < kLanes; at += kVectorFloats) Store(to + at, Load(values + at));
      } else {
        for (int at = 0; at < kLanes; at += kVectorFloats) Store(to + at, Floats{});
        for (int64_t lane = 0; lane < count; ++lane)
          to[first + lane] = values[lane * p.lane_stride];
      }
    }
  }
}

void Multiply(const Product& p) {
  int64_t depth = 0;
  for (int64_t i = 0; i < p.terms_count; ++i) depth += p.terms[i].count;
  const int64_t blocks = Blocks(p.lanes.end);
  for (int64_t block = 0; block < blocks; block += kPanelBlocks) {
    const float* weights = p.weights + block * depth * kLanes;
    WithConstant<kPanelBlocks>(blocks - block, [&](auto panel) {
      ForEvenPieces<kTilePixels>(p.pixels, [&](int64_t pixel, int64_t count) {
        WithConstant<kTilePixels>(count, [&](auto tile) {
          MultiplyTile<decltype(tile)::value, decltype(panel)::value>(p, block, pixel, weights);
        });
      });
    });
  }
}

void MultiplyOuter(const OuterProduct& p) {
  ForEvenPieces<kOuterBlocks>(p.blocks, [&](int64_t block, int64_t blocks) {
    WithConstant<kOuterBlocks>(blocks, [&](auto panel) {
      ForEvenPieces<kOuterRows>(p.rows, [&](int64_t row, int64_t rows) {
        WithConstant<kOuterRows>(rows, [&](auto tile) {
          OuterTile<decltype(tile)::value, decltype(panel)::value>(p, block, row);
        });
      });
    });
  });
}

}  // namespace jb::JB_ISA
