// Makes the kernel's program for a table: its bursts, in teams that share their sources.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "move/gather/passes.h"
#include "move/gather/table.h"

namespace jb {

class Teams {
 public:
  Teams(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping, const Table& table,
        bool streaming);

  // What they write at each step.
  int64_t BytesOf(Range some) const { return written_[some.end] - written_[some.begin]; }
  int64_t held_bytes() const;
  Program program() const {
    return {passes_.data(),   vectors_.data(), accesses_.data(),
            controls_.data(), anchors_.data(), prefetches_};
  }

  std::vector<Team> teams;
  int64_t burst_count;
  int first_target;

 private:
  struct Uses;

  void AddTeam(const std::vector<const Burst*>& bursts, const Table& table,
               const PassPlanner& planner, bool streaming);
  void AddVector(const Draft& draft, const Place& to, const Table& table, Uses& uses);
  void Use(const Place& place, int64_t bytes, const Control* control, Uses& uses);
  void AddPrefetches(const Team& team, const std::vector<Access>& lines, const Tuning& tuning);

  const bool prefetches_;
  std::vector<Pass> passes_;
  std::vector<PickedVector> vectors_;
  std::vector<Access> accesses_;
  std::vector<Control> controls_;
  std::vector<Place> anchors_;
  std::map<std::string, int> control_indices_;
  std::vector<int64_t> written_ = {0};  // By the teams before each.
};

}  // namespace jb
