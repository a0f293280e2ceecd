// Lists the memory that a kernel call covers, for the call before it to prefetch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/small_vector.h"
#include "layout/tensor.h"
#include "move/kernels/arguments.h"

namespace jb {

// Ranges beyond its capacity are left to the hardware prefetcher.
class Footprint {
 public:
  void Add(uintptr_t begin, uintptr_t bytes) {
    if (!ranges_.empty() && begin >= ranges_.back().begin &&
        begin < ranges_.back().end + kLineBytes) {
      ranges_.back().end = std::max(ranges_.back().end, begin + bytes);
    } else if (ranges_.size() < kMostPrefetchedRanges) {
      ranges_.push_back({begin, begin + bytes});
    }
  }

  // Only into an empty footprint.
  void Add(const View& view) {
    if (!HasSlots(view)) return;
    Add(reinterpret_cast<uintptr_t>(view.data), view.width);
    for (int i = view.digits.size() - 1; i >= 0; --i)
      Repeat(view.digits[i].extent, view.digits[i].stride);
  }

  // Becomes `count` copies of itself, `stride` bytes apart.
  void Repeat(int64_t count, uintptr_t stride) {
    const int size = ranges_.size();
    if (size == 1 && stride < ranges_[0].end - ranges_[0].begin + kLineBytes) {
      ranges_[0].end += (count - 1) * stride;
      return;
    }
    for (int i = size; i < size * count && i < kMostPrefetchedRanges; ++i) {
      ranges_.push_back({ranges_[i - size].begin + stride, ranges_[i - size].end + stride});
    }
  }

  int64_t bytes() const {
    int64_t bytes = 0;
    for (const AddressRange& range : ranges_) bytes += range.end - range.begin;
    return bytes;
  }

  // For a kernel call that writes `written` bytes.
  Cursor Paced(int64_t written) const {
    if (ranges_.empty()) return {};
    return {0, 0, 0, ranges_.begin(), ranges_.end(), Max(written * kPaceBytes / bytes(), 1)};
  }

 private:
  SmallVector<AddressRange, kMostPrefetchedRanges> ranges_;
};

}  // namespace jb
