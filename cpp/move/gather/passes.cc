#include "move/gather/passes.h"

#include <algorithm>
#include <numeric>

namespace jb {

double PassPlanner::CostOf(Swizzle swizzle, const std::vector<PickedLoad>& loads,
                           int64_t unrolled) const {
  double cost = 0;
  for (const PickedLoad& load : loads) {
    const bool straddles =
        swizzle != Swizzle::kBytesOfGranule &&
        (load.offset | parts[load.source].step_stride * unrolled) % support.vector_bytes != 0;
    cost += swizzle == Swizzle::kWords16
                ? 2
                : (swizzle > Swizzle::kBytesInGranules ? kPairedPick : 1) +
                      straddles * kStraddleToll * support.vector_bytes / kLineBytes;
  }
  return cost;
}

void PassPlanner::Plan(std::vector<Burst>& bursts, bool tiled) const {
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
      if (Tiles(first, count - i, *model))
        tiles = Drafted(first, {model->planes, model->unrolled, model->shape});
    } else if (tiled && vectors[i]->cost * support.vector_bytes > kTiledPicks * first->bytes) {
      tiles = model = ChooseTiles(first, count - i, vectors[i]->unrolled);
      tiled = false;
    }
    double untiled = 0;
    for (int64_t j = i; tiles && j < i + tiles->planes; ++j)
      untiled += vectors[j] ? vectors[j]->cost : 0;
    static_cast<Choice&>(*first) = std::move(tiles && tiles->cost < untiled ? *tiles : *vectors[i]);
  }
}

std::optional<Choice> PassPlanner::ChooseVectors(const Burst& burst) const {
  const int64_t count = burst.transfers.size(), vector_bytes = support.vector_bytes;
  const bool has_runs = burst.bytes >= count * kMeanRunBytes ||
                        (burst.shortest >= kLeastRunBytes && steps >= kGatheredSteps);
  if (!support.count || burst.one_run || has_runs) return {};
  // Short bursts that adjoin fill whole vectors together.
  const bool adjoining = IsShort(burst) || parts[burst.target].step_stride == burst.bytes;
  int64_t unrolled = 1;
  while (adjoining && burst.bytes * unrolled % vector_bytes != 0 &&
         burst.bytes * unrolled < kUnrolledBytes && 2 * unrolled <= steps) {
    unrolled *= 2;
  }
  if (burst.bytes * unrolled < vector_bytes) return {};
  // A single transfer has a loop of its own.
  const double by_runs = (count == 1 ? 1. : 1. * count * kRunCost) +
                         CeilDiv(burst.bytes, vector_bytes) - 2 * IsShort(burst);
  // More steps at a time leave room for loads from a narrow source.
  for (int tries = 0;; unrolled *= 2) {
    if (auto choice = Drafted(&burst, {1, unrolled, 0}); choice && choice->cost < by_runs)
      return choice;
    if (!adjoining || ++tries == 4 || 2 * unrolled > steps) return {};
  }
}

std::optional<Choice> PassPlanner::ChooseTiles(const Burst* bursts, int64_t count,
                                               int64_t least_unrolled) const {
  std::optional<Choice> best;
  for (int shape = 1; shape < kTileShapeCount; ++shape) {
    const int64_t tile_bytes = kTileShapes[shape].vectors * support.vector_bytes;
    // A tile takes its vectors from further bursts, from further steps, or from both.
    for (int64_t unrolled = least_unrolled, planes = 0; planes != 1; unrolled *= 2) {
      planes = CeilDiv(tile_bytes, unrolled * bursts->bytes);
      if (!Tiles(bursts, count, {planes, unrolled, shape})) continue;
      auto choice = Drafted(bursts, {planes, unrolled, shape});
      if (choice && (!best || choice->cost / planes < best->cost / best->planes)) best.swap(choice);
    }
  }
  return best;
}

// Whether the first of `count` bursts suit such tiles.
bool PassPlanner::Tiles(const Burst* bursts, int64_t count, const Choice& choice) const {
  const int64_t planes = choice.planes, bytes = bursts->bytes * choice.unrolled;
  const bool adjoining = parts[bursts->target].step_stride == bursts->bytes;
  bool fits = planes <= count && choice.unrolled <= (adjoining ? steps : 1) &&
              bytes <= tuning.burst_bytes && bytes >= support.vector_bytes &&
              (planes == 1 || bytes % support.vector_bytes == 0);
  for (int64_t i = 1; fits && i < planes; ++i) {
    fits = bursts[i].target == bursts->target && bursts[i].bytes == bursts->bytes &&
           bursts[i].offset - bursts[i - 1].offset == bursts[1].offset - bursts->offset;
  }
  return fits;
}

// Gives each vector the cheapest picks. Those of a tile are what undoing its transpose gives.
std::optional<Choice> PassPlanner::Drafted(const Burst* bursts, Choice choice) const {
  const auto [vectors, width] = kTileShapes[choice.shape];
  const int vector_bytes = support.vector_bytes;
  PickFinder finder = {parts, vector_bytes, width, choice.unrolled};
  const auto all = WordsOf(bursts, choice.planes, choice.unrolled, finder.word_bytes);
  const int64_t bytes = all.size() * finder.word_bytes;
  if (vectors > 1) choice.tiled = bytes / vector_bytes / vectors * vectors;
  choice.cost = choice.tiled * (kTileToll + kInterleavePicks * __builtin_ctz(vectors));
  std::vector<PickedWord> words(vector_bytes / finder.word_bytes);
  std::vector<PickedLoad> loads;
  for (int64_t index = 0; index * vector_bytes < bytes; ++index) {
    // A last vector that overlaps the one before needs no partial store.
    const int64_t offset = Min(index * vector_bytes, bytes - vector_bytes), row = index % vectors;
    for (int i = 0, at = 0; at < vector_bytes; ++i, at += finder.word_bytes) {
      const int byte = (at % kGranuleBytes / width * vectors + row) * width + at % width;
      const int64_t moved = (byte / kGranuleBytes - row) * vector_bytes + (at & -kGranuleBytes) +
                            byte % kGranuleBytes;
      words[i] = all[(offset + (index < choice.tiled ? moved : at)) / finder.word_bytes];
      words[i].position = i;
    }
    double least = 0;
    for (int i = 0; i < support.count; ++i) {
      if (!finder.Cover(Swizzle(i), words, loads)) continue;
      const double cost = CostOf(Swizzle(i), loads, choice.unrolled) + 1;
      if (least && cost >= least) continue;
      (least ? choice.drafts.back() : choice.drafts.emplace_back()) = {offset, Swizzle(i), loads};
      least = cost;
    }
    if (!least) return {};
    choice.cost += least;
  }
  choice.cost /= choice.unrolled;
  return choice;
}

// Lowers `word_bytes` until it divides every transfer.
std::vector<PickedWord> PassPlanner::WordsOf(const Burst* bursts, int64_t planes, int64_t unrolled,
                                             int& word_bytes) const {
  for (int64_t i = bursts->transfers.begin; i < bursts[planes - 1].transfers.end; ++i) {
    word_bytes = std::gcd(word_bytes, transfers[i].bytes);
  }
  std::vector<PickedWord> words;
  for (const Burst* burst = bursts; burst < bursts + planes; ++burst) {
    for (int64_t step = 0; step < unrolled; ++step) {
      for (int64_t i = burst->transfers.begin; i < burst->transfers.end; ++i) {
        const auto [source, offset, bytes] = transfers[i];
        const int64_t first = source == kPadding ? 0 : offset + step * parts[source].step_stride;
        for (int64_t at = 0; at < bytes; at += word_bytes) words.push_back({source, first + at, 0});
      }
    }
  }
  return words;
}

}  // namespace jb
