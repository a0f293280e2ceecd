// Turns a strip of short transfers into vectors, each made of a few loads and swizzles.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "base/integers.h"
#include "move/kernels/arguments.h"

namespace jb {

// Holds the passes of all strips of a table.
class PickPlanner {
 public:
  explicit PickPlanner(const SwizzleSupport& support) : support_(support) {}

  // Adds the passes for consecutive transfers. Loads from part i stay within `readable[i]`, and
  // `walks[i]` has its strides.
  // Returns false, having added nothing, if that cannot be done for less than `most_cost`.
  bool Add(const std::vector<Transfer>& transfers, const std::vector<Range>& readable,
           const std::vector<Walk>& walks, int64_t most_cost);

  std::vector<Pass> passes;
  std::vector<Pick> picks;
  std::vector<Control> controls;

 private:
  // A word of a vector, and where it comes from.
  struct Word {
    int source;
    int64_t offset;
    int position;
  };
  struct Load {
    int source;
    int64_t offset;
    Control control;
  };

  bool Cover(Swizzle swizzle, std::vector<Word> words, int word_bytes,
             const std::vector<Range>& readable, std::vector<Load>& loads) const;
  void AddPasses(int64_t offset, Swizzle swizzle, std::vector<Load>& loads,
                 const std::vector<Walk>& walks);
  int IndexOf(const Control& control);

  struct ByBytes {
    bool operator()(const Control& a, const Control& b) const;
  };
  const SwizzleSupport support_;
  std::map<Control, int, ByBytes> indices_;
};

}  // namespace jb
