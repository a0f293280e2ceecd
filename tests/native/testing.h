// What the native tests share: checks, a thread pool and seeded choices.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <initializer_list>
#include <iostream>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "base/parallel.h"
#include "cpu/kernels.h"
#include "cpu/tuning.h"
#include "suites.h"

namespace jb::testing {

template <class... Words>
void Expect(bool holds, const Words&... words) {
  if (holds) return;
  ((std::cerr << "FAILED on " << ActiveKernels().isa << ": ") << ... << words) << std::endl;
  std::abort();
}

// With just the features that each microkernel needs, if the CPU has them, the fastest last.
template <class Body>
void ForEachIsa(const Body& body) {
  std::set<Features> all;
  for (const Microkernel& row : AllMicrokernels()) all.insert(row.needs);
  for (const Features needs : all) {
    AllowFeatures(needs);
    if (ActiveFeatures() == needs) body();
  }
  AllowFeatures(FeaturesUpTo("avx512"));
}

// Emulators and ThreadSanitizer run a share of the seeded problems.
inline int ScaledCount(int count) {
  const char* percent = std::getenv("JAX_BLOCKED_TEST_PERCENT");
  return percent ? count * std::atoi(percent) / 100 : count;
}

class ThreadPool final : public Workers {
 public:
  explicit ThreadPool(int threads) : size_(threads) {
    while (threads--) workers_.emplace_back([this] { Work(); });
  }
  // Runs what is still queued.
  ~ThreadPool() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  int64_t Threads() const override { return size_; }
  std::chrono::microseconds Patience() const override {
    return std::chrono::microseconds(size_ % 2 * 50);
  }
  void Schedule(std::function<void()> work) override {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    changed_.notify_one();
  }

 private:
  void Work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
      if (queue_.empty()) return;
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
    }
  }

  const int size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

// Pools of few threads and of many, whose counts divide little.
class ThreadPools {
 public:
  Workers& operator[](uint64_t choice) { return pools_[choice % std::size(pools_)]; }

 private:
  ThreadPool pools_[7] = {ThreadPool(1), ThreadPool(2),  ThreadPool(3), ThreadPool(4),
                          ThreadPool(7), ThreadPool(16), ThreadPool(64)};
};

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}
  uint64_t Bits() { return engine_(); }
  // Both ends are included.
  int64_t Between(int64_t low, int64_t high) { return low + Bits() % (high - low + 1); }
  bool OneIn(int n) { return Bits() % n == 0; }
  int64_t Of(std::initializer_list<int64_t> values) {
    return values.begin()[Bits() % values.size()];
  }

 private:
  std::mt19937_64 engine_;
};

// This CPU's tuning, mostly changed so that small tensors reach every path.
inline void VaryTuning(Random& random) {
  static const Tuning usual = ActiveTuning();
  Tuning tuning = usual;
  if (random.OneIn(3)) tuning.threaded_bytes = tuning.task_bytes = tuning.thread_operations = 1;
  if (random.OneIn(2)) tuning.prefetch_bytes = 0;
  if (random.OneIn(2)) tuning.tiled_table_bytes = tuning.gather_setup_bytes = 0;
  if (random.OneIn(3)) tuning.streaming_bytes = 0;
  if (random.OneIn(2)) tuning.streamed_run_bytes = 0;
  if (random.OneIn(3)) tuning.box_bytes = tuning.streamed_box_bytes = random.Of({64, 700, 4096});
  if (random.OneIn(2)) {
    for (const auto& [name, value, least, most] : kTuningFields) {
      const int64_t low = std::min(least + random.Between(0, 40), most);
      if (random.OneIn(3)) tuning.*value = random.Of({least, least + 1, low, most});
    }
  }
  SetTuning(tuning);
}

}  // namespace jb::testing
