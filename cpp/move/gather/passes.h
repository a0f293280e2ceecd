// Turns bursts of short transfers into vectors of picks, where that is faster than copying runs.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "move/gather/picks.h"
#include "move/gather/table.h"

namespace jb {

// A vector, at an offset from the start of its burst.
struct Draft {
  int64_t offset;
  Swizzle swizzle;
  std::vector<PickedLoad> loads;
};

// The vectors that replace the transfers of some bursts.
struct Choice {
  int64_t planes = 1;    // So many evenly spaced bursts.
  int64_t unrolled = 0;  // So many steps at a time, or 0 for none.
  int shape = 0;         // Of the tiles that the first `tiled` go through.
  int64_t tiled = 0;
  double cost = 0;
  std::vector<Draft> drafts = {};
};

// Contiguous bytes of a target, which consecutive transfers fill at each step.
struct Burst : Choice {
  int target;
  int64_t offset, bytes;
  Range transfers;
  int64_t shortest = INT64_MAX;  // Of those.
  bool one_run = false;          // Whether its one transfer goes on from step to step.
};

// Costs are the picks and stores of one step.
struct PassPlanner {
  // Whether vectors would write it to the scratch, where its steps adjoin.
  bool IsShort(const Burst& burst) const {
    return burst.bytes < support.vector_bytes && parts[burst.target].step_stride != burst.bytes;
  }

  // `tiled` allows the search for tiles, which takes as long as the rest.
  void Plan(std::vector<Burst>& bursts, bool tiled) const;

  std::optional<Choice> ChooseVectors(const Burst& burst) const;
  std::optional<Choice> ChooseTiles(const Burst* bursts, int64_t count, int64_t unrolled) const;
  bool Tiles(const Burst* bursts, int64_t count, const Choice& choice) const;
  std::optional<Choice> Drafted(const Burst* bursts, Choice choice) const;
  std::vector<PickedWord> WordsOf(const Burst* bursts, int64_t planes, int64_t unrolled,
                                  int& word_bytes) const;
  double CostOf(Swizzle swizzle, const std::vector<PickedLoad>& loads, int64_t unrolled) const;

  const SwizzleSupport support;
  const Tuning& tuning;
  const std::vector<PickedPart> parts;
  const std::vector<Transfer>& transfers;
  const int64_t steps;
};

}  // namespace jb
