#include "base/parallel.h"

#include <atomic>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "base/even_cut.h"
#include "base/integers.h"
#include "base/lingering.h"

namespace jb {
namespace internal {

// Each thread starts on a contiguous share of the tasks, and then helps with the other shares. So
// it streams through memory, and tends to read what it wrote in the call before.
struct Share {
  std::atomic<int64_t> next;
  int64_t end;
  char gap[64];  // Keeps the next off its cache line, without a slow aligned allocation.
};

struct Progress {
  explicit Progress(const EvenCut& cut) : shares(cut.pieces()) {
    for (int64_t i = 0; i < cut.pieces(); ++i) {
      shares[i].next.store(cut[i].begin, std::memory_order_relaxed);
      shares[i].end = cut[i].end;
    }
  }

  std::vector<Share> shares;
  std::atomic<int64_t> finished{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;  // The first.
};

class Claims {
 public:
  // With `times`, it keeps to its own share.
  Claims(Progress& progress, size_t thread, std::vector<double>* times = nullptr)
      : progress_(progress), thread_(thread), times_(times) {
    if (times) Lap();
  }

  int64_t Next() {
    if (times_ && claimed_ > 0) times_->push_back(Lap());
    for (const size_t count = progress_.shares.size(); turn_ < (times_ ? 1 : count); ++turn_) {
      Share& share = progress_.shares[(thread_ + turn_) % count];
      if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
      const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) return ++claimed_, task;
    }
    return -1;
  }

  // `work` is alive only while a task is unfinished.
  void RunAll(const std::function<void(int64_t, Claims&)>* work) {
    try {
      if (const int64_t first = Next(); first >= 0) (*work)(first, *this);
    } catch (...) {
      if (!progress_.failed.exchange(true)) progress_.failure = std::current_exception();
      while (Next() >= 0) continue;
    }
    progress_.finished.fetch_add(claimed_, std::memory_order_release);
    // Each thread ends its own copy of the task, so that is no serial work.
    if (times_ && !times_->empty()) times_->back() += Lap();
  }

 private:
  double Lap() {
    const auto start = std::exchange(start_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(start_ - start).count();
  }

  Progress& progress_;
  const size_t thread_;
  std::vector<double>* const times_;
  std::chrono::steady_clock::time_point start_;
  size_t turn_ = 0;
  int64_t claimed_ = 0;
};

int64_t NextTask(Claims& claims) { return claims.Next(); }

void ShareTasks(Workers& workers, Workload workload,
                const std::function<void(int64_t, Claims&)>& work) {
  // Shared, because a helper may start after this call has returned.
  const auto progress = std::make_shared<Progress>(EvenCut::Into(workload.tasks, workload.threads));
  LoopTimes* const record = workers.NextRecord();
  if (record) record->reserve(progress->shares.size());
  for (size_t share = 0; record && share < progress->shares.size(); ++share)
    Claims(*progress, share, &record->emplace_back()).RunAll(&work);
  try {
    for (size_t helper = 1; !record && helper < progress->shares.size(); ++helper) {
      std::function<void()> help = [progress, helper, work = &work] {
        Claims(*progress, helper).RunAll(work);
      };
      if (HandOver(helper, help)) continue;
      workers.Schedule([help = std::move(help), helper, patience = workers.Patience()]() mutable {
        for (; help; help = Linger(helper, patience)) help();
      });
    }
  } catch (const std::bad_alloc&) {
    // The threads that did start take over the other shares.
  }
  Claims(*progress, 0).RunAll(&work);
  while (progress->finished.load(std::memory_order_acquire) < workload.tasks) {
    std::this_thread::yield();
  }
  if (progress->failure) std::rethrow_exception(std::exchange(progress->failure, nullptr));
}

}  // namespace internal

static std::mutex records_mutex;
static std::deque<LoopTimes> records;

LoopTimes* NewRecord() {
  const std::lock_guard lock(records_mutex);
  return &records.emplace_back();
}

std::vector<LoopTimes> TakeRecords() {
  const std::lock_guard lock(records_mutex);
  const std::deque<LoopTimes> all = std::exchange(records, {});
  return {all.begin(), all.end()};
}

Workers& CallingThread() {
  static struct Alone final : Workers {
    int64_t Threads() const override { return 1; }
    void Schedule(std::function<void()> work) override { work(); }
  } workers;
  return workers;
}

}  // namespace jb
