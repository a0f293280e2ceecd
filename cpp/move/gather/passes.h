// Turns bursts of short transfers into passes over vectors, where that is faster than copying runs.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "move/gather/picks.h"

namespace jb {

// Contiguous bytes of a target, which consecutive transfers fill at each step.
struct Burst {
  int target;
  int64_t offset, bytes;
  Range transfers;
  bool one_run = false;  // Whether its one transfer goes on from step to step.
  // Its passes, whose offsets count from its start, fill this many evenly spaced bursts.
  int64_t planes = 1;
  // Unless this is 0, passes replace the transfers of this many steps.
  int64_t unrolled = 0;
  Range passes = {};
};

// Those of all bursts of a table.
struct PassList {
  std::vector<Pass> passes;
  std::vector<Pick> picks;
  std::vector<Control> controls;
};

// Costs are the picks and stores of one step.
class PassPlanner {
 public:
  PassPlanner(const SwizzleSupport& support, const Tuning& tuning, std::vector<PickedPart> parts,
              const std::vector<Transfer>& transfers, int64_t steps, PassList& list)
      : support_(support),
        tuning_(tuning),
        parts_(std::move(parts)),
        transfers_(transfers),
        steps_(steps),
        list_(list) {}

  // Whether passes would write it to the scratch, where its steps adjoin.
  bool IsShort(const Burst& burst) const {
    return burst.bytes < support_.vector_bytes && parts_[burst.target].step_stride != burst.bytes;
  }

  // Whether a portion has enough steps for each of its transfers to take a loop of its own.
  bool CopiesApart(const Burst& burst) const {
    return Min(steps_, tuning_.lead_bytes / burst.bytes) >= kGatheredSteps;
  }

  // `tiled` allows the search for tiles, which takes as long as the rest.
  void Plan(std::vector<Burst>& bursts, bool tiled);

 private:
  // One vector, or the vectors that a tile transposes.
  struct Draft {
    int64_t offset;
    Swizzle swizzle;
    std::vector<std::vector<PickedLoad>> loads;  // For each vector.
  };
  // The passes over some bursts.
  struct Choice {
    int64_t planes, unrolled;
    int shape;  // Only that of tiles is known beforehand.
    double cost;
    std::vector<Draft> drafts;
  };

  std::optional<Choice> ChooseVectors(const Burst& burst) const;
  std::optional<Choice> DraftVectors(const Burst& burst, int64_t unrolled) const;
  std::optional<Choice> Completed(Choice choice, const PickFinder& finder,
                                  const std::vector<PickedWord>& all, int64_t offset) const;
  std::optional<Choice> ChooseTiles(const Burst* bursts, int64_t count, int64_t unrolled) const;
  std::optional<Choice> DraftTiles(const Burst* bursts, int64_t count, int64_t planes,
                                   int64_t unrolled, int shape) const;
  std::vector<PickedWord> WordsOf(const Burst* bursts, int64_t planes, int64_t unrolled,
                                  int& word_bytes) const;

  double CostOf(Swizzle swizzle, const std::vector<PickedLoad>& loads, int64_t unrolled) const;

  void Adopt(Burst* bursts, Choice& choice);
  void AddVector(Draft& draft);
  void AddTile(const Draft& draft, int shape);
  void AddPass(int64_t offset, std::pair<int64_t, int64_t> strides, int picks, int kind);
  void AddPick(const PickedLoad& load);
  std::pair<int64_t, int64_t> StridesOf(const PickedLoad& load) const {
    return {parts_[load.source].step_stride, parts_[load.source].row_stride};
  }

  struct ByBytes {
    bool operator()(const Control& a, const Control& b) const;
  };
  const SwizzleSupport support_;
  const Tuning& tuning_;
  const std::vector<PickedPart> parts_;
  const std::vector<Transfer>& transfers_;
  const int64_t steps_;
  PassList& list_;
  std::map<Control, int, ByBytes> indices_;
};

}  // namespace jb
