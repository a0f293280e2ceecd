#include "move/permute/gather.h"

#include <algorithm>
#include <cstring>

#include "base/integers.h"

namespace jb {

GatherPlan::GatherPlan(const TransferTable& table, const GatherSupport& support,
                       const Tuning& tuning)
    : table_(table), safe_pixels_(table.pixels) {
  const int64_t unit = table.unit_bytes;
  const bool small = unit < kGranuleBytes || (unit == kGranuleBytes && support.vector_bytes == 64);
  if (!support.vector_bytes || !small || table.outers * table.pixels < tuning.gather_uses) {
    return;
  }
  ChooseSwizzle(support);
  const std::vector<Transfer>& transfers = table.transfers;
  const int64_t count = transfers.size(), per_vector = vector_bytes_ / unit;
  vectors_.reserve(count / 4);
  picks_.reserve(count / 2);
  for (int64_t begin = 0, end; begin < count; begin = end) {
    // The transfers that fill one pixel of one target.
    end = begin + 1;
    while (end < count && transfers[end].to.lead != 0) ++end;
    for (int64_t next = begin; next < end; next += per_vector) {
      // A last vector that overlaps the one before needs no partial store.
      const int64_t first = std::max(begin, std::min(next, end - per_vector));
      if (first == next)
        seams_.push_back({first, int64_t(vectors_.size()), int64_t(picks_.size())});
      AddVector(&transfers[first], std::min(per_vector, end - first));
    }
  }
  seams_.push_back({count, int64_t(vectors_.size()), int64_t(picks_.size())});
  if (safe_pixels_ < step_pixels_) vectors_.clear();
}

void GatherPlan::ChooseSwizzle(const GatherSupport& support) {
  vector_bytes_ = support.vector_bytes;
  const std::vector<Transfer>& transfers = table_.transfers;
  // A vector takes several pixels if they are short, equally long everywhere and all in the table.
  const int64_t pixel_bytes = transfers[0].to.pixel_stride;
  const auto same_length = [&](const Transfer& transfer) {
    return transfer.to.pixel_stride == pixel_bytes &&
           (transfer.from.buffer == kPadding || transfer.from.pixel_stride == pixel_bytes);
  };
  if (2 * pixel_bytes <= vector_bytes_ && transfers[0].to.lead == 0 &&
      transfers.back().to.lead + table_.unit_bytes == pixel_bytes &&
      std::all_of(transfers.begin(), transfers.end(), same_length)) {
    step_pixels_ = std::min(vector_bytes_ / pixel_bytes, table_.pixels);
  }
  if (step_pixels_ > 1 && kGranuleBytes % pixel_bytes == 0) {
    swizzle_ = Swizzle::kBytesInGranules;
  } else if (support.words32 && table_.unit_bytes % 4 == 0) {
    swizzle_ = Swizzle::kWords32;
    word_shift_ = 2;
  } else if (support.words16 && table_.unit_bytes % 2 == 0) {
    swizzle_ = Swizzle::kWords16;
    word_shift_ = 1;
  }
  load_bytes_ = swizzle_ == Swizzle::kBytesOfGranule ? kGranuleBytes : vector_bytes_;
}

// A pick of the current vector that holds the unit at `from` in `pixel` of the step.
Pick& GatherPlan::PickFor(const Place& from, int64_t pixel, size_t first_pick) {
  const int64_t pixel_offset = pixel * from.pixel_stride, unit = table_.unit_bytes;
  // One load then serves all pixels of the step.
  const bool whole_step = step_pixels_ > 1 && load_bytes_ == vector_bytes_;
  const int64_t reach = whole_step ? from.pixel_stride : load_bytes_;
  for (size_t i = first_pick; i < picks_.size(); ++i) {
    const Place& load = picks_[i].from;
    const int64_t offset = from.offset - load.offset + pixel_offset;
    if (load.buffer == from.buffer && offset >= 0 && offset + unit <= reach) return picks_[i];
  }
  // The load starts at the unit, or as far before it as keeps it within the step.
  const int64_t lead = from.lead + pixel_offset, step_bytes = step_pixels_ * from.pixel_stride;
  const int64_t start = std::max<int64_t>(std::min(lead, step_bytes - load_bytes_), 0);
  if (step_bytes < load_bytes_) {
    const int64_t excess = CeilDiv(load_bytes_ - step_bytes, from.pixel_stride);
    safe_pixels_ = std::min(safe_pixels_, table_.pixels - excess);
  }
  Pick& pick = picks_.emplace_back();
  std::memset(pick.control, 0xff, sizeof(pick.control));
  pick.from = {from.buffer, from.offset - from.lead + start, from.pixel_stride, start};
  return pick;
}

void GatherPlan::AddVector(const Transfer* transfers, int64_t count) {
  const size_t first_pick = picks_.size();
  const int64_t unit = table_.unit_bytes, pixel_bytes = count * unit, word = 1 << word_shift_;
  const int64_t index_mask = swizzle_ == Swizzle::kBytesInGranules ? kGranuleBytes - 1 : -1;
  for (int64_t i = 0; i < count; ++i) {
    const Place& from = transfers[i].from;
    if (from.buffer == kPadding) continue;
    Pick* pick = nullptr;
    for (int64_t pixel = 0; pixel < step_pixels_; ++pixel) {
      if (!pick || load_bytes_ < vector_bytes_) pick = &PickFor(from, pixel, first_pick);
      const int64_t offset = from.offset - pick->from.offset + pixel * pixel_bytes;
      uint8_t* control = pick->control + pixel * pixel_bytes + i * unit;
      // Little-endian words whose index fits their first byte.
      for (int64_t byte = 0; byte < unit; ++byte) {
        control[byte] = byte & (word - 1) ? 0 : ((offset + byte) >> word_shift_) & index_mask;
      }
    }
  }
  const int picks = static_cast<int>(picks_.size() - first_pick);
  const int64_t stride = transfers[0].to.pixel_stride;
  const bool even = std::all_of(picks_.begin() + first_pick, picks_.end(),
                                [&](const Pick& p) { return p.from.pixel_stride == stride; });
  vectors_.push_back({transfers[0].to, picks, static_cast<int>(step_pixels_ * pixel_bytes), even});
  most_picks_ = std::max<int64_t>(most_picks_, picks);
}

bool GatherPlan::FillsLines() const {
  return std::all_of(vectors_.begin(), vectors_.end(), [&](const Gathered& vector) {
    const int64_t step = vector.to.pixel_stride * step_pixels_;
    return step == vector_bytes_ || (vector.bytes == kLineBytes && step % kLineBytes == 0);
  });
}

const GatherPlan::Seam& GatherPlan::SeamAt(int64_t transfer) const {
  return *std::partition_point(seams_.begin(), seams_.end(),
                               [&](const Seam& seam) { return seam.transfer < transfer; });
}

int64_t GatherPlan::NextSeam(int64_t transfer) const { return SeamAt(transfer).transfer; }

Gather GatherPlan::Between(int64_t begin, int64_t end) const {
  const Seam &first = SeamAt(begin), &last = SeamAt(end);
  return {swizzle_, step_pixels_, vectors_.data() + first.vector, last.vector - first.vector,
          picks_.data() + first.pick};
}

}  // namespace jb
