// The policy for huge pages.
#pragma once

#include <cstdint>

namespace jb {

// Asks for huge pages around a result that is about to be written. XLA maps large results, and the
// block that all its temporaries share, afresh for each run, and faulting those in as small pages
// takes longer than a kernel does.
//
// Nothing is asked for a result that this thread advised within `recycled_microseconds`: a block
// that large takes longer to come round, so this is a recycled buffer whose pages are there.
void AdviseHugePages(const char* data, int64_t bytes, int64_t recycled_microseconds);

}  // namespace jb
