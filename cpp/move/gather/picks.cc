#include "move/gather/picks.h"

#include <algorithm>
#include <cstring>
#include <tuple>

namespace jb {

bool PickFinder::Cover(Swizzle swizzle, std::vector<PickedWord> words,
                       std::vector<PickedLoad>& loads) const {
  const auto is_padding = [](const PickedWord& word) { return word.source == kPadding; };
  words.erase(std::remove_if(words.begin(), words.end(), is_padding), words.end());
  const int unit = swizzle == Swizzle::kWords32 ? 4 : swizzle == Swizzle::kWords16 ? 2 : 1;
  const int reach = swizzle <= Swizzle::kBytesInGranules ? kGranuleBytes : vector_bytes;
  const int loaded = swizzle == Swizzle::kBytesOfGranule ? kGranuleBytes : vector_bytes;
  for (PickedWord& word : words) {
    if ((word.offset | word_bytes) & (unit - 1)) return false;
    // Each granule then sees the load's first as its own.
    if (swizzle == Swizzle::kBytesInGranules) word.offset -= word.position * word_bytes & -reach;
  }
  std::sort(words.begin(), words.end(), [](const PickedWord& a, const PickedWord& b) {
    return std::tie(a.source, a.offset) < std::tie(b.source, b.offset);
  });
  loads.clear();
  for (auto word = words.begin(); word != words.end();) {
    const int source = word->source;
    const auto end_of = [&](int64_t start) {
      return std::find_if(word, words.end(), [&](const PickedWord& other) {
        return other.source != source || other.offset + word_bytes > start + reach;
      });
    };
    auto [readable, stride] = parts[source];
    (stride < 0 ? readable.begin : readable.end) += (unrolled - 1) * stride;
    // An aligned load crosses no line.
    const int64_t aligned = word->offset & -reach;
    int64_t start = end_of(aligned) == end_of(word->offset) ? aligned : word->offset;
    start = Min(Max(start, readable.begin), (readable.end - loaded) & -unit);
    if (start < readable.begin || start > word->offset || start % unit) return false;
    const auto end = end_of(start);
    if (end == word) return false;

    PickedLoad& load = loads.emplace_back(PickedLoad{source, start, {}});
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

}  // namespace jb
