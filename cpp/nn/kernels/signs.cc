// Finds the signs of a kernel gradient's terms, 16 pixels at a time.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

constexpr uint32_t kPositives = 0x55555555;
// Most sums meet both signs within so many words.
constexpr int kRoundWords = 3;

JB_INLINE Floats SumsAt(const SignedTerms& s, int64_t output) {
  if (output + kVectorFloats <= s.outputs) return Load(s.sums + output);
  Floats sums = {};
  for (int64_t i = output; i < s.outputs; ++i) sums[i - output] = s.sums[i];
  return sums;
}

template <Number kType>
void MarkNumbers(const float* row, int64_t pixels, int32_t* words) {
  for (int64_t first = 0; first < pixels; first += kWordPixels, words += kLanes) {
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      Vector<uint32_t> positive = {}, negative = {}, bit = positive + 1;
      for (int64_t i = first; i < Min(first + kWordPixels, pixels); ++i, bit <<= 2) {
        const Floats value = LoadFloats<kType>(row, i * kLanes + lane);
        positive = value > 0 ? positive | bit : positive;
        negative = value < 0 ? negative | bit : negative;
      }
      Store(words + lane, positive | negative << 1);
    }
  }
}

}  // namespace

void MarkSigns(const float* row, Number type, int64_t pixels, int32_t* words) {
  WithF32OrBf16(type, [&](auto known) { MarkNumbers<known.value>(row, pixels, words); });
}

int64_t FindDoubtfulSums(const SignedTerms& given) {
  const SignedTerms s = given;
  int64_t count = CeilDiv(s.outputs, kVectorFloats);
  const int64_t lead = -CeilDiv(-s.shift, kWordPixels), bits = 2 * (s.shift - lead * kWordPixels);
  const RowPair* row = s.rows;
  int64_t col = 0;
  const auto x_at = [&](int64_t word) JB_INLINE_LAMBDA -> uint64_t {
    return Within(word, s.x_words) ? uint32_t(s.x[(row->x * s.x_words + word) * kLanes]) : 0;
  };
  for (bool is_first = true; count > 0 && (is_first || row != s.rows_end); is_first = false) {
    int32_t same[kRoundWords] = {}, opposite[kRoundWords] = {};
    int64_t at[kRoundWords] = {};
    for (int i = 0; i < kRoundWords && row != s.rows_end;) {
      const uint32_t word = (x_at(col + lead + 1) << 32 | x_at(col + lead)) >> bits;
      same[i] = word, opposite[i] = (word & kPositives) << 1 | (word >> 1 & kPositives);
      at[i] = (row->dy * s.dy_words + col) * kLanes, i += word != 0;
      if (++col == s.dy_words) col = 0, ++row;
    }
    const int64_t left = std::exchange(count, 0);
    for (int64_t k = 0; k < left; ++k) {
      const int64_t output = is_first ? k * kVectorFloats : s.doubtful[k].begin;
      const int32_t* const dy = s.dy + OffsetOfLane(s.dy_plane, output);
      Mask positive = is_first ? Mask{} : Load(s.positive + output);
      Mask negative = is_first ? Mask{} : Load(s.negative + output);
      JB_UNROLL
      for (int i = 0; i < kRoundWords; ++i)
        positive |= Load(dy + at[i]) & same[i], negative |= Load(dy + at[i]) & opposite[i];
      const Floats sums = SumsAt(s, output);
      const Mask lacks = ((sums >= 0) & (positive == 0)) | ((sums <= 0) & (negative == 0));
      if (!Any((lacks & (Load(s.live + output) != 0)) | (sums * 0 != 0))) continue;
      Store(s.positive + output, positive), Store(s.negative + output, negative);
      s.doubtful[count++] = {output, Min(output + kVectorFloats, s.outputs)};
    }
  }
  return count;
}

}  // namespace jb::JB_ISA
