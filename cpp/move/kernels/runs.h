// Copies and zeros runs of bytes.
#pragma once

#include <cstdint>

#include "move/kernels/arguments.h"
#include "simd/memory.h"

namespace jb::JB_ISA {

JB_INLINE void PrefetchBoth(const char* dst, const char* src, Lead lead) {
  Prefetch(src, lead.src), Prefetch(dst, lead.dst);
}

// The source of runs of padding.
alignas(kLineBytes) inline constexpr char kZeros[kLongCopyBytes] = {};

// For `bytes` >= kVectorBytes.
JB_INLINE void CopyShortRun(char* dst, const char* src, int64_t bytes, Lead lead) {
  const int64_t last = bytes - kVectorBytes;
  for (int64_t at = 0; at < last; at += kVectorBytes) {
    if (lead.src | lead.dst) PrefetchBoth(dst + at, src + at, lead);
    Store(dst + at, Load(src + at));
  }
  if (lead.src | lead.dst) PrefetchBoth(dst + last, src + last, lead);
  Store(dst + last, Load(src + last));
}

// Without a source it writes zeros.
void CopyLongRun(char* dst, const char* src, int64_t bytes, bool streaming, Lead lead);

JB_INLINE void CopyRun(char* dst, const char* src, int64_t bytes, bool streaming, Lead lead) {
  if (bytes < kVectorBytes) {
    CopyShort<kVectorBytes / 2>(dst, src, bytes);
  } else if (bytes < kLongCopyBytes) {
    CopyShortRun(dst, src, bytes, lead);
  } else {
    CopyLongRun(dst, src, bytes, streaming, lead);
  }
}

// Copies from the scratch, past the cache.
void StreamRun(char* dst, const char* src, int64_t bytes);

// Lines of evenly spaced runs, which are zeros without a source.
struct Runs {
  char* dst;
  const char* src;
  int64_t count, dst_stride, src_stride;
  int64_t lines, line_dst, line_src;
  int64_t bytes;
  bool streaming;  // For long runs.
  Lead lead;
};
using RunCopier = void(const Runs& runs);
RunCopier* CopierOf(int64_t bytes);

}  // namespace jb::JB_ISA
