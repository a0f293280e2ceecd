// The microkernels on sheets. Each term is four bytes of inputs, with as many of weights.
#include "nn/kernels/octets.h"
#include "nn/kernels/panels.h"
#include "nn/kernels/sheets.h"

namespace jb::JB_ISA {
namespace {

// A tile has whole blocks and whole units.
constexpr int kPanelBlocks = kBlockVectors == 1 ? 3 : 1;
constexpr int TileUnits(int blocks) {
  return Min((kRegisters - 2 - blocks * kBlockVectors) / blocks / kUnitVectors,
             kUnitPixels > 1 ? 4 : 6);
}

template <int kBlocks>
struct SheetPanel {
  int64_t block;
  // Addresses that are yet to be prefetched: the next panel's weights, or else the next product's.
  Range upcoming;
  Words starts[kBlocks][kBlockVectors];
};

// A tile of one vector's width would load a factor for each multiplication. So the three taps of a
// row share theirs.
template <class Kind, bool kSigned, int kPixels>
JB_INLINE void AddRowsOfTaps(const SheetProduct& p, const char* source, const char* weights,
                             Words (&sums)[kPixels]) {
  const int64_t count = p.tap_terms;
  for (const SheetTerm *row = p.terms, *end = row + p.terms_count; row != end; row += 3 * count) {
    for (const SheetTerm* term = row; term != row + count; ++term) {
      const char* const inputs = Opaque(source + term->source);
      Words taps[3];
      JB_UNROLL
      for (int k = 0; k < 3; ++k) taps[k] = Words(Load(weights + term[k * count].weights));
      JB_UNROLL
      for (int i = 0; i < kPixels + 2; ++i) {
        const auto factor = Kind::Factor(inputs + i * kLanes);
        JB_UNROLL
        for (int k = 0; k < 3; ++k) {
          if (Within(i - k, kPixels))
            sums[i - k] = Kind::template Add<kSigned>(sums[i - k], factor, taps[k]);
        }
      }
    }
  }
}

// With NEON, one load brings the factors of a cell's four terms.
template <class Kind, bool kSigned, int kVectors>
JB_INLINE void AddCells(const SheetProduct& p, const char* source, const char* weights,
                        Words (&sums)[kVectors]) {
  for (const SheetTerm *term = p.terms, *end = term + p.terms_count; term != end; term += 4) {
    const char *const inputs = Opaque(source + term->source), *const rows =
                                                                  Opaque(weights + term->weights);
    ForLaneTerms<kVectors / kBlockVectors, kBlockVectors>(
        JB_AT(i, inputs + i * kLanes),
        [&](int k, int v) JB_INLINE_LAMBDA { return rows + k * kLineBytes + v * kVectorBytes; },
        [&](auto k, int i, int v, auto factors, auto vector) JB_INLINE_LAMBDA {
          Words& sum = sums[i * kBlockVectors + v];
          sum = Kind::template AddByLane<kSigned, k.value>(sum, Words(factors), Words(vector));
        });
  }
}

template <class Kind, int kUnits, int kBlocks>
[[gnu::noinline]] void MultiplyUnits(const SheetProduct& p, const SheetRun& run, Range units,
                                     SheetPanel<kBlocks>& panel) {
  constexpr int kPixels = kUnits * kUnitPixels, kVectors = kUnits * kUnitVectors;
  for (int64_t col = units.begin * kUnitPixels; col < units.end * kUnitPixels; col += kPixels) {
    const auto prefetch = [&](const float* image, Number type) JB_INLINE_LAMBDA {
      image = Advanced(image, run.offset + panel.block * p.target_plane + col * kLanes, type);
      JB_UNROLL
      for (int b = 0; b < kBlocks; ++b, image = Opaque(Advanced(image, p.target_plane, type))) {
        JB_UNROLL
        for (int i = 0; i < kPixels; i += 4 / WidthOf(type))
          Prefetch(Advanced(image, i * kLanes, type), 0);
      }
    };
    // Working out the addresses of pixels that do not adjoin would cost more than it gains.
    if (p.target_step == kLanes) {
      const float* const residual = p.epilogue.residual;
      if (kBlockVectors == 1 && p.way == SheetProduct::kHalved) {
        prefetch(p.target, Number::kBf16);
        if (residual) prefetch(residual, Number::kBf16);
      } else {
        if (p.way == SheetProduct::kStored && residual != p.target)
          prefetch(p.target, Number::kF32);
        if (residual && WidthOf(p.epilogue.type) != 2) prefetch(residual, Number::kF32);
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
      if constexpr (kBlocks * kBlockVectors * Kind::kHalves == 1) {
        if (p.tap_terms)
          return AddRowsOfTaps<Kind, is_signed.value>(p, source, weights[0], sums[0]);
      }
#if defined(__aarch64__)
      if constexpr (std::is_base_of_v<DotBytes, Kind>) {
        if (p.has_whole_cells)
          return AddCells<Kind, is_signed.value>(p, source, weights[0], sums[0]);
      }
#endif
      const int64_t odd = p.odd_bytes, step = panel.upcoming.size() > 0 ? kLineBytes : 0;
      [[maybe_unused]] uintptr_t upcoming = step ? panel.upcoming.begin : Address(source);
      panel.upcoming.begin += step * p.terms_count;
      for (const SheetTerm *term = p.terms, *end = term + p.terms_count; term != end; ++term) {
        // Narrower tiles read slowly enough for the hardware's prefetcher.
        if constexpr (kBlockVectors == 1) Prefetch<kSecondLevel>(upcoming), upcoming += step;
        uintptr_t at = term->weights;
        JB_UNROLL
        for (int half = 0; half < Kind::kHalves; ++half) {
          const char* const inputs = Opaque(source + half * odd + term->source);
          at = Opaque(at);  // There is no register to keep the weights in for the next half.
          Words vectors[kBlocks * kBlockVectors];
          JB_UNROLL
          for (int v = 0; v < kBlocks * kBlockVectors; ++v) {
            const auto bytes =
                Load(weights[v / kBlockVectors] + at + v % kBlockVectors * kVectorBytes);
            vectors[v] = Kind::template Half<is_signed.value>(Words(bytes), half);
          }
          JB_UNROLL
          for (int i = 0; i < kPixels; ++i) {
            const auto factor = Kind::Factor(inputs + i * kLanes);
            JB_UNROLL
            for (int v = 0; v < kBlocks * kBlockVectors; ++v) {
              Words& sum = sums[v / kBlockVectors][i * kBlockVectors + v % kBlockVectors];
              sum = Kind::template Add<is_signed.value>(sum, factor, vectors[v]);
            }
          }
        }
      }
    };
    !Kind::kTakesUnsigned || p.signed_weights ? add_all(Constant<true>{})
                                              : add_all(Constant<false>{});
    JB_UNROLL
    for (int b = 0; b < kBlocks; ++b)
      CompleteUnits<Kind::kOfIntegers>(*Opaque(&p), run, col, panel.block + b, b, sums[b]);
  }
}

template <class Kind>
void MultiplyBlocks(const SheetProduct& p) {
  const int64_t count = Blocks(p.lanes);
  ForPieces<kPanelBlocks>(count, CeilDiv(count, kPanelBlocks), [&](Range all, auto blocks) {
    constexpr int kBlocks = decltype(blocks)::value, kUnits = TileUnits(kBlocks);
    for (SheetPanel<kBlocks> panel = {all.begin, {}, {}}; panel.block < all.end;
         panel.block += kBlocks) {
      const auto weights_from = [&](int64_t block) -> int64_t {
        return Address(p.weights) + Min(block, count) * p.weights_plane;
      };
      panel.upcoming = {weights_from(panel.block + kBlocks),
                        weights_from(panel.block + 2 * kBlocks)};
      if (panel.upcoming.size() == 0) panel.upcoming = p.upcoming;
      for (int b = 0; b < kBlocks; ++b) {
        p.signed_weights ? StartSums<Kind, true>(p, panel.block + b, panel.starts[b])
                         : StartSums<Kind, false>(p, panel.block + b, panel.starts[b]);
      }
      ForRuns<kBlocks>(p, {panel.block, panel.block + kBlocks}, [&](const SheetRun& run) {
        const int64_t units = CeilDiv(run.count, kUnitPixels);
        ForPieces<kUnits>(units, CeilDiv(units, kUnits), [&](Range some, auto tile) {
          MultiplyUnits<Kind, decltype(tile)::value>(p, run, some, panel);
        });
      });
    }
  });
}

}  // namespace

void FinishRun(const SheetProduct& p, const SheetRun& run, Range blocks) {
  const int64_t step = p.target_step;
  float* held = run.held;
  for (int64_t block = blocks.begin; block < blocks.end; ++block, held += kRunPixels * kLanes) {
    const int64_t lanes = LanesOf(block, p.lanes), at = run.offset + block * p.target_plane;
    const Epilogue part = Moved(p.epilogue, block * kLanes, at, run.offset / kLanes);
    float* const target = Advanced(p.target, at, part.type);
    if (p.way == SheetProduct::kStored) {
      ApplyRest(part, {0, 0, run.count, lanes, step}, target);
      continue;
    }
    // What is held adjoins, and the images of its post-ops may not.
    const int64_t count =
        step == kLanes || (IsInteger(part.type) && !HasRest(part)) ? run.count : 1;
    for (int64_t i = 0; i < run.count; i += count) {
      const auto finish = [&](const Epilogue& epilogue) {
        WidthOf(part.type) != 2
            ? FinishPixels(epilogue, {0, 0, count, lanes}, held + i * kLanes)
            : ApplyEpilogue(epilogue, lanes, count, held + i * kLanes, Number::kF32,
                            Advanced(target, i * step, part.type));
      };
      i == 0 ? finish(part) : finish(Moved(part, 0, i * step, i * step / kLanes));
    }
    if (IsInteger(part.type))
      RoundPixels(part, lanes, run.count, held, reinterpret_cast<char*>(target), step);
    for (int64_t i = 0; part.type == Number::kF32 && i < run.count; ++i)
      __builtin_memcpy(target + i * step, held + i * kLanes, kLineBytes);
  }
}

#if defined(__AVX512F__) || defined(__aarch64__)
void MultiplyPairSheets(const SheetProduct& p) { MultiplyBlocks<Bf16Pairs>(p); }
#endif

void MultiplyInt16Sheets(const SheetProduct& p) { MultiplyBlocks<Int16Pairs>(p); }

void MultiplyPairedBytes(const SheetProduct& p) {
#if defined(__AVX2__)
  if (p.small_inputs) return MultiplyBlocks<SmallBytes>(p);
#endif
  MultiplyBlocks<PairedBytes>(p);
}

#if defined(__AVX2__)
void MultiplyQuadBytes(const SheetProduct& p) { MultiplyBlocks<QuadBytes>(p); }

void MultiplyDotInt16Sheets(const SheetProduct& p) { MultiplyBlocks<DotInt16Pairs>(p); }
#elif defined(__aarch64__)
void MultiplyQuadBytes(const SheetProduct& p) { MultiplyBlocks<DotBytes>(p); }

void MultiplyOctetBytes(const SheetProduct& p) {
  if (!Octets::Suit(p)) return MultiplyQuadBytes(p);
  for (int64_t block = 0; block < Blocks(p.lanes); ++block) {
    const Octets octets(p, block);
    ForRuns<1>(p, {block, block + 1}, [&](const SheetRun& run) { octets.Multiply(run); });
  }
}
#endif

}  // namespace jb::JB_ISA
