// Runs a permute's table of transfers.
#pragma once

#include <cstdint>
#include <vector>

#include "base/integers.h"
#include "base/parallel.h"
#include "cpu/kernels.h"
#include "cpu/tuning.h"
#include "move/footprint.h"
#include "move/kernels/arguments.h"
#include "move/permute/gather.h"
#include "move/permute/transfer_table.h"

namespace jb {

// Cuts the work into items of about one box: stretches of pixels by bundles of transfers, or where
// a single unit is longer than that, pieces of it. A plan holds no address, so it can be reused.
class TransferPlan {
 public:
  TransferPlan(const Kernels& kernels, const Tuning& tuning, TransferTable table);
  TransferPlan(const TransferPlan&) = delete;

  // `buffers` are in the order of the table's strides.
  void Run(Workers& workers, const std::vector<char*>& buffers) const;

 private:
  // Contiguous bytes.
  struct ByteRun {
    Place place;
    int64_t bytes;
  };
  // Consecutive transfers that one kernel call runs, with the memory that is new to that call.
  struct Bundle {
    int64_t begin, end;
    Gather gather;
    std::vector<ByteRun> sources, targets;
  };
  // The work of one kernel call.
  struct Item {
    int64_t outer, stretch, bundle, piece;
  };

  void ChooseStretches();
  void ChooseBundles();
  void TraceBundles();
  void AddRun(const Place& place, std::vector<ByteRun>& runs) const;
  std::vector<ByteRun> OverStretch(const std::vector<ByteRun>& runs) const;

  void RunItems(Range items, const std::vector<char*>& buffers) const;
  void Trace(const std::vector<ByteRun>& runs, const Item& item, const std::vector<char*>& buffers,
             Footprint& footprint) const;
  void RunItem(const Item& item, char* const* origins, Lookahead& lookahead) const;

  const Kernels& kernels_;
  const Tuning& tuning_;
  const TransferTable table_;
  const GatherPlan gather_;
  const bool prefetching_;
  bool streaming_;
  int64_t stretch_pixels_, stretches_, piece_bytes_, pieces_;
  std::vector<Bundle> bundles_;
};

}  // namespace jb
