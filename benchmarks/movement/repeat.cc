// Times one of the library's handlers beside memcpy from inside a custom call, which leaves XLA's
// dispatch out of the figure.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

constexpr int kTurns = 15;
constexpr int kCallsPerTurn = 8;

struct alignas(4096) Page {
  char bytes[4096] = {1};
};

template <class Work>
double SecondsPerCall(Work work) {
  work();  // The other rival's data is in the cache.
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCallsPerTurn; ++i) work();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / kCallsPerTurn;
}

double Median(double (&seconds)[kTurns]) {
  std::sort(seconds, seconds + kTurns);
  return seconds[kTurns / 2];
}

}  // namespace

extern "C" {

// cache.py sets the first two before a call, and reads the others after it.
struct Repeat {
  XLA_FFI_Handler* handler;
  int64_t bytes;
  double handler_seconds, memcpy_seconds;
} benchmark_repeat;

XLA_FFI_Error* BenchmarkRepeat(XLA_FFI_CallFrame* frame) {
  Repeat& repeat = benchmark_repeat;
  XLA_FFI_Error* const error = repeat.handler(frame);
  const auto* const extension = frame->extension_start;
  if (error || (extension && extension->type == XLA_FFI_Extension_Metadata)) return error;

  std::vector<Page> src(repeat.bytes / sizeof(Page) + 1), dst(src.size());
  auto* volatile copy = std::memcpy;  // Or the compiler would drop the repeats.
  double handled[kTurns], copied[kTurns];
  for (int turn = 0; turn < kTurns; ++turn) {
    handled[turn] = SecondsPerCall([&] { repeat.handler(frame); });
    copied[turn] = SecondsPerCall([&] { copy(dst.data(), src.data(), repeat.bytes); });
  }
  repeat.handler_seconds = Median(handled);
  repeat.memcpy_seconds = Median(copied);
  return nullptr;
}

}  // extern "C"
