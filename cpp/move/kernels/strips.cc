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

template <Swizzle kSwizzle, int kSteps>
JB_INLINE void InsertPicks(const Strips& all, const Pick* pick, const Pick* end, int64_t row,
                    int64_t step, int64_t unrolled, Bytes<> (&out)[kSteps]) {
  for (; pick < end; ++pick) {
    const Walk& walk = all.walks[pick->source];
    const char* src = walk.origin + (pick->offset + row * walk.row_stride + step * walk.step_stride);
    const int64_t stride = unrolled * walk.step_stride;
    const Swizzler<kSwizzle> swizzler(Load(all.controls[pick->control].bytes));
    JB_UNROLL
    for (int i = 0; i < kSteps; ++i) out[i] = swizzler.Insert(out[i], src + i * stride);
  }
}

// Makes each vector kSteps times over, so that those share the set-up of its picks.
template <int kSteps>
JB_INLINE void GatherSteps(const Strips& all, const Strip& strip, const Row& row, int64_t step,
                           Prefetcher& prefetcher) {
  const int64_t unrolled = strip.unrolled, stride = unrolled * row.step_stride;
  const int64_t bytes = unrolled * strip.bytes;
  const Pick* pick = all.picks + strip.first_pick;
  const Gathered* const last = all.vectors + strip.vectors.end;
  for (const Gathered* vector = all.vectors + strip.vectors.begin; vector < last; ++vector) {
    prefetcher.Tile<kSteps * kVectorBytes>();
    Bytes<> out[kSteps] = {};
    const Pick* const end = pick + vector->picks;
    WithSwizzle(vector->swizzle, [&](auto swizzle) JB_INLINE_LAMBDA {
      InsertPicks<Swizzle(swizzle.value)>(all, pick, end, row.index, step, unrolled, out);
    });
    pick = end;
    char* dst = row.dst + step * row.step_stride + vector->offset;
    if (bytes >= kVectorBytes) {
      JB_UNROLL
      for (int i = 0; i < kSteps; ++i) Store(dst + i * stride, out[i]);
    } else {
      JB_UNROLL
      for (int i = 0; i < kSteps; ++i) StoreFirst(dst + i * stride, out[i], bytes);
    }
  }
}

// The last steps overlap those before.
JB_INLINE void GatherRow(const Strips& all, const Strip& strip, const Row& row,
                         Prefetcher& prefetcher) {
  constexpr int kMany = kGatheredSteps, kFew = kMany / 2;
  const int64_t steps = all.steps, one = strip.unrolled;
  int64_t step = 0;
  for (; steps >= kMany * one && steps - step > (kMany - 2) * one; step += kMany * one) {
    GatherSteps<kMany>(all, strip, row, Min(step, steps - kMany * one), prefetcher);
  }
  for (; steps >= kFew * one && steps - step > one; step += kFew * one) {
    GatherSteps<kFew>(all, strip, row, Min(step, steps - kFew * one), prefetcher);
  }
  for (; step < steps; step += one) {
    GatherSteps<1>(all, strip, row, Min(step, steps - one), prefetcher);
  }
}

JB_INLINE void TransferRow(const Strips& all, const Strip& strip, const Row& row, bool streaming,
                           Prefetcher& prefetcher) {
  const Transfer *const first = all.transfers + strip.transfers.begin,
                        *const last = all.transfers + strip.transfers.end;
  // A single transfer may go on from step to step.
  const bool one_run =
      last == first + 1 && row.step_stride == strip.bytes &&
      (first->source == kPadding || all.walks[first->source].step_stride == strip.bytes);
  const int64_t steps = one_run ? 1 : all.steps, length = one_run ? all.steps : 1;
  for (int64_t step = 0; step < steps; ++step) {
    char* dst = row.dst + step * row.step_stride;
    for (const Transfer* transfer = first; transfer < last; dst += transfer++->bytes) {
      const int64_t bytes = transfer->bytes * length;
      if (bytes < kPaceBytes) prefetcher.Written(bytes);
      if (transfer->source == kPadding) {
        ZeroRun(dst, bytes, streaming, prefetcher);
      } else {
        const Walk& walk = all.walks[transfer->source];
        const int64_t from = transfer->offset + row.index * walk.row_stride + step * walk.step_stride;
        CopyRun(dst, walk.origin + from, bytes, streaming, prefetcher);
      }
    }
  }
}

}  // namespace

SwizzleSupport SupportedSwizzles() { return kSwizzleSupport; }

void FillStrips(const Strips& given, Lookahead& lookahead) {
  const Strips all = given;
  alignas(kLineBytes) char stage[kStageBytes];
  Prefetcher prefetcher(lookahead);
  for (const Strip* next = all.strips; next < all.strips + all.count; ++next) {
    const Strip strip = *next;
    const Walk walk = all.walks[strip.target];
    const int64_t bytes = all.steps * strip.bytes;
    const bool short_runs = strip.transfers.size() > 1 || strip.unrolled;
    const bool staged = all.streaming && short_runs && walk.step_stride == strip.bytes &&
                        bytes >= kPaceBytes && bytes <= kStageBytes;
    for (int64_t index = 0; index < all.rows; ++index) {
      char* dst = walk.origin + strip.offset + index * walk.row_stride;
      const Row row = {index, staged ? stage : dst, walk.step_stride};
      if (kSwizzleSupport.vector_bytes && strip.unrolled) {
        GatherRow(all, strip, row, prefetcher);
      } else {
        TransferRow(all, strip, row, all.streaming && !staged, prefetcher);
      }
      if (staged) StreamRun(dst, stage, bytes);
    }
  }
}

}  // namespace jb::JB_ISA
