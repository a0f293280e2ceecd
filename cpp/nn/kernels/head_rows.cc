// Copies the tokens of a head to and from the rows that attention multiplies.
#include "nn/kernels/panels.h"

namespace jb::JB_ISA {
namespace {

// Calls visit(a block of a token, its place in the rows, its lanes).
template <Number kType, class Float, class Visit>
JB_INLINE void ForBlocks(const HeadRows rows, Float* lines, int64_t step, int64_t block_floats,
                         Visit visit) {
  const auto for_tokens = [&](int64_t block, int64_t lanes) JB_INLINE_LAMBDA {
    float* token = Advanced(rows.data, block * rows.block_step, kType);
    Float* line = lines + block * block_floats;
    for (int64_t i = 0; i < rows.count; ++i, line += step) {
      Prefetch<kSecondLevel>(Advanced(token, rows.count * rows.token_step, kType), 0);
      visit(token, line, lanes);
      token = Opaque(Advanced(token, rows.token_step, kType));
    }
  };
  const int64_t whole = rows.width / kLanes, rest = rows.width % kLanes;
  for (int64_t block = 0; block < whole; ++block) for_tokens(block, kLanes);
  if (rest > 0) for_tokens(whole, rest);
}

// A dense token may end with its buffer.
template <Number kType>
JB_INLINE void ReadBlock(const float* from, int64_t lanes, float (&block)[kLanes]) {
  if (lanes < kLanes) __builtin_memset(block, 0, sizeof block);
  __builtin_memcpy(block, from, lanes * WidthOf(kType));
}

}  // namespace

void PackRows(const HeadRows& rows, bool paired, float* target, int64_t step) {
  if (paired) {
    for (int64_t i = 0; Blocks(rows.width) % 2 != 0 && i < rows.count; ++i)
      __builtin_memset(target + (i + 1) * step - kLanes / 2, 0, kLineBytes / 2);
    return ForBlocks<Number::kBf16>(
        rows, target, step, kLanes / 2,
        [](const float* from, float* to, int64_t lanes) JB_INLINE_LAMBDA {
          if (lanes < kLanes) __builtin_memset(to, 0, kLineBytes / 2);
          __builtin_memcpy(to, from, lanes * WidthOf(Number::kBf16));
        });
  }
  WithFloatType(rows.type, [&](auto type) {
    constexpr Number kType = decltype(type)::value;
    ForBlocks<kType>(rows, target, step, kLanes,
                     [](const float* from, float* to, int64_t lanes) JB_INLINE_LAMBDA {
                       float block[kLanes];
                       if (lanes < kLanes) ReadBlock<kType>(from, lanes, block), from = block;
                       JB_UNROLL
                       for (int at = 0; at < kLanes; at += kVectorFloats)
                         Store(to + at, LoadFloats<kType>(from, at));
                     });
  });
}

void UnpackRows(const HeadRows& rows, const float* source, int64_t step, bool has_bf16) {
  WithFloatType(rows.type, [&](auto type) {
    constexpr Number kType = decltype(type)::value;
    ForBlocks<kType>(rows, source, step, kLanes,
                     [=](float* to, const float* from, int64_t lanes) JB_INLINE_LAMBDA {
                       float block[kLanes];
                       JB_UNROLL
                       for (int at = 0; at < kLanes; at += kVectorFloats)
                         StoreFloats<kType>(lanes < kLanes ? block : to, at, Load(from + at),
                                            has_bf16);
                       if (lanes < kLanes) __builtin_memcpy(to, block, lanes * WidthOf(kType));
                     });
  });
}

void TurnRows(const float* rows, int64_t step, float* target, int64_t target_step) {
  for (int64_t term = 0; term < step; term += kVectorFloats) {
    for (int row = 0; row < kLanes; row += kVectorFloats)
      TransposeSquare(target + term * target_step + row, target_step, rows + row * step + term,
                      step);
  }
}

void PairRows(const float* rows, int64_t step, int64_t count, float* target) {
  for (int64_t row = 0; row < count; row += 2, rows += 2 * step, target += step) {
    for (int64_t at = 0; at < step; at += kVectorFloats) {
      const Words second = row + 1 < count ? Words(Load(rows + step + at)) : Words{};
      Store(target + at, Floats(second | Words(Load(rows + at)) >> 16));
    }
  }
}

}  // namespace jb::JB_ISA
