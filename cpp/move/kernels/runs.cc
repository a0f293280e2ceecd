// Copies and zeros evenly spaced runs of one length.
#include "move/kernels/runs.h"

namespace jb::JB_ISA {
namespace {

// Calls copy(dst, src) for each run, kTogether to a pass of the loop.
template <int kTogether, class Copy>
JB_INLINE void ForEachRun(const Runs& given, Prefetcher& outer, const Copy& copy) {
  Runs runs = given;
  if (!runs.src) runs.src = kZeros, runs.src_stride = runs.line_src = 0;
  Prefetcher prefetcher = outer;
  for (int64_t line = 0; line < runs.lines; ++line) {
    uintptr_t dst = Address(runs.dst) + line * runs.line_dst;
    uintptr_t src = Address(runs.src) + line * runs.line_src;
    const auto next = [&]() JB_INLINE_LAMBDA {
      copy(reinterpret_cast<char*>(dst), reinterpret_cast<const char*>(src));
      dst = Opaque(dst + runs.dst_stride);
      src = Opaque(src + runs.src_stride);
    };
    int64_t left = runs.count;
    for (; left >= kTogether; left -= kTogether) {
      prefetcher.Written(kTogether * runs.bytes);
      JB_UNROLL
      for (int i = 0; i < kTogether; ++i) next();
    }
    if constexpr (kTogether > 1) {
      prefetcher.Written(left * runs.bytes);
      if (left & 2) next(), next();
      if (left & 1) next();
    }
  }
  outer = prefetcher;
}

template <int kBytes>
void CopyExactRuns(const Runs& runs, Prefetcher& prefetcher) {
  ForEachRun<4>(runs, prefetcher,
                [](char* dst, const char* src) JB_INLINE_LAMBDA { CopyExactly<kBytes>(dst, src); });
}

// For up to twice kBytes.
template <int kBytes>
void CopyRunsByEnds(const Runs& runs, Prefetcher& prefetcher) {
  ForEachRun<4>(runs, prefetcher,
                [bytes = runs.bytes](char* dst, const char* src)
                    JB_INLINE_LAMBDA { CopyEnds<kBytes>(dst, src, bytes); });
}

void CopyMiddlingRuns(const Runs& runs, Prefetcher& prefetcher) {
  ForEachRun<1>(runs, prefetcher,
                [bytes = runs.bytes](char* dst, const char* src)
                    JB_INLINE_LAMBDA { CopyShortRun(dst, src, bytes); });
}

void CopyLongRuns(const Runs& given, Prefetcher& outer) {
  const Runs runs = given;
  Prefetcher prefetcher = outer;
  for (int64_t line = 0; line < runs.lines; ++line) {
    for (int64_t i = 0; i < runs.count; ++i) {
      char* dst = runs.dst + line * runs.line_dst + i * runs.dst_stride;
      if (runs.src) {
        const char* src = runs.src + line * runs.line_src + i * runs.src_stride;
        CopyLongRun(dst, src, runs.bytes, runs.streaming, prefetcher);
      } else {
        ZeroLongRun(dst, runs.bytes, runs.streaming, prefetcher);
      }
    }
  }
  outer = prefetcher;
}

template <int kBytes = 1>
RunCopier* ShortCopierOf(int64_t bytes) {
  if (bytes == kBytes) return CopyExactRuns<kBytes>;
  if constexpr (kBytes > 1) {
    if (bytes < 2 * kBytes) return CopyRunsByEnds<kBytes>;
  }
  if constexpr (kBytes < 2 * kVectorBytes) return ShortCopierOf<2 * kBytes>(bytes);
  return CopyMiddlingRuns;
}

}  // namespace

RunCopier* CopierOf(int64_t bytes) {
  return bytes < kPaceBytes ? ShortCopierOf(bytes) : CopyLongRuns;
}

int64_t Prefetcher::CrossRanges(Cursor& cursor) {
  int64_t bytes = kPaceBytes;
  for (uintptr_t at = cursor.at, end = cursor.end;; ++cursor.next) {
    const uintptr_t stop = end < at + bytes ? end : at + bytes;
    for (; at < stop; at += kLineBytes, bytes -= kLineBytes) Prefetch<kSecondLevel>(at);
    if (at < end) {
      cursor.at = at;
      cursor.end = end;
      return cursor.pace;
    }
    if (cursor.next == cursor.last) break;
    at = (cursor.base + cursor.next->begin) & -uintptr_t{kLineBytes};
    end = cursor.base + cursor.next->end;
  }
  cursor = {};
  return kEndless;
}

void StreamRun(char* dst, const char* src, int64_t bytes, Lookahead& lookahead) {
  Prefetcher prefetcher(lookahead);
  CopyRun(dst, src, bytes, true, prefetcher);
}

}  // namespace jb::JB_ISA
