// The integer microkernels. Each term is four inputs, and each weight four bytes to match.
#include "nn/kernels/bytes.h"

#include "nn/kernels/panels.h"

namespace jb::JB_ISA {
namespace {

// A tile has whole blocks and whole units.
constexpr int kPanelBlocks = kBlockVectors == 1 ? 3 : 1;
constexpr int TileUnits(int blocks) {
  return Min((kRegisters - 2 - blocks * kBlockVectors) / blocks / kUnitVectors, 4);
}

template <int kBlocks>
struct BytePanel {
  int64_t block;
  Words starts[kBlocks][kBlockVectors];
};

template <class Kind, int kUnits, int kBlocks>
[[gnu::noinline]] void MultiplyUnits(const ByteProduct& p, const ByteRun& run, Range units,
                                     const BytePanel<kBlocks>& panel) {
  constexpr int kPixels = kUnits * kUnitPixels, kVectors = kUnits * kUnitVectors;
  for (int64_t col = units.begin * kUnitPixels; col < units.end * kUnitPixels; col += kPixels) {
    if (p.way == ByteProduct::kStored) {
      JB_UNROLL
      for (int b = 0; b < kBlocks; ++b) {
        const int64_t first = run.offset + (panel.block + b) * p.target_plane + col * p.target_step;
        const float* const residual = p.epilogue.residual;
        JB_UNROLL
        for (int i = 0; i < kPixels; ++i) {
          Prefetch(p.target, first + (kPixels + i) * p.target_step);
          if (residual) Prefetch(residual, first + (kPixels + i) * p.target_step);
        }
      }
    }
    Words sums[kBlocks][kVectors];
    JB_UNROLL
    for (int k = 0; k < kBlocks * kVectors; ++k)
      sums[k / kVectors][k % kVectors] = panel.starts[k / kVectors][k % kBlockVectors];
    const auto add_all = [&](auto is_signed) JB_INLINE_LAMBDA {
      const char *const source = run.source + col * kLanes, *weights[kBlocks];
      JB_UNROLL
      for (int b = 0; b < kBlocks; ++b)
        weights[b] = Opaque(p.weights + (panel.block + b) * p.weights_plane);
      const int64_t odd = p.odd_bytes;
      for (const ByteTerm *term = p.terms, *end = term + p.terms_count; term != end; ++term) {
        JB_UNROLL
        for (int half = 0; half < Kind::kHalves; ++half) {
          const char* const inputs = Opaque(source + half * odd + term->source);
          const uintptr_t at = Opaque<uintptr_t>(term->weights);
          Words vectors[kBlocks * kBlockVectors];
          JB_UNROLL
          for (int v = 0; v < kBlocks * kBlockVectors; ++v) {
            const auto bytes =
                Load(weights[v / kBlockVectors] + at + v % kBlockVectors * kVectorBytes);
            vectors[v] = Kind::template Half<is_signed.value>(Words(bytes), half);
          }
          JB_UNROLL
          for (int i = 0; i < kPixels; ++i) {
            const Words factor = SplatWord(inputs + i * kLanes);
            JB_UNROLL
            for (int v = 0; v < kBlocks * kBlockVectors; ++v) {
              Words& sum = sums[v / kBlockVectors][i * kBlockVectors + v % kBlockVectors];
              Kind::template Add<is_signed.value>(sum, factor, vectors[v]);
            }
          }
        }
      }
    };
    p.signed_weights ? add_all(Constant<true>{}) : add_all(Constant<false>{});
    JB_UNROLL
    for (int b = 0; b < kBlocks; ++b)
      CompleteBytes(*Opaque(&p), run, col, panel.block + b, b, sums[b]);
  }
}

template <class Kind>
void MultiplyBlocks(const ByteProduct& p) {
  const int64_t count = Blocks(p.lanes);
  ForPieces<kPanelBlocks>(count, CeilDiv(count, kPanelBlocks), [&](Range all, auto blocks) {
    constexpr int kBlocks = decltype(blocks)::value, kUnits = TileUnits(kBlocks);
    for (BytePanel<kBlocks> panel = {all.begin, {}}; panel.block < all.end;
         panel.block += kBlocks) {
      for (int b = 0; b < kBlocks; ++b) {
        p.signed_weights ? StartSums<Kind, true>(p, panel.block + b, panel.starts[b])
                         : StartSums<Kind, false>(p, panel.block + b, panel.starts[b]);
      }
      ForByteRuns<kBlocks>(p, {panel.block, panel.block + kBlocks}, [&](const ByteRun& run) {
        const int64_t units = CeilDiv(run.count, kUnitPixels), whole = units / kUnits * kUnits;
        if (whole > 0) MultiplyUnits<Kind, kUnits>(p, run, {0, whole}, panel);
        if (whole == units) return;
        WithConstant<kUnits - 1>(units - whole, [&](auto rest) {
          MultiplyUnits<Kind, decltype(rest)::value>(p, run, {whole, units}, panel);
        });
      });
    }
  });
}

}  // namespace

void FinishBytes(const ByteProduct& p, const ByteRun& run, Range blocks) {
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    const int64_t lanes = LanesOf(block, p.lanes), step = p.target_step;
    const float* const held = run.held + (block - blocks.begin) * kRunPixels * kLanes;
    // Only adjacent pixels are rounded together.
    const int64_t count = p.way == ByteProduct::kHeld && step != kLanes ? 1 : run.count;
    for (int64_t i = 0; i < run.count; i += count) {
      const int64_t in_plane = run.offset + i * step, at = in_plane + block * p.target_plane;
      const Epilogue part = Moved(p.epilogue, block * kLanes, at, in_plane / kLanes);
      float* const target = Advanced(p.target, at, part.type);
      p.way == ByteProduct::kHeld
          ? ApplyEpilogue(part, lanes, count, held + i * kLanes, Number::kF32, target)
          : ApplyRest(part, {0, 0, count, lanes, step}, target);
    }
  }
}

void MultiplyPairedBytes(const ByteProduct& p) { MultiplyBlocks<PairedBytes>(p); }

#if defined(__AVX2__)
void MultiplyQuadBytes(const ByteProduct& p) { MultiplyBlocks<QuadBytes>(p); }
#endif

}  // namespace jb::JB_ISA
