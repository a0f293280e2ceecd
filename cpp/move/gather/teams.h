// Makes the kernel's program for a table: its bursts, in teams that share their sources.
#pragma once

#include <cstdint>
#include <vector>

#include "move/gather/passes.h"
#include "move/gather/table.h"

namespace jb {

class Teams {
 public:
  Teams(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping, const Table& table,
        bool streaming);

  // What they write at each step.
  int64_t BytesOf(Range some) const;
  int64_t held_bytes() const;
  Bursts Of(Range some, const Walk* walks, int64_t steps, int64_t rows) const {
    return {teams.data() + some.begin,
            some.size(),
            fillings_.data(),
            transfers.data(),
            passes_.data(),
            list_.picks.data(),
            list_.controls.data(),
            streams_.data(),
            walks,
            steps,
            rows,
            prefetches_,
            &teams[some.begin],
            walks};
  }

  std::vector<Team> teams;
  std::vector<Burst> bursts;  // In the order of their teams.
  std::vector<Transfer> transfers;

 private:
  int64_t PortionSteps(const Table& table, const Tuning& tuning, bool streaming) const;
  void AddTeam(const Table& table, const PassPlanner& planner, const Tuning& tuning,
               bool streaming);
  void AddStreams(Team& team, const Table::Loop& steps, int64_t vector_bytes);

  const bool prefetches_;
  PassList list_;
  std::vector<Pass> passes_;
  std::vector<Stream> streams_;
  std::vector<Filling> fillings_;
  std::vector<int64_t> starts_ = {0};  // Of each team's bursts.
};

}  // namespace jb
