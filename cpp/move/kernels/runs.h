// Copies and zeros runs of bytes, and prefetches at their pace.
#pragma once

#include <cstdint>

#include "move/kernels/arguments.h"
#include "simd/memory.h"

namespace jb::JB_ISA {

// Works through a Lookahead at the pace of a kernel's stores.
class Prefetcher {
 public:
  JB_INLINE explicit Prefetcher(Lookahead& lookahead)
      : lookahead_(&lookahead), credit_(lookahead.src.next || lookahead.dst.next ? 0 : INT64_MAX) {}

  JB_INLINE void Written(int64_t bytes) {
    for (credit_ -= bytes; credit_ < 0; credit_ += kPaceBytes) {
      Advance(lookahead_->src);
      Advance(lookahead_->dst);
    }
  }

 private:
  JB_INLINE static void Advance(Cursor& cursor) {
    const uintptr_t at = cursor.at;
    if (at + kPaceBytes <= cursor.end && cursor.pace == kEvenPace) {
      cursor.at = at + kPaceBytes;
      JB_UNROLL
      for (int i = 0; i < kPaceBytes; i += kLineBytes) Prefetch(at + i);
    } else if (cursor.next) {
      AdvanceSlowly(cursor);
    }
  }

  [[gnu::noinline]] static void AdvanceSlowly(Cursor& cursor) {
    int64_t bytes = cursor.pace * (kPaceBytes / kEvenPace);
    for (uintptr_t at = cursor.at, end = cursor.end;; ++cursor.next) {
      const uintptr_t stop = end < at + bytes ? end : at + bytes;
      for (; at < stop; at += kLineBytes, bytes -= kLineBytes) Prefetch(at);
      if (at < end) {
        cursor.at = at;
        cursor.end = end;
        return;
      }
      if (cursor.next == cursor.last) break;
      at = (cursor.base + cursor.next->begin) & -uintptr_t{kLineBytes};
      end = cursor.base + cursor.next->end;
    }
    cursor = {};
  }

  Lookahead* lookahead_;
  int64_t credit_;  // What may be written before the next prefetches.
};

// Writes `bytes` >= kVectorBytes bytes, taking the vector at each offset from `read`.
template <class Read>
JB_INLINE void WriteShortRun(char* dst, int64_t bytes, const Read& read) {
  const int64_t last = bytes - kVectorBytes;
  for (int64_t at = 0; at < last; at += kVectorBytes) Store(dst + at, read(at));
  Store(dst + last, read(last));
}

// The same for at least kPaceBytes, with aligned stores and its own prefetching.
template <class Read>
JB_INLINE void WriteLongRun(char* dst, int64_t bytes, bool streaming, Prefetcher& prefetcher,
                            const Read& read) {
  const int64_t head = -Address(dst) % kLineBytes;
  for (int64_t at = 0; at < head; at += kVectorBytes) Store(dst + at, read(at));
  int64_t at = head;
  const auto write = [&](int count) JB_INLINE_LAMBDA {
    JB_UNROLL
    for (int i = 0; i < count; ++i, at += kVectorBytes) Store(dst + at, read(at), streaming);
  };
  while (at + kPaceBytes <= bytes) {
    prefetcher.Written(kPaceBytes);
    write(kPaceBytes / kVectorBytes);
  }
  prefetcher.Written(bytes - at + head);
  while (at + kLineBytes <= bytes) write(kLineBytes / kVectorBytes);
  for (; at < bytes; at += kVectorBytes) {
    const int64_t last = Min(at, bytes - kVectorBytes);
    Store(dst + last, read(last));
  }
}

// Calls body(copy) with the fastest copy(dst, src) for runs of less than kPaceBytes.
template <int kBytes = 1, class Body>
JB_INLINE void WithShortCopier(int64_t bytes, const Body& body) {
  if constexpr (kBytes < kVectorBytes) {
    if (bytes >= 2 * kBytes) return WithShortCopier<2 * kBytes>(bytes, body);
  }
  if constexpr (kBytes == kVectorBytes) {
    if (bytes > 2 * kBytes) {
      return body([=](char* dst, const char* src) JB_INLINE_LAMBDA {
        WriteShortRun(dst, bytes, [=](int64_t at) JB_INLINE_LAMBDA { return Load(src + at); });
      });
    }
  }
  if (bytes == kBytes) {
    body([](char* dst, const char* src) JB_INLINE_LAMBDA { CopyExactly<kBytes>(dst, src); });
  } else if constexpr (kBytes > 1) {
    body([=](char* dst, const char* src) JB_INLINE_LAMBDA { CopyEnds<kBytes>(dst, src, bytes); });
  }
}

JB_INLINE void CopyLongRun(char* dst, const char* src, int64_t bytes, bool streaming,
                           Prefetcher& prefetcher) {
  WriteLongRun(dst, bytes, streaming, prefetcher,
               [=](int64_t at) JB_INLINE_LAMBDA { return Load(src + at); });
}

JB_INLINE void CopyRun(char* dst, const char* src, int64_t bytes, bool streaming,
                       Prefetcher& prefetcher) {
  if (bytes < kVectorBytes) {
    CopyShort<kVectorBytes / 2>(dst, src, bytes);
  } else if (bytes < kPaceBytes) {
    WriteShortRun(dst, bytes, [=](int64_t at) JB_INLINE_LAMBDA { return Load(src + at); });
  } else {
    CopyLongRun(dst, src, bytes, streaming, prefetcher);
  }
}

// Copies from the stage, past the cache.
void StreamRun(char* dst, const char* src, int64_t bytes);

// Calls copy(dst, src) for `count` runs of `bytes`.
template <class Copy>
JB_INLINE void CopyShortRuns(char* dst, uintptr_t src, int64_t count, int64_t dst_stride,
                             int64_t src_stride, int64_t bytes, Prefetcher& prefetcher,
                             const Copy& copy) {
  const auto next = [&](int runs) JB_INLINE_LAMBDA {
    prefetcher.Written(runs * bytes);
    JB_UNROLL
    for (int i = 0; i < runs; ++i, dst += dst_stride, src += src_stride) {
      copy(dst = Opaque(dst), reinterpret_cast<const char*>(src = Opaque(src)));
    }
  };
  for (; count >= 4; count -= 4) next(4);
  if (count & 2) next(2);
  if (count & 1) next(1);
}

// The source of short runs of padding.
alignas(kLineBytes) inline constexpr char kZeros[kPaceBytes] = {};

JB_INLINE void ZeroRun(char* dst, int64_t bytes, bool streaming, Prefetcher& prefetcher) {
  const auto zeros = [](int64_t) JB_INLINE_LAMBDA { return Bytes<>{}; };
  if (bytes < kVectorBytes) {
    CopyShort<kVectorBytes / 2>(dst, kZeros, bytes);
  } else if (bytes < kPaceBytes) {
    WriteShortRun(dst, bytes, zeros);
  } else {
    WriteLongRun(dst, bytes, streaming, prefetcher, zeros);
  }
}

}  // namespace jb::JB_ISA
