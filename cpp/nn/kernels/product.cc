// Patches times packed weights, in register tiles.
#include "nn/kernels/panels.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

// Of the vector at `lane`, keeps what others have written, and zeros what is no channel yet.
struct Merger {
  Merger() = default;
  JB_INLINE Merger(const Product& p, Range own, int64_t lane)
      : written(LanesWithin(own, lane)),
        kept(FirstFloats(p.lanes.end - lane) & ~written),
        keeps(own.begin > lane || own.end < Min(p.lanes.end, lane + kVectorFloats)) {}

  JB_INLINE Floats operator()(Floats value, const float* target) const {
    return keeps ? (kept ? Load(target) : Keep(written, value)) : Keep(written, value);
  }

  Mask written, kept;
  bool keeps;
};

// What would make every tile's code long: an activation that is no clamp.
[[gnu::noinline]] void CompleteSpilled(const Product& p, Range pixels, int64_t lane,
                                       int64_t vectors, Range own, float* sums) {
  Activate(p.epilogue->activation, sums, vectors * pixels.size() * kVectorFloats);
  const int64_t* const targets = p.targets;
  for (; vectors > 0; --vectors, lane += kVectorFloats) {
    float* const plane = p.target + OffsetOfLane(p.target_plane, lane);
    const Merger merged(p, own, lane);
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel, sums += kVectorFloats) {
      float* const to = plane + targets[pixel];
      Store(to, merged(Load(sums), to));
    }
  }
}

[[gnu::noinline]] void CompleteDense(const Product& p, Range pixels, int64_t first, int64_t vectors,
                                     Range own, float* sums) {
  const int64_t end = Min(own.end, first + vectors * kVectorFloats);
  for (int64_t lane = Max(own.begin, first); lane < end; ++lane) {
    const uint64_t index = lane - first;
    const float* from =
        sums + index / kVectorFloats * pixels.size() * kVectorFloats + index % kVectorFloats;
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel, from += kVectorFloats) {
      float& to = p.target[p.targets[pixel] + lane];
      to = p.accumulates ? to + *from : *from;
    }
  }
}

// Stores the lanes `own` of the vectors from `lane` on. With few terms that is much of a tile's
// time, so what a panel's tiles have in common is found once.
template <int kVectors>
class Completer {
 public:
  JB_INLINE Completer(const Product& p, int64_t lane, Range own)
      : p_(p),
        lane_(lane),
        own_(own),
        residual_(p.epilogue ? p.epilogue->residual : nullptr),
        // Starting from the target's sums would round every term to their size.
        accumulates_(p.accumulates && !p.dense),
        finishes_(p.epilogue),
        clamps_(finishes_ && p.epilogue->activation.function != Function::kNone),
        spills_(p.dense || (finishes_ && !IsClamp(p.epilogue->activation.function))) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t first = lane + v * kVectorFloats;
      planes_[v] = OffsetOfLane(p.target_plane, first);
      finishers_[v] = finishes_ ? Finisher(*p.epilogue, first) : Finisher{};
      mergers_[v] = Merger(p, own, first);
      merges_[v] = first < own.begin || first + kVectorFloats > own.end;
    }
  }

  template <int kPixels>
  JB_INLINE void operator()(int64_t pixel, Floats (&sums)[kPixels][kVectors]) const {
    const int64_t* const targets = Opaque(p_.targets + pixel);
    int64_t pixels[kPixels];
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) pixels[i] = targets[i];
    // Calls visit(sum, its place in `image`).
    const auto for_vector = [&](int v, auto* image, auto visit) JB_INLINE_LAMBDA {
      auto* const plane = Opaque(image + planes_[v]);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) visit(sums[i][v], plane + pixels[i]);
    };
    const auto for_each = [&](auto* image, auto visit) JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) for_vector(v, image, visit);
    };
    const auto change = [&](auto changed) JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) sums[i][v] = changed(v, sums[i][v]);
      }
    };
    const auto add = [](Floats& sum, const float* at) JB_INLINE_LAMBDA { sum += Load(at); };

    float* const target = p_.target;
    if (accumulates_) for_each(target, add);
    if (finishes_)
      change([&](int v, Floats sum) JB_INLINE_LAMBDA { return finishers_[v].Affine(sum); });
    if (residual_) for_each(residual_, add);
    if (spills_) {
      alignas(kVectorBytes) float spilled[kVectors * kPixels * kVectorFloats];
      JB_UNROLL
      for (int k = 0; k < kVectors * kPixels; ++k)
        Store(spilled + k * kVectorFloats, sums[k % kPixels][k / kPixels]);
      const auto complete = p_.dense ? CompleteDense : CompleteSpilled;
      return complete(p_, {pixel, pixel + kPixels}, lane_, kVectors, own_, spilled);
    }
    if (clamps_) change([&](int, Floats sum) JB_INLINE_LAMBDA { return finishers_[0].Clamp(sum); });
    JB_UNROLL
    for (int v = 0; v < kVectors; v += Max(kVectors - 1, 1)) {
      if (!merges_[v]) continue;
      for_vector(v, target,
                 [&](Floats& sum, float* at) JB_INLINE_LAMBDA { sum = mergers_[v](sum, at); });
    }
    for_each(target, [](Floats sum, float* at) JB_INLINE_LAMBDA { Store(at, sum); });
  }

 private:
  const Product& p_;
  const int64_t lane_;
  const Range own_;
  const float* const residual_;
  const bool accumulates_, finishes_, clamps_, spills_;
  bool merges_[kVectors];
  int64_t planes_[kVectors];
  Finisher finishers_[kVectors];
  Merger mergers_[kVectors];
};

template <int kPixels>
JB_INLINE void PrefetchTargets(const Product& p, int64_t pixel, int64_t lane, int vectors) {
  JB_UNROLL
  for (int v = 0; v < vectors; v += kBlockVectors) {
    const float* plane = p.target + OffsetOfLane(p.target_plane, lane + v * kVectorFloats);
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) Prefetch(plane, p.targets[pixel + i] + kPixels * kLanes);
  }
}

// A panel of the weights, whose tiles share out the prefetches of the next one. More would only
// take the place of loads.
struct Panel {
  int64_t lane;
  uintptr_t next;
  uint32_t tile, rows_per_tile;
};

inline constexpr uint32_t kPanelPlanes = kRegisters > 16 ? kPanelVectors / kBlockVectors : 1;

template <int kPixels, int kVectors>
[[gnu::noinline]] void MultiplyTiles(const Product& p, Range pixels, Panel& panel) {
  const int64_t lane = panel.lane;
  const bool leads = p.lead_bytes != 0 && lane <= p.lanes.begin;
  const Completer<kVectors> complete(p, lane, p.lanes);
  const float* weights[kVectors];
  JB_UNROLL
  for (int v = 0; v < kVectors; ++v)
    weights[v] = p.weights + OffsetOfLane(p.weights_plane, lane + v * kVectorFloats);
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += kPixels, ++panel.tile) {
    // Narrow tiles write slowly enough for the hardware's prefetcher.
    if constexpr (kVectorFloats == kLanes) PrefetchTargets<kPixels>(p, pixel, lane, kVectors);
    const int64_t first_row = panel.tile / kPanelPlanes * panel.rows_per_tile;
    const int64_t ahead_bytes = Min(panel.rows_per_tile, kLanes - first_row) * kLineBytes;
    const uintptr_t ahead = panel.next + first_row * kLineBytes +
                            panel.tile % kPanelPlanes * p.weights_plane * sizeof(float);
    Floats sums[kPixels][kVectors] = {};
    for (const Terms *terms = p.terms, *end = terms + p.terms_count; terms != end; ++terms) {
      uintptr_t sources[kPixels], at = terms->offset;
      const int64_t row = terms->weights;
      for (int64_t i = 0; i < ahead_bytes; i = Opaque(i + kLineBytes))
        Prefetch<kSecondLevel>(ahead + row * sizeof(float) + i);
      const uintptr_t* const table = Opaque(terms->sources + pixel);
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) sources[i] = table[i];
      if (leads) {
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) Prefetch<kSecondLevel>(sources[i] + (at + p.lead_bytes));
      }
      uintptr_t first = Address(weights[0] + row);
      // Adds the k-th term from `first` and `at` on.
      const auto add = [&](int k) JB_INLINE_LAMBDA {
        Floats vectors[kVectors];
        JB_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          vectors[v] =
              Load(FloatsAt(first + (Address(weights[v]) - Address(weights[0]))) + k * kLanes);
        }
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) {
          const Floats scalar = Splat(FloatsAt(sources[i] + at)[k]);
          JB_UNROLL
          for (int v = 0; v < kVectors; ++v) AddProduct(sums[i][v], scalar, vectors[v]);
        }
      };
      int64_t left = terms->count;
      // With AVX2, counting is an eighth of the instructions, which a shared core is short of.
      if constexpr (kVectorFloats == 8 && kPixels * kVectors >= 8) {
        constexpr int kRun = 8;
        for (; left >= kRun; left -= kRun) {
          JB_UNROLL
          for (int k = 0; k < kRun; ++k) {
            first = Opaque(first), at = Opaque(at);
            add(k);
          }
          first += kRun * kLanes * sizeof(float), at += kRun * sizeof(float);
        }
      }
      for (const uintptr_t last = at + left * sizeof(float); at != last;
           at = Opaque(at + sizeof(float))) {
        add(0);
        first = Opaque(first + kLanes * sizeof(float));
      }
    }
    (*Opaque(&complete))(pixel, sums);  // GCC would give it the loop's registers.
  }
}

// Lane j of every granule gets the sum of all floats of dots[j].
template <int kCount>
JB_INLINE Floats SumDots(const Floats (&dots)[kCount]) {
  Floats square[kDotLanes] = {};
  JB_UNROLL
  for (int j = 0; j < kCount; ++j) square[j] = dots[j];
  Transpose<sizeof(float), kGranuleBytes, kDotLanes>(square);
  return SumAcross<kDotLanes>((square[0] + square[1]) + (square[2] + square[3]));
}

template <int kPixels, int kCount>
[[gnu::noinline]] void DotTile(const Product& p, int64_t pixel, int64_t lane,
                               const float* weights) {
  PrefetchTargets<kPixels>(p, pixel, lane, 1);
  Floats dots[kPixels][kCount] = {};
  for (const Terms *terms = p.terms, *end = terms + p.terms_count; terms != end; ++terms) {
    const uintptr_t* const sources = terms->sources + pixel;
    const uintptr_t block = terms->offset - terms->lane * sizeof(float);
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) Prefetch<kSecondLevel>(sources[i] + (block + p.lead_bytes));
    const auto add = [&](auto select) JB_INLINE_LAMBDA {
      for (int first = 0; first < kLanes; first += kVectorFloats) {
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) {
          const Floats values = select(first, Load(FloatsAt(sources[i] + block) + first));
          JB_UNROLL
          for (int j = 0; j < kCount; ++j) dots[i][j] += values * Load(weights + j * kVectorFloats);
        }
        weights += kCount * kVectorFloats;
      }
    };
    if (const Range own = {terms->lane, terms->lane + terms->count}; own.size() == kLanes) {
      add([](int, Floats values) JB_INLINE_LAMBDA { return values; });
    } else {
      add([=](int first, Floats values)
              JB_INLINE_LAMBDA { return Keep(LanesWithin(own, first), values); });
    }
  }
  Floats sums[kPixels][1];
  JB_UNROLL
  for (int i = 0; i < kPixels; ++i) sums[i][0] = SumDots(dots[i]);
  const Range own = {Max(lane, p.lanes.begin), lane + kCount};
  Completer<1>(p, lane / kVectorFloats * kVectorFloats, own)(pixel, sums);
}

void MultiplyVectors(const Product& p) {
  ForPanels(p.lanes, [&](int64_t lane, int64_t vectors) {
    WithConstant<kPanelVectors>(vectors, [&](auto panel) {
      constexpr int kVectors = decltype(panel)::value;
      constexpr int kMost = TileScalars(kVectors);
      const int64_t end = lane + kVectors * kVectorFloats;
      const int64_t next = end < p.lanes.end ? end / kLanes * p.weights_plane : p.next_weights;
      // Tiles have even sizes: a small last one would wait on the latency of its few sums.
      const uint32_t pixels = p.pixels, tiles = CeilDiv(pixels, kMost), size = pixels / tiles;
      const uint32_t sharing = Max(tiles / kPanelPlanes, 1), cut = size * (tiles - pixels % tiles);
      Panel own = {lane, Address(p.weights) + next * sizeof(float), 0,
                   (uint32_t{kLanes} + sharing - 1) / sharing};
      for (Range part = {0, cut}; part.size() > 0; part = {part.end, pixels}) {
        WithConstant<kMost>(size + (part.begin > 0), [&](auto tile) {
          MultiplyTiles<decltype(tile)::value, kVectors>(p, part, own);
        });
      }
    });
  });
}

void MultiplyDots(const Product& p) {
  const float* weights = p.weights;
  ForDotPanels(p.lanes, [&](int64_t lane, int64_t count) {
    WithConstant<kDotLanes>(count, [&](auto panel) {
      constexpr int kCount = decltype(panel)::value, kPixels = TileScalars(kCount);
      int64_t pixel = 0;
      for (; pixel + kPixels <= p.pixels; pixel += kPixels)
        DotTile<kPixels, kCount>(p, pixel, lane, weights);
      for (; pixel < p.pixels; ++pixel) DotTile<1, kCount>(p, pixel, lane, weights);
    });
    weights += p.terms_count * count * kLanes;
  });
}

}  // namespace

void Multiply(const Product& p) {
  p.dots ? MultiplyDots(p) : MultiplyVectors(p);
  if (!p.pads) return;
  for (int64_t lane = CeilDiv(p.lanes.end, kVectorFloats) * kVectorFloats; lane % kLanes != 0;
       lane += kVectorFloats) {
    float* const plane = p.target + OffsetOfLane(p.target_plane, lane);
    for (int64_t pixel = 0; pixel < p.pixels; ++pixel) Store(plane + p.targets[pixel], Floats{});
  }
}

}  // namespace jb::JB_ISA
