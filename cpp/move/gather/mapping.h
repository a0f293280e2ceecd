// What the gather engine moves: for each index of a target, where its element comes from.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "layout/tensor.h"

namespace jb {

// One digit of a rule's counter. Each unit of it adds `step` to the source's index along `axis`.
struct Term {
  int64_t extent;
  int axis;
  int64_t step;
};

// Index start + k * step of a target's axis takes the element that the digits of k lead to, and
// the other indices are zeros. `step` is positive.
struct Rule {
  static Rule Keeping(int axis, int64_t size) { return {0, 1, {{size, axis, 1}}}; }

  int64_t Count() const {
    int64_t count = 1;
    for (const Term& term : terms) count *= term.extent;
    return count;
  }

  int64_t start, step;
  SmallVector<Term, 3> terms;  // The finest first.
};

// An operand or a result. `first` is its position along the axis that joins the parts.
struct Part {
  Part(const View& view, int64_t first) : view(view), first(first) {}

  View view;
  int64_t first;
};

inline constexpr int kNoAxis = -1;

struct Mapping {
  // Each element keeps its index. A run-time axis may have less room in the target.
  Mapping(const View& source, const View& target, int64_t result_bytes)
      : Mapping({{source, 0}}, {{target, 0}}, kNoAxis, result_bytes) {}
  Mapping(std::vector<Part> from, std::vector<Part> to, int joined_axis, int64_t result_bytes)
      : sources(std::move(from)),
        targets(std::move(to)),
        joined_axis(joined_axis),
        result_bytes(result_bytes) {
    for (const Axis& axis : sources[0].view.axes) {
      rules.push_back(Rule::Keeping(rules.size(), axis.size));
      source_starts.push_back(0);
    }
  }

  // Parts are numbered with the sources first.
  const View& ViewOf(size_t part) const {
    return (part < sources.size() ? sources[part] : targets[part - sources.size()]).view;
  }

  std::vector<Part> sources, targets;
  // Parts differ only along this axis, and no other axis's rule has a term for it.
  int joined_axis;
  int64_t result_bytes;  // Of the whole results, as counted against the cache.
  SmallVector<Rule, kMaxRank + 2> rules;
  SmallVector<int64_t, kMaxRank + 2> source_starts;
};

}  // namespace jb
