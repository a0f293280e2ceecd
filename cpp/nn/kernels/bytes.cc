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
  uintptr_t next, next_end;  // What is left to prefetch of the next panel's weights.
  Words starts[kBlocks][kBlockVectors];
};

template <class Kind, int kUnits, int kBlocks>
[[gnu::noinline]] void MultiplyUnits(const ByteProduct& p, const ByteRun& run, Range units,
                                     BytePanel<kBlocks>& panel) {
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
      // A line for each term. Once all have been asked for, it stays the same.
      uintptr_t ahead = panel.next;
      const uintptr_t step = ahead < panel.next_end ? kLineBytes : 0;
      panel.next += step * p.terms_count;
      for (const ByteTerm *term = p.terms, *end = term + p.terms_count; term != end; ++term) {
        if constexpr (kVectorFloats > 4) Prefetch<kSecondLevel>(std::exchange(ahead, ahead + step));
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
              sum = Kind::template Add<is_signed.value>(sum, factor, vectors[v]);
            }
          }
        }
      }
    };
    std::is_same_v<Kind, SmallBytes> || p.signed_weights ? add_all(Constant<true>{})
                                                         : add_all(Constant<false>{});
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
    for (BytePanel<kBlocks> panel = {all.begin, 0, 0, {}}; panel.block < all.end;
         panel.block += kBlocks) {
      panel.next = Address(p.weights) + (panel.block + kBlocks * p.leads) * p.weights_plane;
      panel.next_end =
          panel.next + p.leads * Min(kBlocks, count - panel.block - kBlocks) * p.weights_plane;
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
  const int64_t step = p.target_step;
  Epilogue part = Moved(p.epilogue, blocks.begin * kLanes,
                        run.offset + blocks.begin * p.target_plane, run.offset / kLanes);
  float* held = run.held;
  for (int64_t block = blocks.begin; block < blocks.end; ++block, held += kRunPixels * kLanes) {
    const int64_t lanes = LanesOf(block, p.lanes);
    float* const target = Advanced(p.target, run.offset + block * p.target_plane, part.type);
    if (part.type == Number::kF32) {
      ApplyRest(part, {0, 0, run.count, lanes, step}, target);
    } else {
      // What is held adjoins, and the images of its post-ops may not.
      const int64_t count =
          step == kLanes || (IsInteger(part.type) && !HasRest(part)) ? run.count : 1;
      for (int64_t i = 0; i < run.count; i += count) {
        const auto finish = [&](const Epilogue& epilogue) {
          IsInteger(part.type) ? FinishPixels(epilogue, {0, 0, count, lanes}, held + i * kLanes)
                               : ApplyEpilogue(epilogue, lanes, count, held + i * kLanes,
                                               Number::kF32, Advanced(target, i * step, part.type));
        };
        i == 0 ? finish(part) : finish(Moved(part, 0, i * step, i * step / kLanes));
      }
      if (IsInteger(part.type))
        RoundPixels(part, lanes, run.count, held, reinterpret_cast<char*>(target), step);
    }
    Move(part, kLanes, p.target_plane, 0);
  }
}

void MultiplyPairedBytes(const ByteProduct& p) {
#if defined(__AVX2__)
  if (p.small_inputs) return MultiplyBlocks<SmallBytes>(p);
#endif
  MultiplyBlocks<PairedBytes>(p);
}

#if defined(__AVX2__)
void MultiplyQuadBytes(const ByteProduct& p) { MultiplyBlocks<QuadBytes>(p); }
#endif

}  // namespace jb::JB_ISA
