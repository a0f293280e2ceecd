// Turns a table of small transfers into swizzles.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "move/kernels/arguments.h"
#include "move/permute/transfer_table.h"

namespace jb {

class GatherPlan {
 public:
  // The plan is empty where single transfers are as fast.
  GatherPlan(const TransferTable& table, const GatherSupport& support, const Tuning& tuning);

  bool empty() const { return vectors_.empty(); }
  int64_t most_picks() const { return most_picks_; }
  int64_t step_pixels() const { return step_pixels_; }
  // How many of the table's pixels it may run on. Later ones would load past their buffers.
  int64_t safe_pixels() const { return safe_pixels_; }

  // Whether stores fill whole lines, one after the other, as streaming stores must.
  bool FillsLines() const;

  // The vectors that write the transfers from `begin` to `end`. Both must be seams.
  Gather Between(int64_t begin, int64_t end) const;
  // The first transfer from `transfer` on at which the table can be cut between threads.
  int64_t NextSeam(int64_t transfer) const;

 private:
  struct Seam {
    int64_t transfer, vector, pick;
  };

  void ChooseSwizzle(const GatherSupport& support);
  void AddVector(const Transfer* transfers, int64_t count);
  Pick& PickFor(const Place& from, int64_t pixel, size_t first_pick);
  const Seam& SeamAt(int64_t transfer) const;

  const TransferTable& table_;
  Swizzle swizzle_ = Swizzle::kBytesOfGranule;
  int64_t vector_bytes_ = 0, load_bytes_ = 0, word_shift_ = 0;
  int64_t most_picks_ = 0, step_pixels_ = 1, safe_pixels_;
  std::vector<Gathered> vectors_;
  std::vector<Pick> picks_;
  std::vector<Seam> seams_;
};

}  // namespace jb
