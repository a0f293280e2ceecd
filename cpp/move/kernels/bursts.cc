// Fills a table's bursts in the order of their addresses, run by run or vector by vector.
#include <utility>

#include "move/kernels/runs.h"
#include "simd/swizzle.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

struct Start {
  JB_INLINE uintptr_t Of(int part) const {
    return Address(walks[part].origin) + row * walks[part].row_stride +
           step * walks[part].step_stride;
  }

  const Team* team;
  const Walk* walks;
  int64_t row, step;
};

// Some rows and steps of an item.
struct Portion : Start {
  JB_INLINE char* At(const Place& place) const {
    return (place.part == kScratchPart ? scratch : reinterpret_cast<char*>(Of(place.part))) +
           place.offset;
  }

  // Where a stream starts. Past the team's own come those of the next portion.
  JB_INLINE uintptr_t StreamAt(const Bursts& all, Range Team::* side, int64_t index) const {
    const Start* start = this;
    if (const int64_t count = (team->*side).end - (team->*side).begin; index >= count)
      start = &next, index -= count;
    const Range streams = start->team->*side;
    if (index >= streams.end - streams.begin) return Address(scratch);
    const Stream& stream = all.streams[streams.begin + index];
    return start->Of(stream.part) + stream.offset;
  }

  JB_INLINE int64_t TargetLead(const Bursts& all, const Pass& pass) const {
    if (!all.prefetches || pass.first_target < 0) return 0;
    return StreamAt(all, &Team::targets, pass.first_target) - Address(At(pass.to));
  }

  int64_t rows, steps;
  char* scratch;
  Start next;
};

// Runs kPasses passes that adjoin as one, with their controls in registers.
template <Swizzle kSwizzle, int kPicks, bool kAdds, int kPasses>
JB_INLINE void RunTogether(const Bursts& all, const Pass* pass, const Portion& portion) {
  constexpr int kUnrolled = kPicks > 2 ? 1 : 2 / kPasses;
  uintptr_t src[kPasses][kPicks + 1];
  Swizzler<kSwizzle, kPicks> swizzlers[kPasses];
  JB_UNROLL
  for (int index = 0; index < kPasses; ++index) {
    const Pick* const picks = all.picks + pass[index].first_pick;
    JB_UNROLL
    for (int i = 0; i < kPicks; ++i)
      src[index][i] = Opaque(Address(all.walks[picks[i].source].origin) + picks[i].offset);
    swizzlers[index].Take(
        [&](int i) JB_INLINE_LAMBDA { return Load(all.controls[picks[i].control].bytes); });
  }
  const int64_t unrolled = pass->unrolled, count = portion.steps >> __builtin_ctzll(unrolled);
  const int64_t overlap = -portion.steps & (unrolled - 1);
  const int64_t src_stride = pass->step_stride * unrolled;
  const int64_t dst_stride = pass->to.step_stride * unrolled;
  char* const start = portion.At(pass->to);
  const bool prefetches = all.prefetches && !kAdds;
  const int64_t first = portion.row * pass->row_stride + portion.step * pass->step_stride;
  const uintptr_t upcoming =
      prefetches ? portion.StreamAt(all, &Team::sources, pass->first_source) - first : 0;
  const int64_t lead = portion.TargetLead(all, *pass);
  for (int64_t row = 0; row < portion.rows; ++row) {
    int64_t at = first + row * pass->row_stride;
    char* dst = start + row * pass->to.row_stride;
    const auto next = [&]() JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int index = 0; index < kPasses; ++index) {
        const Bytes<> out =
            swizzlers[index]([&](int i) JB_INLINE_LAMBDA { return src[index][i] + at; });
        Store(dst + index * kVectorBytes, kAdds ? out | Load(dst) : out);
      }
      at = Opaque(at + src_stride);
      dst = Opaque(dst + dst_stride);
    };
    int64_t left = count;
    for (; prefetches && left > 0; --left) Prefetch(upcoming + at), Prefetch(dst, lead), next();
    for (; left >= kUnrolled; left -= kUnrolled) {
      JB_UNROLL
      for (int i = 0; i < kUnrolled; ++i) next();
    }
    if (kUnrolled > 1 && left) next();
    if (!overlap) continue;
    at -= overlap * pass->step_stride, dst -= overlap * pass->to.step_stride;
    next();
  }
}

// Runs passes for as long as they have this kind. Two that adjoin write more of a line at once.
template <Swizzle kSwizzle, int kPicks, bool kAdds>
const Pass* RunPasses(const Bursts& all, const Pass* pass, const Pass* end,
                      const Portion& portion) {
  const int kind = pass->kind;
  do {
    if constexpr (kVectorBytes < kLineBytes && 2 * kPicks <= kMostPicks && !kAdds) {
      const Pass& next = pass[pass + 1 < end];
      if (next.to.offset == pass->to.offset + kVectorBytes && next.kind == kind &&
          next.to.part == pass->to.part && next.to.step_stride == pass->to.step_stride &&
          next.step_stride == pass->step_stride && next.row_stride == pass->row_stride) {
        RunTogether<kSwizzle, kPicks, kAdds, 2>(all, pass++, portion);
        continue;
      }
    }
    RunTogether<kSwizzle, kPicks, kAdds, 1>(all, pass, portion);
  } while (++pass < end && pass->kind == kind);
  return pass;
}

// Runs the pass of one tile, whose vectors have kRounds picks each.
template <Swizzle kSwizzle, int kCount, int kWidth, int kRounds>
[[gnu::noinline]] void RunRounds(const Bursts& all, const Pass& pass, const Portion& portion) {
  Swizzler<kSwizzle, kRounds> swizzlers[kCount];
  uintptr_t src[kCount][kRounds];
  int64_t offsets[kCount];
  uintptr_t upcoming[kCount];
  const int64_t start = portion.row * pass.row_stride + portion.step * pass.step_stride;
  for (int v = 0; v < kCount; ++v) {
    const Pick* const picks = all.picks + pass.first_pick + v * kRounds;
    for (int i = 0; i < kRounds; ++i)
      src[v][i] = Address(all.walks[picks[i].source].origin) + picks[i].offset;
    swizzlers[v].Take([&](int i)
                          JB_INLINE_LAMBDA { return Load(all.controls[picks[i].control].bytes); });
    offsets[v] = all.picks[pass.first_pick + kCount * kRounds + v].offset;
    if (all.prefetches)
      upcoming[v] = portion.StreamAt(all, &Team::sources, pass.first_source + v) - start;
  }
  const int64_t lead = portion.TargetLead(all, pass);
  const int64_t unrolled = pass.unrolled, last = portion.steps - unrolled;
  const int64_t src_stride = pass.step_stride, dst_stride = pass.to.step_stride;
  for (int64_t row = 0; row < portion.rows; ++row) {
    const int64_t first = start + row * pass.row_stride;
    const int64_t phase = first & (kLineBytes - kVectorBytes);
    char* const line = portion.At(pass.to) + row * pass.to.row_stride;
    for (int64_t step = 0;; step = Min(step + unrolled, last)) {
      const int64_t at = Opaque(first + step * src_stride);
      Bytes<> v[kCount];
      JB_UNROLL
      for (int k = 0; k < kCount; ++k)
        v[k] = swizzlers[k]([&](int i) JB_INLINE_LAMBDA { return src[k][i] + at; });
      Transpose<kWidth, kGranuleBytes, kCount>(v);
      char* const dst = Opaque(line + step * dst_stride);
      if (all.prefetches && (at & (kLineBytes - kVectorBytes)) == phase) {
        JB_UNROLL
        for (int i = 0; i < kCount; ++i)
          Prefetch(upcoming[i] + at), Prefetch(dst + offsets[i], lead);
      }
      JB_UNROLL
      for (int i = 0; i < kCount; ++i) Store(dst + offsets[i], v[i]);
      if (step == last) break;
    }
  }
}

template <Swizzle kSwizzle, int kCount, int kWidth>
const Pass* RunTile(const Bursts& all, const Pass* pass, const Pass*, const Portion& portion) {
  WithConstant<kMostTileRounds>(pass->picks / kCount, [&](auto rounds) {
    RunRounds<kSwizzle, kCount, kWidth, rounds.value>(all, *pass, portion);
  });
  return pass + 1;
}

template <int kKind>
constexpr auto KernelOfKind() {
  constexpr auto kSwizzle = Swizzle(kKind / kPassShapeCount);
  constexpr PassShape kShape = kPassShapes[kKind % kPassShapeCount];
  if constexpr (kShape.tile_width) {
    return RunTile<kSwizzle, kShape.picks, kShape.tile_width>;
  } else {
    return RunPasses<kSwizzle, kShape.picks, kShape.adds>;
  }
}

template <int... kKind>
JB_INLINE auto KernelOf(int kind, std::integer_sequence<int, kKind...>) {
  static constexpr decltype(KernelOfKind<0>()) kKernels[] = {KernelOfKind<kKind>()...};
  return kKernels[kind];
}

void Fill(const Bursts& all, const Pass& pass, const Portion& portion) {
  const auto& [to, from, bytes, transfers, one_run, streaming] = all.fillings[pass.first_pick];
  char* const start = portion.At(to);
  Lead lead = {0, portion.TargetLead(all, pass)};
  if (all.prefetches && from.part >= 0)
    lead.src = portion.StreamAt(all, &Team::sources, pass.first_source) - Address(portion.At(from));
  if (transfers.end - transfers.begin <= 1) {
    Runs runs = {start,
                 from.part == kPadding ? nullptr : portion.At(from),
                 portion.steps,
                 to.step_stride,
                 from.step_stride,
                 portion.rows,
                 to.row_stride,
                 from.row_stride,
                 bytes,
                 streaming,
                 lead};
    if (one_run) runs.bytes *= runs.count, runs.count = 1;
    return CopierOf(runs.bytes)(runs);
  }
  const Transfer *const first = all.transfers + transfers.begin, *const last =
                                                                     all.transfers + transfers.end;
  for (int64_t row = 0; row < portion.rows; ++row) {
    for (int64_t step = 0; step < portion.steps; ++step) {
      char* dst = start + row * to.row_stride + step * to.step_stride;
      for (const Transfer* transfer = first; transfer < last; dst += transfer++->bytes) {
        const auto [source, offset, length] = *transfer;
        if (source != kPadding) {
          const Walk& walk = all.walks[source];
          const char* src = walk.origin + (offset + (portion.row + row) * walk.row_stride +
                                           (portion.step + step) * walk.step_stride);
          CopyRun(
              dst, src, length, streaming,
              {source == from.part ? lead.src : all.prefetches * portion.steps * walk.step_stride,
               lead.dst});
        } else if (length < kLongCopyBytes) {
          CopyRun(dst, kZeros, length, false, {0, lead.dst});
        } else {
          CopyLongRun(dst, nullptr, length, streaming, lead);
        }
      }
    }
  }
}

}  // namespace

SwizzleSupport SupportedSwizzles(Features features) {
  const bool lacks_last = kSwizzles > int(Swizzle::kBytes) && !(features & kAvx512Vbmi);
  return {kVectorBytes, kSwizzles - lacks_last};
}

void FillBursts(const Bursts& all) {
  constexpr auto kKinds =
      std::make_integer_sequence<int, int(Max(kSwizzles, 1)) * kPassShapeCount>();
  alignas(kLineBytes) char scratch[kScratchBytes];
  for (const Team* team = all.teams; team < all.teams + all.count; ++team) {
    const Pass* const end = all.passes + team->passes.end;
    for (Portion portion = {{team, all.walks, 0, 0}, 0, 0, scratch, {}}; portion.row < all.rows;
         portion.row += team->rows) {
      portion.rows = Min(team->rows, all.rows - portion.row);
      for (portion.step = 0; portion.step < all.steps; portion.step += portion.steps) {
        const int64_t left = all.steps - portion.step;
        portion.steps = left < team->steps + team->steps / 2 ? left : team->steps;
        Start& next = portion.next = {team, all.walks, portion.row, portion.step + portion.steps};
        if (next.step == all.steps) next.step = 0, next.row += portion.rows;
        if (next.row == all.rows) next.row = 0, ++next.team;
        if (next.team == all.teams + all.count) next = {all.next_team, all.next_walks, 0, 0};
        for (const Pass* pass = all.passes + team->passes.begin; pass < end;) {
          if (pass->kind == kFills) {
            Fill(all, *pass++, portion);
          } else {
            pass = KernelOf(pass->kind, kKinds)(all, pass, end, portion);
          }
        }
      }
    }
  }
}

}  // namespace jb::JB_ISA
