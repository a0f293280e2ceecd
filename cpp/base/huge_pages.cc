#include "base/huge_pages.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

namespace jb {
namespace {

// Buffers without a gap between them. The earliest result among them learns their reach.
struct Covered {
  int64_t begin, anchor, order;
  std::shared_ptr<Reach> reach;
};

// Two allocations can adjoin only without a header between them, and then at the edge of a page.
bool Joins(int64_t end, int64_t begin) { return end > begin || (end == begin && end % 4096 != 0); }

}  // namespace

void NoteBuffer(int64_t run, Range bytes, std::shared_ptr<Reach> reach) {
  // Of the latest run. Runs that overlap in time only learn less.
  static struct Run {
    std::mutex mutex;
    int64_t id = 0, buffers = 0;
    std::map<int64_t, Covered> by_end;
  }& latest = *new Run;
  const std::lock_guard lock(latest.mutex);
  if (latest.id != run) latest.id = run, latest.by_end.clear();

  Covered joined = {bytes.begin, bytes.begin, reach ? latest.buffers++ : INT64_MAX,
                    std::move(reach)};
  auto next = latest.by_end.lower_bound(bytes.begin);
  if (next != latest.by_end.end() && !Joins(next->first, bytes.begin)) ++next;
  while (next != latest.by_end.end() && Joins(bytes.end, next->second.begin)) {
    bytes = {Min(bytes.begin, next->second.begin), Max(bytes.end, next->first)};
    if (next->second.order < joined.order) joined = next->second;
    next = latest.by_end.erase(next);
  }
  joined.begin = bytes.begin;
  if (joined.reach) {
    joined.reach->before = Max(joined.reach->before, joined.anchor - bytes.begin);
    joined.reach->after = Max(joined.reach->after, bytes.end - joined.anchor);
  }
  latest.by_end.emplace(bytes.end, std::move(joined));
}

void AdviseHugePages([[maybe_unused]] int64_t run, [[maybe_unused]] Range bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t first = (bytes.begin + kHugePage - 1) & -kHugePage, last = bytes.end & -kHugePage;
  // Most of a run's results lie in one block.
  thread_local int64_t latest_run;
  thread_local Range advised;
  if (first >= last || (run == latest_run && advised.begin <= first && last <= advised.end)) return;
  if (run != latest_run || last - first >= advised.size())
    latest_run = run, advised = {first, last};
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jb
