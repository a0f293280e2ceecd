#include "move/gather/picks.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <tuple>

namespace jb {

bool PickPlanner::Add(const std::vector<Transfer>& transfers, const std::vector<Range>& readable,
                      const std::vector<Walk>& walks, int64_t most_cost) {
  int64_t word_bytes = kGranuleBytes;
  for (const Transfer& transfer : transfers) word_bytes = std::gcd(word_bytes, transfer.bytes);
  std::vector<Word> all;
  for (const auto& [source, offset, bytes] : transfers) {
    for (int64_t at = 0; at < bytes; at += word_bytes) all.push_back({source, offset + at, 0});
  }
  const int64_t count = all.size(), per_vector = Min(support_.vector_bytes / word_bytes, count);
  const size_t first_pass = passes.size(), first_pick = picks.size();
  std::vector<Word> words;
  std::vector<Load> best, loads;
  for (int64_t next = 0; next < count; next += per_vector) {
    // A last vector that overlaps the one before needs no partial store.
    const int64_t first = Min(next, count - per_vector);
    words.clear();
    for (int i = 0; i < per_vector; ++i) {
      const Word& word = all[first + i];
      if (word.source != kPadding) words.push_back({word.source, word.offset, i});
    }
    Swizzle swizzle = {};
    int64_t least = most_cost;
    for (int i = 0; i < support_.count; ++i) {
      const int64_t cost = Swizzle(i) == Swizzle::kWords16 ? 2 : 1;
      if (!Cover(Swizzle(i), words, word_bytes, readable, loads)) continue;
      if (const int64_t total = cost * loads.size() + 1; total < least) {
        least = total;
        best.swap(loads);
        swizzle = Swizzle(i);
      }
    }
    if (least == most_cost) {
      passes.resize(first_pass);
      picks.resize(first_pick);
      return false;
    }
    most_cost -= least;
    AddPasses(first * word_bytes, swizzle, best, walks);
  }
  // One kernel call takes all the passes of a kind. Those that add must come last.
  const auto order = [](const Pass& pass) {
    return std::pair(kPassShapes[pass.kind % kPassShapeCount].adds, pass.kind);
  };
  std::sort(passes.begin() + first_pass, passes.end(), [&](const Pass& a, const Pass& b) {
    return std::pair(order(a), a.offset) < std::pair(order(b), b.offset);
  });
  return true;
}

void PickPlanner::AddPasses(int64_t offset, Swizzle swizzle, std::vector<Load>& loads,
                            const std::vector<Walk>& walks) {
  const auto strides_of = [&](const Load& load) {
    return std::pair(walks[load.source].step_stride, walks[load.source].row_stride);
  };
  std::sort(loads.begin(), loads.end(),
            [&](const Load& a, const Load& b) { return strides_of(a) < strides_of(b); });
  const int first_kind = static_cast<int>(swizzle) * kPassShapeCount;
  if (loads.empty()) passes.push_back({offset, 0, 0, 0, first_kind});
  for (int first = 0, count, total = loads.size(); first < total; first += count) {
    const auto strides = strides_of(loads[first]);
    count = 1;
    while (count < Min(kMostPicks, total - first) && strides_of(loads[first + count]) == strides)
      ++count;
    int shape = 0;
    while (kPassShapes[shape].picks < count || kPassShapes[shape].adds != (first > 0)) ++shape;
    passes.push_back({offset, strides.first, strides.second, static_cast<int>(picks.size()),
                      first_kind + shape});
    // Taking a pick twice changes nothing.
    for (int i = 0; i < kPassShapes[shape].picks; ++i) {
      const Load& load = loads[first + Min(i, count - 1)];
      picks.push_back({load.offset, load.source, IndexOf(load.control)});
    }
  }
}

// Gives the fewest loads that hold all the words, or false if this swizzle cannot reach one.
bool PickPlanner::Cover(Swizzle swizzle, std::vector<Word> words, int word_bytes,
                        const std::vector<Range>& readable, std::vector<Load>& loads) const {
  const int unit = swizzle == Swizzle::kWords32 ? 4 : swizzle == Swizzle::kWords16 ? 2 : 1;
  const int reach = unit == 1 ? kGranuleBytes : support_.vector_bytes;
  const int loaded = swizzle == Swizzle::kBytesOfGranule ? kGranuleBytes : support_.vector_bytes;
  for (Word& word : words) {
    if ((word.offset | word_bytes) & (unit - 1)) return false;
    // Each granule then sees the load's first as its own.
    if (swizzle == Swizzle::kBytesInGranules) word.offset -= word.position * word_bytes & -reach;
  }
  std::sort(words.begin(), words.end(), [](const Word& a, const Word& b) {
    return std::tie(a.source, a.offset) < std::tie(b.source, b.offset);
  });
  loads.clear();
  for (auto word = words.begin(); word != words.end();) {
    const int source = word->source;
    const auto end_of = [&](int64_t start) {
      return std::find_if(word, words.end(), [&](const Word& other) {
        return other.source != source || other.offset + word_bytes > start + reach;
      });
    };
    // An aligned load crosses no line.
    const int64_t aligned = word->offset & -reach;
    int64_t start = end_of(aligned) == end_of(word->offset) ? aligned : word->offset;
    start = Min(Max(start, readable[source].begin), (readable[source].end - loaded) & -unit);
    if (start < readable[source].begin || start > word->offset || start % unit) return false;
    const auto end = end_of(start);
    if (end == word) return false;

    Load& load = loads.emplace_back(Load{source, start, {}});
    std::memset(load.control.bytes, 0xff, sizeof load.control.bytes);
    for (; word != end; ++word) {
      // Little-endian units whose index fits their first byte.
      for (int byte = 0; byte < word_bytes; ++byte) {
        load.control.bytes[word->position * word_bytes + byte] =
            byte & (unit - 1) ? 0 : (word->offset - start + byte) >> unit / 2;
      }
    }
  }
  return true;
}

int PickPlanner::IndexOf(const Control& control) {
  const auto [found, added] = indices_.try_emplace(control, controls.size());
  if (added) controls.push_back(control);
  return found->second;
}

bool PickPlanner::ByBytes::operator()(const Control& a, const Control& b) const {
  return std::memcmp(a.bytes, b.bytes, sizeof a.bytes) < 0;
}

}  // namespace jb
