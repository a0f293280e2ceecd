// Fills a table's strips in the order of their addresses, run by run or vector by vector.
#include "move/kernels/runs.h"
#include "simd/swizzle.h"

namespace jb::JB_ISA {
namespace {

// Where one row of a strip is written: in its target, or in the stage.
struct Row {
  int64_t index;
  char* dst;
  int64_t step_stride;
};

// Calls visit(i, first + i * stride) for i < kSteps, with addresses that need few registers.
template <int kSteps, class T, class Visit>
JB_INLINE void ForEachStep(T* first, int64_t stride, int64_t triple, const Visit& visit) {
  JB_UNROLL
  for (int i = 0; i < kSteps; ++i) {
    if (i % 4 == 0) first = Opaque(i ? first + 4 * stride : first);
    visit(i, first + (i % 4 == 3 ? triple : i % 4 * stride));
  }
}

// Makes each vector kSteps times over, so that those share the set-up of its picks.
template <int kSteps, bool kOneSource>
JB_INLINE void GatherSteps(const Strips& all, const Strip& strip, const Row& row, int64_t step,
                           Prefetcher& prefetcher) {
  const int64_t unrolled = strip.unrolled, bytes = unrolled * strip.bytes;
  const char* origin;
  int64_t stride, triple;
  const auto turn_to = [&](int source) JB_INLINE_LAMBDA {
    const Walk& walk = all.walks[source];
    origin = walk.origin + row.index * walk.row_stride + step * walk.step_stride;
    stride = Opaque(unrolled * walk.step_stride);
    triple = Opaque(3 * stride);
  };
  if constexpr (kOneSource) turn_to(strip.only_source);
  const Pick* pick = all.picks + strip.first_pick;
  const Gathered* const last = all.vectors + strip.vectors.end;
  for (const Gathered* vector = all.vectors + strip.vectors.begin; vector < last; ++vector) {
    prefetcher.Written(kSteps * kVectorBytes);
    Bytes<> out[kSteps];
    const Pick* const end = pick + vector->picks;
    WithSwizzle(vector->swizzle, [&](auto swizzle) JB_INLINE_LAMBDA {
      const auto insert = [&](bool first) JB_INLINE_LAMBDA {
        if constexpr (!kOneSource) turn_to(pick->source);
        const Swizzler<Swizzle(swizzle.value)> swizzler(Load(all.controls[pick->control].bytes));
        ForEachStep<kSteps>(origin + pick++->offset, stride, triple,
                            [&](int i, const char* src) JB_INLINE_LAMBDA {
                              out[i] = swizzler.Insert(first ? Bytes<>{} : out[i], src);
                            });
      };
      if (pick == end) {
        JB_UNROLL
        for (Bytes<>& zeros : out) zeros = Bytes<>{};
        return;
      }
      for (insert(true); pick < end;) insert(false);
    });
    const int64_t apart = Opaque(unrolled * row.step_stride);
    char* dst = row.dst + step * row.step_stride + vector->offset;
    if (__builtin_expect(bytes >= kVectorBytes, 1)) {
      ForEachStep<kSteps>(dst, apart, Opaque(3 * apart),
                          [&](int i, char* to) JB_INLINE_LAMBDA { Store(to, out[i]); });
    } else {
      JB_UNROLL
      for (int i = 0; i < kSteps; ++i) StoreFirst(dst + i * apart, out[i], bytes);
    }
  }
}

// The last steps overlap those before.
template <bool kOneSource>
[[gnu::noinline]] void GatherRow(const Strips& all, const Strip& strip, const Row& row,
                                 Prefetcher& outer) {
  constexpr int kMany = kGatheredSteps, kFew = kMany / 2;
  Prefetcher prefetcher = outer;
  const int64_t steps = all.steps, one = strip.unrolled;
  int64_t step = 0;
  for (; steps >= kMany * one && steps - step > (kMany - 3) * one; step += kMany * one) {
    GatherSteps<kMany, kOneSource>(all, strip, row, Min(step, steps - kMany * one), prefetcher);
  }
  for (; steps >= kFew * one && steps - step > one; step += kFew * one) {
    GatherSteps<kFew, kOneSource>(all, strip, row, Min(step, steps - kFew * one), prefetcher);
  }
  for (; step < steps; step += one) {
    GatherSteps<1, kOneSource>(all, strip, row, Min(step, steps - one), prefetcher);
  }
  outer = prefetcher;
}

[[gnu::noinline]] void TransferRow(const Strips& all, const Strip& strip, const Row& row,
                                   bool streaming, Prefetcher& outer) {
  Prefetcher prefetcher = outer;
  const Transfer *const first = all.transfers + strip.transfers.begin,
                        *const last = all.transfers + strip.transfers.end;
  const auto source_of = [&](const Transfer& transfer, int64_t step) JB_INLINE_LAMBDA {
    const Walk& walk = all.walks[transfer.source];
    return walk.origin + (transfer.offset + row.index * walk.row_stride + step * walk.step_stride);
  };
  const bool single = last == first + 1, zeros = first->source == kPadding;
  const int64_t src_stride = zeros ? 0 : all.walks[first->source].step_stride;
  // A single transfer may go on from step to step.
  const bool one_run = single && row.step_stride == strip.bytes && (zeros || src_stride == strip.bytes);
  if (single && !one_run && strip.bytes < kPaceBytes) {
    WithShortCopier(strip.bytes, [&](const auto& copy) JB_INLINE_LAMBDA {
      CopyShortRuns(row.dst, Address(zeros ? kZeros : source_of(*first, 0)), all.steps,
                    row.step_stride, src_stride, strip.bytes, prefetcher, copy);
    });
  } else {
    const int64_t steps = one_run ? 1 : all.steps, length = one_run ? all.steps : 1;
    for (int64_t step = 0; step < steps; ++step) {
      char* dst = row.dst + step * row.step_stride;
      for (const Transfer* transfer = first; transfer < last; dst += transfer++->bytes) {
        const int64_t bytes = transfer->bytes * length;
        if (bytes < kPaceBytes) prefetcher.Written(bytes);
        if (transfer->source == kPadding) {
          ZeroRun(dst, bytes, streaming, prefetcher);
        } else {
          CopyRun(dst, source_of(*transfer, step), bytes, streaming, prefetcher);
        }
      }
    }
  }
  outer = prefetcher;
}

}  // namespace

SwizzleSupport SupportedSwizzles() { return kSwizzleSupport; }

void FillStrips(const Strips& all, Lookahead& lookahead) {
  alignas(kLineBytes) char stage[kStageBytes];
  Prefetcher prefetcher(lookahead);
  for (const Strip* next = all.strips; next < all.strips + all.count; ++next) {
    const Strip& strip = *next;
    const Walk walk = all.walks[strip.target];
    const int64_t bytes = all.steps * strip.bytes;
    const int source = all.transfers[strip.transfers.begin].source;
    const bool short_runs = strip.transfers.size() > 1 ||
                            (source != kPadding && all.walks[source].step_stride != strip.bytes && strip.bytes < kPaceBytes);
    const bool staged = all.streaming && short_runs && walk.step_stride == strip.bytes &&
                        bytes >= kPaceBytes && bytes <= kStageBytes;
    for (int64_t index = 0; index < all.rows; ++index) {
      char* dst = walk.origin + strip.offset + index * walk.row_stride;
      const Row row = {index, staged ? stage : dst, walk.step_stride};
      if (kSwizzleSupport.vector_bytes && strip.unrolled) {
        (strip.only_source == kPadding ? GatherRow<false> : GatherRow<true>)(all, strip, row, prefetcher);
      } else {
        TransferRow(all, strip, row, all.streaming && !staged, prefetcher);
      }
      if (staged) StreamRun(dst, stage, bytes);
    }
  }
}

}  // namespace jb::JB_ISA
