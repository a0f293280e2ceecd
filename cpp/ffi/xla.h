// XLA's threads as Workers.
#pragma once

#include <functional>
#include <utility>

#include "base/cpus.h"
#include "base/integers.h"
#include "base/parallel.h"
#include "cpu/tuning.h"
#include "xla/ffi/api/ffi.h"

namespace jb {

namespace ffi = xla::ffi;

class XlaWorkers final : public Workers {
 public:
  explicit XlaWorkers(ffi::ThreadPool& threads) : threads_(threads) {}
  int64_t Threads() const override {
    if (tuning_.modelled_threads) return tuning_.modelled_threads;
    return Min(threads_.num_threads(),
               tuning_.most_threads ? tuning_.most_threads : UsableCpus().count);
  }
  void Schedule(std::function<void()> work) override { threads_.Schedule(std::move(work)); }
  std::chrono::microseconds Patience() const override {
    return std::chrono::microseconds(UsableCpus().has_quota ? 0 : kLingeringMicroseconds);
  }
  LoopTimes* NextRecord() override { return tuning_.modelled_threads ? NewRecord() : nullptr; }

 private:
  ffi::ThreadPool& threads_;
  const Tuning& tuning_ = ActiveTuning();
};

// The handler that makes each call's state, when a program is compiled.
XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame);

// The XLA FFI handler of CallTargets()[target].
XLA_FFI_Handler* XlaHandler(size_t target);

}  // namespace jb
