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

JB_INLINE const char* OriginOf(const Walk& walk, const Row& row, int64_t step) {
  return walk.origin + row.index * walk.row_stride + step * walk.step_stride;
}

// `count` vectors, for every `unrolled` steps from `step` on.
struct Vectors {
  int64_t step, count, unrolled;
  char* dst;
  int64_t dst_stride;
};

// Keeps a pass's controls in registers. Taking a pick twice changes nothing.
template <Swizzle kSwizzle, int kPicks, bool kAdds>
void RunPass(const Strips& all, const Row& row, const Pass& pass, const Vectors& vectors,
             Prefetcher& outer) {
  uintptr_t src[kPicks + 1];
  Swizzler<kSwizzle> swizzlers[kPicks + 1];
  JB_UNROLL
  for (int i = 0; i < kPicks; ++i) {
    const Pick& pick = all.picks[pass.first_pick + (kPicks <= 4 && !kAdds ? i : Min(i, pass.picks - 1))];
    src[i] = Opaque(Address(OriginOf(all.walks[pick.source], row, vectors.step)) + pick.offset);
    swizzlers[i].Take(Load(all.controls[pick.control].bytes));
  }
  const int64_t src_stride = pass.step_stride * vectors.unrolled, dst_stride = vectors.dst_stride;
  char* dst = vectors.dst;
  int64_t at = 0;
  const auto next = [&]() JB_INLINE_LAMBDA {
    Bytes<> out = kAdds ? Load(dst) : Bytes<>{};
    JB_UNROLL
    for (int i = 0; i < kPicks; ++i) {
      out = swizzlers[i].Insert(out, reinterpret_cast<const char*>(src[i] + at));
    }
    Store(dst, out);
    at = Opaque(at + src_stride);
    dst = Opaque(dst + dst_stride);
  };
  Prefetcher prefetcher = outer;
  int64_t left = vectors.count;
  for (; left >= 4; left -= 4) {
    if (!kAdds) prefetcher.Written(4 * kVectorBytes);
    next(), next(), next(), next();
  }
  if (!kAdds) prefetcher.Written(left * kVectorBytes);
  for (; left > 0; --left) next();
  outer = prefetcher;
}

using PassKernel = void(const Strips&, const Row&, const Pass&, const Vectors&, Prefetcher&);

template <Swizzle kSwizzle>
constexpr PassKernel* kPassKernels[2][kMostPicks + 1] = {
    {RunPass<kSwizzle, 0, false>, RunPass<kSwizzle, 1, false>, RunPass<kSwizzle, 2, false>,
     RunPass<kSwizzle, 3, false>, RunPass<kSwizzle, 4, false>, RunPass<kSwizzle, 6, false>,
     RunPass<kSwizzle, 6, false>, RunPass<kSwizzle, 8, false>, RunPass<kSwizzle, 8, false>},
    {nullptr, RunPass<kSwizzle, 2, true>, RunPass<kSwizzle, 2, true>, RunPass<kSwizzle, 4, true>,
     RunPass<kSwizzle, 4, true>, RunPass<kSwizzle, 8, true>, RunPass<kSwizzle, 8, true>,
     RunPass<kSwizzle, 8, true>, RunPass<kSwizzle, 8, true>}};

JB_INLINE void RunPasses(const Strips& all, const Strip& strip, const Row& row, Vectors vectors,
                         Prefetcher& prefetcher) {
  char* const dst = vectors.dst;
  for (int64_t i = strip.passes.begin; i < strip.passes.end; ++i) {
    const Pass& pass = all.passes[i];
    vectors.dst = dst + pass.offset;
    WithSwizzle(pass.swizzle, [&](auto swizzle) JB_INLINE_LAMBDA {
      kPassKernels<Swizzle(swizzle.value)>[pass.adds][pass.picks](all, row, pass, vectors, prefetcher);
    });
  }
}

// Takes so few steps at a time that each pass finds the lines of the one before in the cache.
void GatherRow(const Strips& all, const Strip& strip, const Row& row, Prefetcher& prefetcher) {
  const int64_t unrolled = strip.unrolled, bytes = unrolled * strip.bytes;
  const int64_t stride = unrolled * row.step_stride;
  for (int64_t step = 0; step < all.steps;) {
    step = Min(step, all.steps - unrolled);  // The last overlaps.
    const int64_t left = (all.steps - step) >> __builtin_ctzll(unrolled);
    char* dst = row.dst + step * row.step_stride;
    int64_t count = left < strip.together + strip.together / 2 ? left : strip.together;
    if (bytes >= kVectorBytes) {
      RunPasses(all, strip, row, {step, count, unrolled, dst, stride}, prefetcher);
    } else {
      Bytes<> whole[kLineBytes];
      count = Min(count, kLineBytes);
      RunPasses(all, strip, row,
                {step, count, unrolled, reinterpret_cast<char*>(whole), kVectorBytes}, prefetcher);
      for (int64_t i = 0; i < count; ++i) StoreFirst(dst + i * stride, whole[i], bytes);
    }
    step += count * unrolled;
  }
}

void TransferRow(const Strips& all, const Strip& strip, const Row& row, bool streaming,
                 Prefetcher& outer) {
  Prefetcher prefetcher = outer;
  const Transfer *const first = all.transfers + strip.transfers.begin,
                        *const last = all.transfers + strip.transfers.end;
  const int64_t steps = strip.one_run ? 1 : all.steps, length = strip.one_run ? all.steps : 1;
  for (int64_t step = 0; step < steps; ++step) {
    char* dst = row.dst + step * row.step_stride;
    for (const Transfer* transfer = first; transfer < last; dst += transfer++->bytes) {
      const auto [source, offset, own_bytes] = *transfer;
      const int64_t bytes = own_bytes * length;
      if (bytes < kPaceBytes) prefetcher.Written(bytes);
      if (source == kPadding && bytes >= kPaceBytes) {
        ZeroLongRun(dst, bytes, streaming, prefetcher);
      } else {
        CopyRun(dst, source == kPadding ? kZeros : OriginOf(all.walks[source], row, step) + offset, bytes, streaming, prefetcher);
      }
    }
  }
  outer = prefetcher;
}

void FillRow(const Strips& all, const Strip& strip, const Row& row, bool streaming,
             Prefetcher& prefetcher) {
  if constexpr (kSwizzleSupport.vector_bytes > 0) {
    if (strip.unrolled) return GatherRow(all, strip, row, prefetcher);
  }
  if (strip.transfers.size() > 1 || strip.one_run) {
    return TransferRow(all, strip, row, streaming, prefetcher);
  }
  const Transfer& only = all.transfers[strip.transfers.begin];
  const Walk* walk = only.source == kPadding ? nullptr : all.walks + only.source;
  CopierOf(strip.bytes)({row.dst, walk ? OriginOf(*walk, row, 0) + only.offset : nullptr, all.steps,
                         row.step_stride, walk ? walk->step_stride : 0, 1, 0, 0, strip.bytes, streaming},
                        prefetcher);
}

}  // namespace

SwizzleSupport SupportedSwizzles() { return kSwizzleSupport; }

void FillStrips(const Strips& all, Lookahead& lookahead) {
  alignas(kLineBytes) char stage[kStageBytes];
  Prefetcher prefetcher(lookahead);
  for (const Strip* strip = all.strips; strip < all.strips + all.count; ++strip) {
    const Walk& walk = all.walks[strip->target];
    const int64_t bytes = all.steps * strip->bytes;
    // Long runs stream by themselves.
    const bool staged = all.streaming && !strip->one_run && walk.step_stride == strip->bytes &&
                        strip->bytes < strip->transfers.size() * kPaceBytes &&
                        bytes >= kPaceBytes && bytes <= kStageBytes;
    for (int64_t index = 0; index < all.rows; ++index) {
      char* dst = walk.origin + strip->offset + index * walk.row_stride;
      FillRow(all, *strip, {index, staged ? stage : dst, walk.step_stride},
              all.streaming && !staged, prefetcher);
      if (staged) StreamRun(dst, stage, bytes);
    }
  }
}

}  // namespace jb::JB_ISA
