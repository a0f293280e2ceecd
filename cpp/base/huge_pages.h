// The policy for huge pages.
//
// XLA maps large results, and the block that all its temporaries share, afresh for each run.
// Faulting those in as small pages takes longer than a kernel does. Advice must cover a huge page
// before its first write, and must stay inside our buffers, but most of those are too small to
// hold one. So a call learns how far our other buffers reach around its result. Their offsets
// within an allocation are the same in every run.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/integers.h"

namespace jb {

// The bytes on both sides of an address that our buffers are known to cover.
struct Reach {
  std::atomic<int64_t> before{0}, after{0};
};

// Notes the addresses of a buffer of this run. A result brings the reach of its first byte.
void NoteBuffer(int64_t run, Range bytes, std::shared_ptr<Reach> reach = nullptr);

// Asks for the huge pages that lie wholly inside these addresses.
void AdviseHugePages(int64_t run, Range bytes);

}  // namespace jb
