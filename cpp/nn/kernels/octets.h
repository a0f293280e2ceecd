// Arm's I8MM multiplies two pixels by two outputs, over eight inputs: twice what a dot product
// does.
#pragma once

#include "nn/kernels/panels.h"
#include "nn/kernels/sheets.h"

#if defined(__aarch64__)
namespace jb::JB_ISA {

// A tile takes the four terms of a pixel's block at a time, with their weights rearranged.
class Octets {
 public:
  static bool Suit(const SheetProduct& p) {
    return p.signed_weights && p.has_whole_cells && p.terms_count <= kMostTerms &&
           p.rows * p.cols >= kLeastPixels && p.cols > 1;
  }

  // For the weights of one block of outputs.
  JB_INLINE Octets(const SheetProduct& p, int64_t block) : p_(p), block_(block) {
    StartSums<DotBytes, true>(p, block, starts_);
    const char* const weights = p.weights + block * p.weights_plane;
    for (int64_t term = 0; term < p.terms_count; term += 2) {
      JB_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const auto of = [&](int i) JB_INLINE_LAMBDA {
          return uint32x4_t(Load(weights + p.terms[term + i].weights + v * kVectorBytes));
        };
        weights_[term * kBlockVectors + 2 * v] = Words(vzip1q_u32(of(0), of(1)));
        weights_[term * kBlockVectors + 2 * v + 1] = Words(vzip2q_u32(of(0), of(1)));
      }
    }
  }

  JB_INLINE void Multiply(const SheetRun& run) const {
    const int64_t pairs = CeilDiv(run.count, 2);
    ForPieces<kMostPairs>(pairs, CeilDiv(pairs, kMostPairs), [&](Range some, auto tile) {
      MultiplyOctets<decltype(tile)::value>(run, some);
    });
  }

 private:
  static constexpr int kTerms = 4, kOutputPairs = kLanes / 2;
#if defined(__clang__)
  static constexpr int kMostPairs = 2;  // It would spill the sums of three.
#else
  static constexpr int kMostPairs = 3;
#endif
  // The stack holds the weights, and fewer pixels would not pay for rearranging them.
  static constexpr int64_t kMostTerms = 1152, kLeastPixels = 16;

  JB_INLINE static Words Halves(Words a, Words b, int half) {
    const uint64x2_t first = uint64x2_t(a), second = uint64x2_t(b);
    return Words(half ? vzip2q_u64(first, second) : vzip1q_u64(first, second));
  }

  template <int kPairs>
  [[gnu::noinline]] void MultiplyOctets(const SheetRun& run, Range pairs) const {
    for (int64_t col = 2 * pairs.begin; col < 2 * pairs.end; col += 2 * kPairs) {
      Words sums[kPairs][kOutputPairs] = {};
      const char* const source = run.source + col * kLanes;
      // The last pair of an odd run has one pixel twice.
      const int64_t last = Min(2 * kPairs - 1, run.count - 1 - col) * kLanes;
      const Words* weights = weights_;
      for (const SheetTerm *term = p_.terms, *end = term + p_.terms_count; term != end;
           term += kTerms) {
        const char* const inputs = Opaque(source + term->source);
        Words halves[2][kPairs];
        JB_UNROLL
        for (int i = 0; i < kPairs; ++i) {
          const Words a = Words(Load(inputs + 2 * i * kLanes)),
                      b = Words(Load(inputs + (i + 1 < kPairs ? (2 * i + 1) * kLanes : last)));
          halves[0][i] = Halves(a, b, 0), halves[1][i] = Halves(a, b, 1);
        }
        JB_UNROLL
        for (int k = 0; k < 2 * kOutputPairs; ++k) {
          JB_UNROLL
          for (int i = 0; i < kPairs; ++i) {
            Words& sum = sums[i][k % kOutputPairs];
            sum = arm::AddSignedOctets(sum, halves[k / kOutputPairs][i], weights[k]);
          }
        }
        weights = Opaque(weights + 2 * kOutputPairs);
      }
      Words pixels[2 * kPairs][kBlockVectors];
      JB_UNROLL
      for (int k = 0; k < 2 * kPairs * kBlockVectors; ++k) {
        const int pixel = k / kBlockVectors, v = k % kBlockVectors;
        const Words* const both = &sums[pixel / 2][2 * v];
        pixels[pixel][v] = starts_[v] + Halves(both[0], both[1], pixel % 2);
      }
      for (int64_t pixel = 0; pixel < Min(2 * kPairs, run.count - col); ++pixel)
        CompleteUnits<true>(p_, run, col + pixel, block_, 0, pixels[pixel]);
    }
  }

  const SheetProduct& p_;
  const int64_t block_;
  Words starts_[kBlockVectors];
  Words weights_[kMostTerms * kBlockVectors];
};

}  // namespace jb::JB_ISA
#endif
