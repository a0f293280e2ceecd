// Shares independent tasks among borrowed threads.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <vector>

namespace jb {

// The seconds that each task took, for each thread's share of one parallel loop.
using LoopTimes = std::vector<std::vector<double>>;

// The process keeps these until they are taken, for a model of more threads than there are cores.
LoopTimes* NewRecord();
std::vector<LoopTimes> TakeRecords();

class Workers {
 public:
  virtual ~Workers() = default;
  virtual int64_t Threads() const = 0;
  virtual void Schedule(std::function<void()> work) = 0;
  // How long a helper waits for more work before it returns to its pool.
  virtual std::chrono::microseconds Patience() const { return {}; }
  // Unless it is null, the caller runs all shares in turn, and puts their times there.
  virtual LoopTimes* NextRecord() { return nullptr; }
};

// No helpers at all.
Workers& CallingThread();

struct Workload {
  int64_t threads, tasks;
};

namespace internal {

// The tasks that one thread gets.
class Claims;
// Returns -1 once none is left.
int64_t NextTask(Claims& claims);
// Calls work(first task, claims) on each thread that gets a task.
void ShareTasks(Workers& workers, Workload workload,
                const std::function<void(int64_t, Claims&)>& work);

}  // namespace internal

// Calls task(i) for each i in [0, workload.tasks), and returns when all have ended. Each thread
// calls its own copy of `task`, which may so keep state from one index to the next. If a task
// throws, some others are skipped and the caller gets the exception.
//
// The caller works too and never waits for a task that has not started, so this is safe on one of
// the workers' own threads.
template <class Task>
void ParallelFor(Workers& workers, Workload workload, Task task) {
  if (workload.threads <= 1 || workload.tasks <= 1) {
    for (int64_t i = 0; i < workload.tasks; ++i) task(i);
    return;
  }
  internal::ShareTasks(workers, workload, [&task](int64_t first, internal::Claims& claims) {
    Task copy = task;
    for (int64_t i = first; i >= 0; i = NextTask(claims)) copy(i);
  });
}

}  // namespace jb
