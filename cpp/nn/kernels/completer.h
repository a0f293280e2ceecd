// Takes a product's sums from a register tile through the epilogue to the target.
#pragma once

#include "nn/kernels/panels.h"
#include "nn/kernels/typed.h"

namespace jb::JB_ISA {

// post_ops.cc. Pads and finishes the blocks that a product completes with these lanes.
void FinishBlocks(const Product& p, Range lanes);
void CompleteDense(const Product& p, Range pixels, int64_t lane, int64_t vectors, Range lanes,
                   float* sums);

// Of the vector at `lane`, keeps what others have written, and zeros what is no channel yet.
struct Merger {
  Merger() = default;
  JB_INLINE Merger(const Product& p, Range lanes, int64_t lane)
      : written(LanesWithin(lanes, lane)),
        kept(FirstFloats(p.lanes.end - lane) & ~written),
        keeps(lanes.begin > lane || lanes.end < Min(p.lanes.end, lane + kVectorFloats)) {}

  template <Number kType = Number::kF32>
  JB_INLINE Floats operator()(Floats value, const float* target) const {
    value = InRegister(Keep(written, value));
    return keeps ? Floats(Mask(value) | (kept & Mask(LoadFloats<kType>(target, 0)))) : value;
  }

  Mask written, kept;
  bool keeps;
};

// Each vector goes to place(pixel, vector). Two are narrowed as quickly as one.
template <int kPixels, int kVectors, class Place>
JB_INLINE void StoreTileInBf16(Floats (&sums)[kPixels][kVectors], Place place) {
  constexpr int kLast = kPixels * kVectors - 1;
  const auto sum = [&](int k) JB_INLINE_LAMBDA -> Floats& {
    return sums[Min(k, kLast) / kVectors][Min(k, kLast) % kVectors];
  };
  ShortenNans<kLast + 1>(sum);
  JB_UNROLL
  for (int k = 0; k <= kLast; k += 2) {
    char both[kVectorBytes];
    StoreNarrowed<uint16_t>(both,
                            [&](int i) JB_INLINE_LAMBDA { return RoundedToBf16(sum(k + i)); });
    constexpr int kHalf = kVectorBytes / 2;
    __builtin_memcpy(place(k / kVectors, k % kVectors), both, kHalf);
    if (k < kLast)
      __builtin_memcpy(place((k + 1) / kVectors, (k + 1) % kVectors), both + kHalf, kHalf);
  }
}

// Stores the lanes `lanes` of the vectors from `lane` on. With few terms that is much of a tile's
// time, so what a panel's tiles have in common is found once.
template <int kVectors>
class Completer {
 public:
  JB_INLINE Completer(const Product& p, int64_t lane, Range lanes)
      : p_(p),
        lane_(lane),
        lanes_(lanes),
        residual_(p.epilogue ? p.epilogue->residual : nullptr),
        clamp_(p.epilogue ? p.epilogue->clamp : Function::kNone),
        // Starting from the target's sums would round every term to their size.
        accumulates_(p.accumulates && !p.dense),
        finishes_(p.epilogue),
        shifts_(p.epilogue && p.epilogue->shifts) {
    JB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t first = lane + v * kVectorFloats;
      planes_[v] = OffsetOfLane(p.target_plane, first);
      finishers_[v] = finishes_ ? Finisher(*p.epilogue, first) : Finisher{};
      mergers_[v] = Merger(p, lanes, first);
      merges_[v] = first < lanes.begin || first + kVectorFloats > lanes.end;
    }
  }

  // The pixels lie at the product's targets, or else are adjacent. The epilogue's rest is left out.
  // With AVX-512, a target in bf16 needs the CPU's conversion.
  template <bool kAtTargets, Number kType = Number::kF32, int kPixels>
  JB_INLINE void Complete(int64_t pixel, Floats (&sums)[kPixels][kVectors]) const {
    const int64_t* const targets = kAtTargets ? Opaque(p_.targets + pixel) : nullptr;
    const int64_t start = kAtTargets ? 0 : pixel * kLanes;
    int64_t pixels[kPixels];
    JB_UNROLL
    for (int i = 0; i < kPixels; ++i) pixels[i] = kAtTargets ? targets[i] : i * kLanes;
    // Calls visit(sum, its place in `image`).
    const auto for_vector = [&](int v, auto* image, auto visit) JB_INLINE_LAMBDA {
      auto* const plane = Opaque(Advanced(image, start + planes_[v], kType));
      JB_UNROLL
      for (int i = 0; i < kPixels; ++i) visit(sums[i][v], Advanced(plane, pixels[i], kType));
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
    const auto add = [](Floats& sum, const float* at)
                         JB_INLINE_LAMBDA { sum += LoadFloats<kType>(at, 0); };

    float* const target = p_.target;
    if (accumulates_) for_each(target, add);
    if (shifts_)
      change([&](int v, Floats sum) JB_INLINE_LAMBDA { return finishers_[v].Shifted(sum); });
    if (finishes_)
      change([&](int v, Floats sum) JB_INLINE_LAMBDA { return finishers_[v].Affine(sum); });
    if (residual_) for_each(residual_, add);
    // Both compete with multiplications for their ports, so a relu skips the second.
    if (clamp_ != Function::kNone)
      change([&](int, Floats sum) JB_INLINE_LAMBDA { return finishers_[0].Raised(sum); });
    if (clamp_ == Function::kRelu6)
      change([&](int, Floats sum) JB_INLINE_LAMBDA { return finishers_[0].Lowered(sum); });
    if (kAtTargets && p_.dense) {
      alignas(kVectorBytes) float spilled[kVectors * kPixels * kVectorFloats];
      JB_UNROLL
      for (int k = 0; k < kVectors * kPixels; ++k)
        Store(spilled + k * kVectorFloats, sums[k % kPixels][k / kPixels]);
      return CompleteDense(p_, {pixel, pixel + kPixels}, lane_, kVectors, lanes_, spilled);
    }
    JB_UNROLL
    for (int v = 0; v < kVectors; v += Max(kVectors - 1, 1)) {
      if (!merges_[v]) continue;
      for_vector(v, target, [&](Floats& sum, float* at) JB_INLINE_LAMBDA {
        sum = mergers_[v].template operator()<kType>(sum, at);
      });
    }
    if constexpr (kType == Number::kF32 || kBlockVectors == 1) {
      for_each(target, [](Floats sum, float* at)
                           JB_INLINE_LAMBDA { StoreFloats<kType>(at, 0, sum, true); });
    } else {
      float* planes[kVectors];
      JB_UNROLL
      for (int v = 0; v < kVectors; ++v) planes[v] = Advanced(target, start + planes_[v], kType);
      StoreTileInBf16(sums, [&](int i, int v)
                                JB_INLINE_LAMBDA { return Advanced(planes[v], pixels[i], kType); });
    }
  }

 private:
  const Product& p_;
  const int64_t lane_;
  const Range lanes_;
  const float* const residual_;
  const Function clamp_;
  const bool accumulates_, finishes_, shifts_;
  bool merges_[kVectors];
  int64_t planes_[kVectors];
  Finisher finishers_[kVectors];
  Merger mergers_[kVectors];
};

}  // namespace jb::JB_ISA
