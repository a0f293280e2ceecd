// A thread packs the keys and values of one head, and takes a few queries at a time through all of
// them. So only those queries' scores exist at once, and each row gets the program's own softmax.
#include "nn/attention.h"

#include <numeric>

#include "cpu/workload.h"
#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

// A product takes so many keys at a time, which then stay in the first-level cache.
constexpr int64_t kPanelKeys = 64;

int64_t Padded(int64_t floats) { return Blocks(floats) * kLanes; }

// What one thread does for a head. Its copies start without one.
class Head {
 public:
  Head(const Attention& attention, bool is_gradient) : a_(attention), is_gradient_(is_gradient) {}

  const EvenCut& pieces() const { return pieces_; }

  void Attend(int64_t example, int64_t head, Range queries) {
    const Scores scores = Weigh(example, head, queries);
    const int64_t pair = 1 + paired_;
    for (int64_t key = scores.keys.begin; key < scores.keys.end; key += kPanelKeys * pair) {
      const int64_t terms = Min(CeilDiv(scores.keys.end - key, pair), kPanelKeys);
      row_.MultiplyRows({scores.values + key / pair, line_, 1, v_ + key / pair * v_line_, v_line_,
                         y_, v_line_, queries.size(), terms, a_.v.width, key > scores.keys.begin});
    }
    kernels_.UnpackRows(a_.y.Of(example, head, queries), y_, v_line_, has_bf16_);
  }

  // The pieces of queries that meet one head of keys, and the floats of that head's gradients.
  int64_t Items() const { return group_ * pieces_.pieces(); }
  int64_t SumFloats() const { return a_.keys * (k_line_ + v_line_); }

  // Takes every `step`-th item, since a causal mask makes the later ones longer. Without `sums` to
  // leave the gradients of the keys and values in, it writes them.
  void PullBack(int64_t index, int64_t first, int64_t step, float* sums) {
    const int64_t example = index / a_.key_heads, key_head = index % a_.key_heads;
    Start(example, key_head);
    dk_ = sums ? sums : sums_, dv_ = dk_ + a_.keys * k_line_;
    std::fill_n(dk_, SumFloats(), 0.f);
    for (int64_t i = first, pieces = pieces_.pieces(); i < Items(); i += step)
      PullBackQueries(example, key_head * group_ + i / pieces, pieces_[i % pieces]);
    if (!sums) WriteSums(index, {0, a_.keys}, sums_, 1);
  }

  // Adds so many consecutive sums in a fixed order, which keeps the result repeatable.
  void WriteSums(int64_t index, Range keys, float* sums, int64_t count) const {
    for (const auto& [result, line] : {std::pair{&a_.dk, k_line_}, {&a_.dv, v_line_}}) {
      float* const rows = std::exchange(sums, sums + a_.keys * line) + keys.begin * line;
      for (int64_t share = 1; share < count; ++share) {
        const float* const more = rows + share * SumFloats();
        for (int64_t i = 0, end = keys.size() * line; i < end; ++i) rows[i] += more[i];
      }
      kernels_.UnpackRows(result->Of(index / a_.key_heads, index % a_.key_heads, keys), rows, line,
                          has_bf16_);
    }
  }

 private:
  void PullBackQueries(int64_t example, int64_t head, Range queries) {
    const Scores scores = Weigh(example, head, queries);
    const int64_t rows = queries.size();
    kernels_.PackRows(a_.y.Of(example, head, queries), false, y_, v_line_);
    Compare(y_, v_line_, a_.v.width, v_, scores, gradients_);
    kernels_.PullBackScores(scores, gradients_);
    for (const Range keys : EvenCut::AtMost(scores.keys, kPanelKeys, kLanes)) {
      const int64_t key = keys.begin, count = keys.size();
      row_.MultiplyRows({scores.values + key, 1, line_, y_, v_line_, dv_ + key * v_line_, v_line_,
                         count, rows, a_.v.width, true});
      row_.MultiplyRows({gradients_ + key, 1, line_, q_, k_line_, dk_ + key * k_line_, k_line_,
                         count, rows, a_.k.width, true});
      row_.MultiplyRows({gradients_ + key, line_, 1, k_rows_ + key * k_line_, k_line_, dq_, k_line_,
                         rows, count, a_.k.width, key > scores.keys.begin});
    }
    kernels_.UnpackRows(a_.dq.Of(example, head, queries), dq_, k_line_, has_bf16_);
  }

  // Gives their probabilities. Keys that a mask hides from all are skipped, unless a row's largest
  // score is no more than the mask's, as when it hides every key.
  Scores Weigh(int64_t example, int64_t head, Range queries) {
    Start(example, head / group_);
    kernels_.PackRows(a_.q.Of(example, head, queries), paired_, q_, k_line_);
    const ScoreOp* const ops = a_.ops.data();
    const Range all = {0, a_.keys};
    Scores scores = {
        scores_, line_, example, head, queries, all, ops, ops + a_.softmax, ops + a_.ops.size(),
        paired_};
    for (scores.keys = kernels_.VisibleKeys(scores);; scores.keys = all) {
      PackKeys(example, head / group_, scores.keys);
      Compare(q_, k_line_, k_terms_, k_, scores, scores_);
      if (kernels_.SoftenScores(scores, is_gradient_) || scores.keys.size() == all.size())
        return scores;
    }
  }

  // Multiplies rows by those of keys or values, which have been turned into `panels`.
  void Compare(const float* rows, int64_t line, int64_t terms, const float* panels,
               const Scores& scores, float* target) const {
    ForEachPart(scores.keys, kPanelKeys, [&](int64_t panel, Range part) {
      row_.MultiplyRows({rows, line, 1, panels + panel * kPanelKeys * line + part.begin, kPanelKeys,
                         target + panel * kPanelKeys + part.begin, line_, scores.queries.size(),
                         terms, part.size(), false});
    });
  }

  // Most of a cache may be hidden, so keys are packed when they are first needed.
  void PackKeys(int64_t example, int64_t head, Range needed) {
    if (packed_.size() == 0) packed_ = {needed.begin, needed.begin};
    for (const Range more : {Range{needed.begin, packed_.begin}, Range{packed_.end, needed.end}}) {
      for (int64_t key = more.begin; key < more.end; key += kLanes) {
        const Range keys = {key, Min(key + kLanes, more.end)};
        const HeadRows k = a_.k.Of(example, head, keys), v = a_.v.Of(example, head, keys);
        const auto turn = [&](const HeadRows& from, float* rows, int64_t line, float* panels) {
          kernels_.PackRows(from, paired_, rows, line);
          std::fill(rows + keys.size() * line, rows + kLanes * line, 0.f);
          kernels_.TurnRows(rows, line, panels + (key - key % kPanelKeys) * line + key % kPanelKeys,
                            kPanelKeys);
        };
        turn(k, is_gradient_ ? k_rows_ + key * k_line_ : spare_, k_line_, k_);
        if (is_gradient_) {
          turn(v, spare_, v_line_, v_);
        } else if (paired_) {
          kernels_.PackRows(v, false, spare_, v_line_);
          kernels_.PairRows(spare_, v_line_, keys.size(), v_ + key / 2 * v_line_);
        } else {
          kernels_.PackRows(v, false, v_ + key * v_line_, v_line_);
        }
      }
    }
    packed_ = {Min(packed_.begin, needed.begin), Max(packed_.end, needed.end)};
  }

  void Start(int64_t example, int64_t key_head) {
    const int64_t index = example * a_.key_heads + key_head;
    const int64_t before = std::exchange(held_, index);
    if (before != index) packed_ = {};
    if (before >= 0) return;
    const int64_t keys = CeilDiv(a_.keys, kPanelKeys) * kPanelKeys, rows = pieces_[0].size();
    const std::pair<float**, int64_t> parts[] = {{&k_, keys * k_line_},
                                                 {&v_, keys * v_line_},
                                                 {&q_, rows * k_line_},
                                                 {&y_, rows * v_line_},
                                                 {&scores_, rows * line_},
                                                 {&spare_, kLanes * Max(k_line_, v_line_)},
                                                 {&gradients_, is_gradient_ * rows * line_},
                                                 {&k_rows_, is_gradient_ * keys * k_line_},
                                                 {&dq_, is_gradient_ * rows * k_line_},
                                                 {&sums_, is_gradient_ * SumFloats()}};
    int64_t size = 0;
    for (const auto& part : parts) size += part.second;
    float* room = (size > kKeptAttentionFloats ? large_ : ThreadScratch().inputs).Room(size);
    for (const auto& [start, floats] : parts) *start = std::exchange(room, room + floats);
  }

  const Attention& a_;
  const Kernels& kernels_ = ActiveKernels();
  const bool is_gradient_, has_bf16_ = ActiveFeatures() & kAvx512Bf16;
  const Microkernel* const pairs_ = FindMicrokernel({Number::kBf16, Number::kBf16});
  // A gradient's sums cancel, so their terms stay in f32.
  const bool paired_ = !is_gradient_ && a_.q.type == Number::kBf16 && pairs_;
  const Microkernel& row_ = paired_ ? *pairs_ : *FindMicrokernel({Number::kF32, Number::kF32});
  const int64_t group_ = a_.heads / a_.key_heads, k_terms_ = CeilDiv(a_.k.width, 1 + paired_);
  // An odd number of lines keeps the rows of scores out of each other's sets in the cache.
  const int64_t k_line_ = Padded(k_terms_), v_line_ = Padded(a_.v.width),
                line_ = (Blocks(a_.keys) | 1) * kLanes;
  const EvenCut pieces_ = EvenCut::AtMost(
      a_.queries, Min(ActiveTuning().attention_queries, kScoreFloats / line_), row_.tile_squares);
  int64_t held_ = -1;
  Range packed_ = {};
  AlignedFloats large_;
  float *k_{}, *v_{}, *q_{}, *y_{}, *scores_{}, *spare_{};
  float *gradients_{}, *k_rows_{}, *dq_{}, *sums_{}, *dk_{}, *dv_{};
};

int64_t ThreadsOf(const Workers& workers, const Attention& a) {
  // Packing a key costs as much as a few queries do.
  return ThreadsFor(workers, (a.queries + 4.) * a.examples * a.heads * a.keys *
                                 Blocks(a.k.width + a.v.width) / 2);
}

}  // namespace

void Attend(Workers& workers, const Attention& a) {
  const Head first(a, false);
  const int64_t pieces = first.pieces().pieces();
  ParallelFor(workers, {ThreadsOf(workers, a), a.examples * a.heads * pieces},
              [&, head = first](int64_t task) mutable {
                const int64_t index = task / pieces;
                head.Attend(index / a.heads, index % a.heads, head.pieces()[task % pieces]);
              });
}

// Where heads are too few for the threads, shares of their queries are summed apart.
void AttentionGradient(Workers& workers, const Attention& a) {
  const Head first(a, true);
  const int64_t threads = ThreadsOf(workers, a), heads = a.examples * a.key_heads;
  const int64_t even = Min(threads / std::gcd(threads, heads), first.Items());
  const int64_t shares = Max(Min(even, kGradientTasksPerThread * threads / Max(heads, 1)), 1);
  const int64_t size = first.SumFloats();
  const std::unique_ptr<float[]> sums(shares > 1 ? new float[heads * shares * size] : nullptr);
  ParallelFor(workers, {threads, heads * shares}, [&, head = first](int64_t task) mutable {
    head.PullBack(task / shares, task % shares, shares, sums ? &sums[task * size] : nullptr);
  });
  if (!sums) return;
  const EvenCut keys = EvenCut::Into(a.keys, shares);
  ParallelFor(workers, {threads, heads * keys.pieces()}, [&](int64_t task) {
    const int64_t head = task / keys.pieces();
    first.WriteSums(head, keys[task % keys.pieces()], &sums[head * shares * size], shares);
  });
}

}  // namespace jb::nn
