#include "base/lingering.h"

#include <atomic>
#include <thread>
#include <utility>

namespace jb {
namespace {

// A yield that takes longer has given this core to other work.
constexpr std::chrono::milliseconds kTimeSlice(1);
constexpr int kSlicesToStayAway = 4;

struct alignas(64) Mailbox {
  enum State { kVacant, kWaiting, kFilling, kFilled };

  bool Change(State from, State to) { return state.compare_exchange_strong(from, to); }

  std::atomic<State> state{kVacant};
  std::function<void()> work;
};

Mailbox& MailboxOf(size_t helper) {
  constexpr size_t kCount = 256;
  // Never destroyed, because XLA's threads may still be running at exit.
  static Mailbox* const all = new Mailbox[kCount];
  return all[helper % kCount];
}

}  // namespace

bool HandOver(size_t helper, std::function<void()>& work) {
  Mailbox& box = MailboxOf(helper);
  if (!box.Change(Mailbox::kWaiting, Mailbox::kFilling)) return false;
  box.work.swap(work);
  box.state.store(Mailbox::kFilled);
  return true;
}

std::function<void()> Linger(size_t helper, std::chrono::microseconds patience) {
  Mailbox& box = MailboxOf(helper);
  auto now = std::chrono::steady_clock::now();
  thread_local std::chrono::steady_clock::time_point contended_until;
  if (now < contended_until || !box.Change(Mailbox::kVacant, Mailbox::kWaiting)) return {};
  const auto end = now + patience;
  while (box.state.load() != Mailbox::kFilled) {
    if (now >= end && box.Change(Mailbox::kWaiting, Mailbox::kVacant)) return {};
    std::this_thread::yield();
    const auto before = std::exchange(now, std::chrono::steady_clock::now());
    if (now - before > kTimeSlice) contended_until = now + kSlicesToStayAway * (now - before);
  }
  std::function<void()> work = std::exchange(box.work, nullptr);
  box.state.store(Mailbox::kVacant);
  return work;
}

}  // namespace jb
