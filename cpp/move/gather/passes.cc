#include "move/gather/passes.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <tuple>

namespace jb {

double PassPlanner::CostOf(Swizzle swizzle, const std::vector<PickedLoad>& loads,
                           int64_t unrolled) const {
  double cost = 0;
  for (const PickedLoad& load : loads) {
    const bool straddles =
        swizzle != Swizzle::kBytesOfGranule &&
        (load.offset | parts_[load.source].step_stride * unrolled) % support_.vector_bytes != 0;
    cost += swizzle == Swizzle::kWords16
                ? 2
                : 1 + straddles * kStraddleToll * support_.vector_bytes / kLineBytes;
  }
  return cost;
}

void PassPlanner::Plan(std::vector<Burst>& bursts, bool tiled) {
  const int64_t count = bursts.size();
  std::vector<std::optional<Choice>> vectors;
  for (const Burst& burst : bursts) vectors.push_back(ChooseVectors(burst));
  // What suits the first bursts that could gain from tiles is likely to suit the others.
  std::optional<Choice> model;
  for (int64_t i = 0; i < count; i += bursts[i].planes) {
    if (!vectors[i]) continue;
    Burst* const first = &bursts[i];
    std::optional<Choice> tiles;
    if (model) {
      tiles = DraftTiles(first, count - i, model->planes, model->unrolled, model->shape);
    } else if (tiled && vectors[i]->cost * support_.vector_bytes > kTiledPicks * first->bytes) {
      tiles = model = ChooseTiles(first, count - i, vectors[i]->unrolled);
      tiled = false;
    }
    double untiled = 0;
    for (int64_t j = i; tiles && j < i + tiles->planes; ++j)
      untiled += vectors[j] ? vectors[j]->cost : 0;
    Adopt(first, tiles && tiles->cost < untiled ? *tiles : *vectors[i]);
  }
}

auto PassPlanner::ChooseVectors(const Burst& burst) const -> std::optional<Choice> {
  const int64_t count = burst.transfers.size(), vector_bytes = support_.vector_bytes;
  const int64_t run_bytes = CopiesApart(burst) ? kApartRunBytes : kGatheredRunBytes;
  if (!support_.count || burst.one_run || burst.bytes >= count * run_bytes) return {};
  // Short bursts that adjoin fill whole vectors together.
  const bool adjoining = IsShort(burst) || parts_[burst.target].step_stride == burst.bytes;
  int64_t unrolled = 1;
  while (adjoining && burst.bytes * unrolled % vector_bytes != 0 &&
         burst.bytes * unrolled < kUnrolledBytes && 2 * unrolled <= steps_) {
    unrolled *= 2;
  }
  if (burst.bytes * unrolled < vector_bytes) return {};
  // A single transfer has a loop of its own.
  const double by_runs = (count == 1 ? 1. : 1. * count * kRunCost) +
                         CeilDiv(burst.bytes, vector_bytes) - 2 * IsShort(burst);
  // More steps at a time leave room for loads from a narrow source.
  for (int tries = 0;; unrolled *= 2) {
    if (auto choice = DraftVectors(burst, unrolled); choice && choice->cost < by_runs)
      return choice;
    if (!adjoining || ++tries == 4 || 2 * unrolled > steps_) return {};
  }
}

auto PassPlanner::DraftVectors(const Burst& burst, int64_t unrolled) const
    -> std::optional<Choice> {
  PickFinder finder = {parts_, support_.vector_bytes, kGranuleBytes, unrolled};
  const std::vector<PickedWord> all = WordsOf(&burst, 1, unrolled, finder.word_bytes);
  return Completed({1, unrolled, 0, 0, {}}, finder, all, 0);
}

// With a draft for each vector from that offset on.
auto PassPlanner::Completed(Choice choice, const PickFinder& finder,
                            const std::vector<PickedWord>& all, int64_t offset) const
    -> std::optional<Choice> {
  const int64_t count = all.size(), per_vector = finder.vector_bytes / finder.word_bytes;
  std::vector<PickedWord> words;
  std::vector<PickedLoad> loads;
  for (int64_t next = offset / finder.word_bytes; next < count; next += per_vector) {
    // A last vector that overlaps the one before needs no partial store.
    const int64_t first = Min(next, count - per_vector);
    words.assign(all.begin() + first, all.begin() + first + per_vector);
    for (int i = 0; i < per_vector; ++i) words[i].position = i;
    double least = 0;
    for (int i = 0; i < support_.count; ++i) {
      if (!finder.Cover(Swizzle(i), words, loads)) continue;
      const double cost = CostOf(Swizzle(i), loads, choice.unrolled) + 1;
      if (least && cost >= least) continue;
      (least ? choice.drafts.back() : choice.drafts.emplace_back()) = {
          first * finder.word_bytes, Swizzle(i), {loads}};
      least = cost;
    }
    if (!least) return {};
    choice.cost += least / choice.unrolled;
  }
  return choice;
}

auto PassPlanner::ChooseTiles(const Burst* bursts, int64_t count, int64_t least_unrolled) const
    -> std::optional<Choice> {
  std::optional<Choice> best;
  for (int shape = 0; shape < kPassShapeCount; ++shape) {
    if (!kPassShapes[shape].tile_width) continue;
    const int64_t tile_bytes = kPassShapes[shape].picks * support_.vector_bytes;
    // A tile takes its vectors from further bursts, from further steps, or from both.
    for (int64_t unrolled = least_unrolled, planes = 0; planes != 1; unrolled *= 2) {
      planes = CeilDiv(tile_bytes, unrolled * bursts->bytes);
      auto choice = DraftTiles(bursts, count, planes, unrolled, shape);
      if (choice && (!best || choice->cost / planes < best->cost / best->planes)) best.swap(choice);
    }
  }
  return best;
}

// Undoes a tile's transpose, and picks the vectors that this gives.
auto PassPlanner::DraftTiles(const Burst* bursts, int64_t count, int64_t planes, int64_t unrolled,
                             int shape) const -> std::optional<Choice> {
  const auto [vectors, adds, width] = kPassShapes[shape];
  const int64_t vector_bytes = support_.vector_bytes, bytes = bursts->bytes * unrolled;
  const bool adjoining = parts_[bursts->target].step_stride == bursts->bytes;
  if (planes > count || unrolled > (adjoining ? steps_ : 1) || bytes > tuning_.burst_bytes ||
      bytes * planes < vectors * vector_bytes || (planes > 1 && bytes % vector_bytes)) {
    return {};
  }
  for (int64_t i = 1; i < planes; ++i) {
    if (bursts[i].target != bursts->target || bursts[i].bytes != bursts->bytes ||
        bursts[i].offset - bursts[i - 1].offset != bursts[1].offset - bursts->offset) {
      return {};
    }
  }
  PickFinder finder = {parts_, support_.vector_bytes, width, unrolled};
  const std::vector<PickedWord> all = WordsOf(bursts, planes, unrolled, finder.word_bytes);
  Choice choice = {planes, unrolled, shape, 0, {}};
  int64_t offset = 0;
  for (; offset + vectors * vector_bytes <= bytes * planes; offset += vectors * vector_bytes) {
    std::vector<std::vector<PickedWord>> rows(vectors);
    for (int at = 0; at < vectors * vector_bytes; at += finder.word_bytes) {
      const int granule = at % vector_bytes & -kGranuleBytes;
      const int element = (at / vector_bytes * kGranuleBytes + at % kGranuleBytes) / width;
      PickedWord& word =
          rows[element % vectors].emplace_back(all[(offset + at) / finder.word_bytes]);
      word.position = (granule + element / vectors * width + at % width) / finder.word_bytes;
    }
    double least = 0;
    for (int i = 0; i < support_.count; ++i) {
      Draft draft = {offset, Swizzle(i), std::vector<std::vector<PickedLoad>>(vectors)};
      size_t rounds = 0;
      double dearest = 0;
      bool fits = true;
      for (int row = 0; row < vectors && fits; ++row) {
        std::vector<PickedLoad>& loads = draft.loads[row];
        fits = finder.Cover(Swizzle(i), rows[row], loads) && loads.size() <= kMostTileRounds &&
               !draft.loads[0].empty() &&
               std::all_of(loads.begin(), loads.end(), [&](const PickedLoad& load) {
                 return StridesOf(load) == StridesOf(draft.loads[0][0]);
               });
        rounds = std::max(rounds, loads.size());
        dearest = std::max(dearest, CostOf(Swizzle(i), loads, unrolled));
      }
      const double cost =
          dearest + kTilePickToll * rounds + kInterleavePicks * __builtin_ctz(vectors) + 1;
      if (!fits || (least && cost >= least)) continue;
      (least ? choice.drafts.back() : choice.drafts.emplace_back()) = std::move(draft);
      least = cost;
    }
    if (!least) return {};
    choice.cost += least * vectors / unrolled;
  }
  return Completed(std::move(choice), finder, all, offset);
}

// Lowers `word_bytes` until it divides every transfer.
std::vector<PickedWord> PassPlanner::WordsOf(const Burst* bursts, int64_t planes, int64_t unrolled,
                                             int& word_bytes) const {
  for (int64_t i = bursts->transfers.begin; i < bursts[planes - 1].transfers.end; ++i) {
    word_bytes = std::gcd(word_bytes, transfers_[i].bytes);
  }
  std::vector<PickedWord> words;
  for (const Burst* burst = bursts; burst < bursts + planes; ++burst) {
    for (int64_t step = 0; step < unrolled; ++step) {
      for (int64_t i = burst->transfers.begin; i < burst->transfers.end; ++i) {
        const auto [source, offset, bytes] = transfers_[i];
        const int64_t first = source == kPadding ? 0 : offset + step * parts_[source].step_stride;
        for (int64_t at = 0; at < bytes; at += word_bytes) words.push_back({source, first + at, 0});
      }
    }
  }
  return words;
}

void PassPlanner::Adopt(Burst* bursts, Choice& choice) {
  std::vector<Pass>& passes = list_.passes;
  const int64_t first = passes.size();
  for (Draft& draft : choice.drafts) {
    draft.loads.size() > 1 ? AddTile(draft, choice.shape) : AddVector(draft);
  }
  bursts->planes = choice.planes;
  bursts->unrolled = choice.unrolled;
  bursts->passes = {first, static_cast<int64_t>(passes.size())};
}

void PassPlanner::AddVector(Draft& draft) {
  std::vector<PickedLoad>& loads = draft.loads[0];
  std::sort(loads.begin(), loads.end(),
            [&](const PickedLoad& a, const PickedLoad& b) { return StridesOf(a) < StridesOf(b); });
  const int first_kind = static_cast<int>(draft.swizzle) * kPassShapeCount;
  if (loads.empty()) AddPass(draft.offset, {}, 0, first_kind);
  for (int first = 0, count, total = loads.size(); first < total; first += count) {
    const auto strides = StridesOf(loads[first]);
    count = 1;
    while (count < Min(kMostPicks - (first > 0), total - first) &&
           StridesOf(loads[first + count]) == strides)
      ++count;
    int shape = 0;
    while (kPassShapes[shape].picks < count || kPassShapes[shape].adds != (first > 0)) ++shape;
    const int picks = kPassShapes[shape].picks;
    AddPass(draft.offset, strides, picks, first_kind + shape);
    // Taking a pick twice changes nothing.
    for (int i = 0; i < picks; ++i) AddPick(loads[first + Min(i, count - 1)]);
  }
}

void PassPlanner::AddTile(const Draft& draft, int shape) {
  size_t rounds = 0;
  for (const auto& loads : draft.loads) rounds = std::max(rounds, loads.size());
  PickedLoad nothing = draft.loads[0][0];
  std::memset(nothing.control.bytes, 0xff, sizeof nothing.control.bytes);
  AddPass(draft.offset, StridesOf(nothing), rounds * draft.loads.size(),
          static_cast<int>(draft.swizzle) * kPassShapeCount + shape);
  for (const auto& loads : draft.loads) {
    for (size_t round = 0; round < rounds; ++round)
      AddPick(round < loads.size() ? loads[round] : nothing);
  }
  for (size_t v = 0; v < draft.loads.size(); ++v)
    list_.picks.push_back({int64_t(v) * support_.vector_bytes, 0, 0});
}

void PassPlanner::AddPass(int64_t offset, std::pair<int64_t, int64_t> strides, int picks,
                          int kind) {
  Pass& pass = list_.passes.emplace_back();
  pass.to.offset = offset;
  std::tie(pass.step_stride, pass.row_stride) = strides;
  pass.first_pick = list_.picks.size(), pass.picks = picks, pass.kind = kind;
}

void PassPlanner::AddPick(const PickedLoad& load) {
  const auto [found, added] = indices_.try_emplace(load.control, list_.controls.size());
  if (added) list_.controls.push_back(load.control);
  list_.picks.push_back({load.offset, load.source, found->second});
}

bool PassPlanner::ByBytes::operator()(const Control& a, const Control& b) const {
  return std::memcmp(a.bytes, b.bytes, sizeof a.bytes) < 0;
}

}  // namespace jb
