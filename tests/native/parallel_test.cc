// ParallelFor runs each task once and never deadlocks, wherever it is called from. Also the cuts
// and the tuning that decide on tasks.
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>

#include "base/cpus.h"
#include "base/error.h"
#include "base/even_cut.h"
#include "base/integers.h"
#include "testing.h"

namespace jb::testing {
namespace {

// Plain ints, so that ThreadSanitizer sees any write that the return does not order.
void ExpectEachTaskOnce(Workers& workers, int64_t count) {
  std::vector<int> runs(count);
  ParallelFor(workers, {workers.Threads(), count}, [&](int64_t task) { ++runs[task]; });
  for (int64_t task = 0; task < count; ++task) {
    Expect(runs[task] == 1, "task ", task, " of ", count, " ran ", runs[task], " times");
  }
}

void TestCounts(Workers& workers) {
  for (int64_t count = 0; count < 300; ++count) ExpectEachTaskOnce(workers, count);
}

void TestNested(Workers& workers) {
  for (int round = 0; round < 20; ++round) {
    ParallelFor(workers, {workers.Threads(), 9},
                [&](int64_t task) { ExpectEachTaskOnce(workers, 5 + task); });
  }
}

// XLA runs handlers on the pool itself, so every worker may be a caller at once.
void TestCallersOnTheWorkers(Workers& workers) {
  std::vector<std::future<void>> calls;
  for (int call = 0; call < 64; ++call) {
    auto task =
        std::make_shared<std::packaged_task<void()>>([&] { ExpectEachTaskOnce(workers, 40); });
    calls.push_back(task->get_future());
    workers.Schedule([task] { (*task)(); });
  }
  for (std::future<void>& call : calls) call.get();
}

void TestConcurrentCallers(Workers& workers) {
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 8; ++caller) {
    callers.emplace_back([&] {
      for (int round = 0; round < 30; ++round) ExpectEachTaskOnce(workers, 17);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

void TestEachThreadHasItsOwnTask(Workers& workers) {
  ParallelFor(workers, {workers.Threads(), 500}, [owner = std::thread::id()](int64_t) mutable {
    if (owner == std::thread::id()) owner = std::this_thread::get_id();
    Expect(owner == std::this_thread::get_id(), "two threads share a task's state");
  });
}

void TestExceptionsReachTheCaller(Workers& workers) {
  for (int64_t bad = 0; bad < 40; ++bad) {
    bool caught = false;
    try {
      ParallelFor(workers, {workers.Threads(), 40}, [&](int64_t task) {
        if (task % (bad + 1) == bad) throw std::bad_alloc();
      });
    } catch (const std::bad_alloc&) {
      caught = true;
    }
    Expect(caught, "the exception of task ", bad, " was lost");
  }
}

void TestCuts() {
  for (int64_t count = 0; count < 70; ++count) {
    for (int64_t unit : {1, 3, 14}) {
      for (int64_t n = 1; n < 30; ++n) {
        const EvenCut bounded = EvenCut::AtMost(count, n, unit);
        for (const EvenCut& cut : {EvenCut::Into(count, n, unit), bounded}) {
          int64_t end = 0;
          for (int64_t i = 0; i < cut.pieces(); end = cut[i++].end) {
            Expect(cut[i].begin == end && end % unit == 0 && cut[i].size() > 0, "a bad piece");
            Expect(cut[i].size() <= cut[0].size(), "the first piece is not the longest");
            const int64_t fair = CeilDiv(count, unit) * i / cut.pieces();
            Expect(Within(end / unit - fair, 2), "the first ", i, " pieces have an unfair share");
          }
          Expect(end == count, "the pieces of ", count, " end at ", end);
        }
        Expect(count == 0 || bounded[0].size() <= Max(n, unit), "a piece is too long");
      }
    }
  }
}

void TestTuningRefusesBadValues() {
  const auto refused = [](const char* name, int64_t value) {
    const Tuning* before = &ActiveTuning();
    try {
      SetTuning(name, value);
    } catch (const InvalidInput&) {
      return &ActiveTuning() == before;
    }
    return false;
  };
  Expect(refused("boxes", 1), "an unknown name was taken");
  for (const auto& [name, value, least, most] : kTuningFields) {
    Expect(refused(name, least - 1) && (most == INT64_MAX || refused(name, most + 1)), name);
    Expect(!refused(name, most) && ActiveTuning().*value == most, name, " was not set");
  }
}

void TestHelpersThatStartAfterTheReturn() {
  struct Stalled final : Workers {
    int64_t Threads() const override { return 4; }
    void Schedule(std::function<void()> work) override { queue.push_back(std::move(work)); }
    std::vector<std::function<void()>> queue;
  } workers;
  int runs = 0;
  ParallelFor(workers, {workers.Threads(), 10}, [&](int64_t) { ++runs; });
  Expect(runs == 10 && !workers.queue.empty(), "the caller ran ", runs, " of 10 tasks");
  for (const auto& helper : workers.queue) helper();
  Expect(runs == 10, "late helpers ran tasks again");
}

void TestRecordedShares() {
  struct Recording final : Workers {
    int64_t Threads() const override { return 3; }
    void Schedule(std::function<void()>) override { Expect(false, "a helper was asked for"); }
    LoopTimes* NextRecord() override { return &times; }
    LoopTimes times;
  } workers;
  ExpectEachTaskOnce(workers, 12);
  Expect(workers.times.size() == 3, workers.times.size(), " shares were recorded");
  for (const auto& share : workers.times)
    Expect(share.size() == 4, "a share has ", share.size(), " tasks");
}

void TestQuotas() {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("quota" + std::to_string(getpid()));
  const auto expect = [&](double quota, std::map<std::string, std::string> files) {
    for (const auto& [name, text] : files) {
      fs::create_directories((root / name).parent_path());
      std::ofstream(root / name) << text;
    }
    Expect(CpuQuota(root) == quota, "the quota is ", CpuQuota(root), ", not ", quota);
    fs::remove_all(root);
  };
  const std::string own = "proc/self/cgroup", groups = "sys/fs/cgroup/";
  expect(0, {});
  expect(0, {{own, "0::/\n"}, {groups + "cpu.max", "max 100000\n"}});
  expect(2.5, {{own, "0::/\n"}, {groups + "cpu.max", "250000 100000\n"}});
  expect(0.5, {{own, "0::/a/b\n"},
               {groups + "a/cpu.max", "50000 100000"},
               {groups + "a/b/cpu.max", "9 1"}});
  for (const char* time : {"-1", "300000"}) {
    expect(time[0] == '-' ? 0 : 3, {{own, "5:cpuset:/c\n4:cpu,cpuacct:/docker/c\n"},
                                    {groups + "cpu/cpu.cfs_quota_us", time},
                                    {groups + "cpu/cpu.cfs_period_us", "100000"}});
  }
}

const bool kParallelAdded = AddSuite("parallel", [] {
  for (int threads : {1, 2, 5, 16, 64}) {
    ThreadPool workers(threads);
    TestCounts(workers);
    TestNested(workers);
    TestEachThreadHasItsOwnTask(workers);
    TestExceptionsReachTheCaller(workers);
    TestCallersOnTheWorkers(workers);
    TestConcurrentCallers(workers);
  }
  TestCounts(CallingThread());
  TestHelpersThatStartAfterTheReturn();
  TestRecordedShares();
  TestQuotas();
  TestCuts();
  TestTuningRefusesBadValues();
});

}  // namespace
}  // namespace jb::testing
