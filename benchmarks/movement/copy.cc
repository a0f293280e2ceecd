// The benchmark's limit: a threaded copy inside a custom call.
#include <algorithm>
#include <cstring>

#include "ffi/xla.h"
#include "simd/memory.h"

namespace jb::JB_ISA {
namespace {

enum Method { kMemcpy, kVectorLoop, kStreaming };

void CopyRange(char* dst, const char* src, int64_t bytes, int64_t method) {
  int64_t at = 0;
  if (method != kMemcpy && Address(dst) % kVectorBytes == 0) {
    for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
      Store(dst + at, Load(src + at), method == kStreaming);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
  }
  std::memcpy(dst + at, src + at, bytes - at);
}

ffi::Error Copy(ffi::ThreadPool threads, ffi::BufferR1<ffi::U8> src, ffi::BufferR0<ffi::S32> method,
                ffi::ResultBufferR1<ffi::U8> dst) {
  constexpr int64_t kTaskBytes = 256 << 10;
  const int64_t bytes = std::min(src.size_bytes(), dst->size_bytes());
  XlaWorkers workers(threads);
  ParallelFor(workers, {workers.Threads(), CeilDiv(bytes, kTaskBytes)}, [&](int64_t task) {
    const int64_t at = task * kTaskBytes;
    CopyRange(static_cast<char*>(dst->untyped_data()) + at,
              static_cast<const char*>(src.untyped_data()) + at, std::min(kTaskBytes, bytes - at),
              *method.typed_data());
  });
  return ffi::Error::Success();
}

ffi::Error Nothing(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(BenchmarkNothing, Nothing,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(BenchmarkCopy, Copy,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR1<ffi::U8>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR1<ffi::U8>>());

}  // namespace jb::JB_ISA
