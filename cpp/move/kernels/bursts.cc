// Fills a table's bursts in the order of their addresses, run by run or vector by vector.
#include <utility>

#include "move/kernels/runs.h"
#include "simd/swizzle.h"
#include "simd/tile.h"

namespace jb::JB_ISA {
namespace {

struct Start {
  JB_INLINE uintptr_t Of(const Place& place) const {
    return Address(walks[place.part].origin) + place.offset + row * place.row_stride +
           step * place.step_stride;
  }

  const Team* team;
  const Walk* walks;
  int64_t row, step;
};

// Some rows and steps of an item.
struct Portion : Start {
  JB_INLINE char* At(const Place& place) const {
    return place.part == kScratchPart ? scratch + place.offset : reinterpret_cast<char*>(Of(place));
  }

  int64_t rows, steps;
  char* scratch;
  Start next;
};

[[gnu::noinline]] void Fill(const Bursts& all, const Pass& pass, const Portion& portion) {
  const Place to = pass.to, from = pass.from;
  const Start& next = portion.next;
  const Pass& later = next.team == portion.team ? pass : all.passes[next.team->passes.begin];
  const auto lead_of = [&](const Place& own, const Place& then) -> int64_t {
    const bool leads = all.prefetches && !later.vectors && own.part >= 0 && then.part >= 0;
    return leads ? next.Of(then) - portion.Of(own) : 0;
  };
  const Lead lead = {lead_of(from, later.from), lead_of(to, later.to)};
  const char* const src = from.part == kPadding ? nullptr : portion.At(from);
  Runs runs = {portion.At(to),
               src,
               pass.bytes,
               {portion.steps, to.step_stride, from.step_stride},
               {portion.rows, to.row_stride, from.row_stride},
               pass.streaming,
               lead};
  const bool is_one = to.step_stride == pass.bytes && (!src || from.step_stride == pass.bytes);
  if (is_one) runs.bytes *= runs.inner.count, runs.inner.count = 1;
  CopierOf(runs.bytes)(runs);
}

// What the vectors of a portion share.
struct Sweep {
  JB_INLINE char* At(const Access& access) const {
    return reinterpret_cast<char*>(bases[access.base] + access.offset);
  }
  // A last vector that the steps do not fill overlaps the one before, by this.
  JB_INLINE int64_t Overlap(const Access& access) const { return access.stride * lacking >> shift; }

  const uintptr_t* bases;
  const Control* controls;
  int64_t whole, lacking, shift;
  bool tiles;
};

// Its controls stay in registers while it runs along the steps.
template <Swizzle kSwizzle, int kPicks, bool kAdds>
void RunVector(const Sweep& sweep, const Access* picks, const Access* ahead, int prefetches) {
  constexpr int kLines = kVectorBytes == kLineBytes ? 2 : 1;
  const Access& target = picks[kPicks];
  uintptr_t src[kPicks + 1];
  Bytes<> controls[kPicks + 1];
  JB_UNROLL
  for (int i = 0; i < kPicks; ++i) {
    src[i] = Opaque(Address(sweep.At(picks[i])));
    controls[i] = Load(sweep.controls[picks[i].control].bytes);
  }
  const int64_t src_stride = picks->stride, dst_stride = target.stride;
  char* dst = sweep.At(target);
  int64_t at = 0, left = sweep.whole;
  const auto next = [&]() JB_INLINE_LAMBDA {
    const auto source = [&](int i)
                            JB_INLINE_LAMBDA { return reinterpret_cast<char*>(src[i] + at); };
    Bytes<> out = kAdds ? Load(dst) : Bytes<>{};
    JB_UNROLL
    for (int i = 0; i < kPicks; i += 2) {
      const int second = Min(i + 1, kPicks - 1);
      out |= SwizzlePair<kSwizzle>(source(i), controls[i], source(second), controls[second]);
    }
    Store(dst, out);
    at = Opaque(at + src_stride), dst = Opaque(dst + dst_stride);
  };
  for (; prefetches > kLines; --prefetches, ++ahead) {
    for (int64_t i = 0; i < left; ++i) Prefetch(sweep.At(*ahead), i * ahead->stride);
  }
  if (prefetches) {
    const Access &first = *ahead, &second = ahead[prefetches - 1];
    uintptr_t lines[] = {Address(sweep.At(first)), Address(sweep.At(second))};
    for (const int64_t strides[] = {first.stride, second.stride}; left > 0; --left, next()) {
      JB_UNROLL
      for (int i = 0; i < kLines; ++i) Prefetch(lines[i]), lines[i] += strides[i];
    }
  }
  for (; kPicks <= 4 && left >= 2; left -= 2) next(), next();
  for (; left > 0; --left) next();
  if (!sweep.lacking) return;
  at -= sweep.Overlap(*picks), dst -= sweep.tiles ? 0 : sweep.Overlap(target);
  next();
}

template <int... kKind>
JB_INLINE auto KernelOf(const PickedVector& vector, std::integer_sequence<int, kKind...>) {
  constexpr int kCounts = kMostPicks + 1;
  static constexpr decltype(&RunVector<Swizzle{}, 0, false>) kKernels[] = {
      RunVector<Swizzle(kKind / 2 / kCounts), kKind / 2 % kCounts, kKind % 2>...};
  return kKernels[(int(vector.swizzle) * kCounts + vector.picks) * 2 + vector.adds];
}

template <int kCount, int kWidth>
[[gnu::noinline]] void RunTile(const Sweep& sweep, const Access* targets) {
  char* dst[kCount];
  for (int i = 0; i < kCount; ++i) dst[i] = sweep.At(targets[i]);
  const char* src = sweep.At({kScratchBytes, 0, 0, 0});
  const int64_t stride = targets->stride;
  const int64_t last = sweep.whole * stride - (sweep.lacking ? sweep.Overlap(*targets) : stride);
  for (int64_t at = 0;; at = Min(at + stride, last), src += kVectorBytes) {
    Bytes<> v[kCount];
    JB_UNROLL
    for (int i = 0; i < kCount; ++i) v[i] = Load(src + i * kTileRowBytes);
    Transpose<kWidth, kGranuleBytes, kCount>(v);
    JB_UNROLL
    for (int i = 0; i < kCount; ++i) Store(dst[i] + at, v[i]);
    if (at == last) return;
  }
}

void RunPortion(const Bursts& all, const Portion& portion) {
  constexpr auto kKinds =
      std::make_integer_sequence<int, int(Max(kSwizzles, 1)) * (kMostPicks + 1) * 2>();
  const Team &team = *portion.team, &next = *portion.next.team;
  for (int64_t i = 0; i < team.anchors.end - team.anchors.begin; ++i) {
    const int64_t later = next.anchors.begin + i;
    all.bases[2 * i + 2] = all.bases[2 * i + 1] = portion.Of(all.anchors[team.anchors.begin + i]);
    if (all.prefetches && later < next.anchors.end)
      all.bases[2 * i + 2] = portion.next.Of(all.anchors[later]);
  }
  const int shift = __builtin_ctzll(team.unrolled);
  const int64_t lacking = -portion.steps & (team.unrolled - 1);
  Sweep sweep = {all.bases, all.controls, portion.steps >> shift, lacking, shift, false};
  const PickedVector* vector = all.vectors + team.first_vector;
  const Access *access = all.accesses + team.first_access,
               *ahead = all.accesses + team.first_prefetch;
  for (const Pass *pass = all.passes + team.passes.begin, *end = all.passes + team.passes.end;
       pass != end; ++pass) {
    if (pass->vectors == 0) Fill(all, *pass, portion);
    sweep.tiles = pass->tile_shape;
    for (const PickedVector* const last = vector + pass->vectors; vector != last; ++vector) {
      KernelOf(*vector, kKinds)(sweep, access, ahead, vector->prefetches);
      access += vector->picks + 1, ahead += vector->prefetches;
    }
    if (!sweep.tiles) continue;
    WithConstant<kTileShapeCount - 1>(pass->tile_shape, [&](auto index) JB_INLINE_LAMBDA {
      constexpr TileShape kShape = kTileShapes[index.value];
      RunTile<kShape.vectors, kShape.width>(sweep, access);
      access += kShape.vectors;
    });
  }
}

}  // namespace

SwizzleSupport SupportedSwizzles(Features features) {
  const bool lacks_last = kSwizzles > int(Swizzle::kBytes) && !(features & kAvx512Vbmi);
  return {kVectorBytes, kSwizzles - lacks_last};
}

void FillBursts(const Bursts& all) {
  alignas(kLineBytes) char scratch[kScratchBytes + kMostTileVectors * kTileRowBytes];
  all.bases[0] = Address(scratch);
  for (const Team* team = all.teams; team < all.teams + all.count; ++team) {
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
        RunPortion(all, portion);
      }
    }
  }
}

}  // namespace jb::JB_ISA
