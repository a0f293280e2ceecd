#include "base/huge_pages.h"

#include <sys/mman.h>

#include <chrono>

namespace jb {

#if defined(MADV_HUGEPAGE)
void AdviseHugePages(const char* data, int64_t bytes, int64_t recycled_microseconds) {
  constexpr uintptr_t kHugePage = 2 << 20;
  struct Advice {
    uintptr_t begin, end;
    std::chrono::steady_clock::time_point time;
  };
  thread_local Advice recent[8];
  thread_local unsigned given = 0;

  const uintptr_t begin = reinterpret_cast<uintptr_t>(data), end = begin + bytes;
  const auto now = std::chrono::steady_clock::now();
  for (const Advice& advice : recent) {
    if (advice.begin == begin && advice.end == end &&
        now - advice.time < std::chrono::microseconds(recycled_microseconds)) {
      return;
    }
  }
  recent[given++ % 8] = {begin, end, now};
  const uintptr_t first = begin & -kHugePage, last = (end + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}
#else
void AdviseHugePages(const char*, int64_t, int64_t) {}
#endif

}  // namespace jb
