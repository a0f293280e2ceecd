// Copies and zeros evenly spaced runs of one length.
#include "move/kernels/runs.h"

namespace jb::JB_ISA {
namespace {

// The source of runs of padding.
alignas(kLineBytes) constexpr char kPadding[kLongCopyBytes] = {};

JB_INLINE void PrefetchBoth(const char* dst, const char* src, Lead lead) {
  Prefetch(src, lead.src), Prefetch(dst, lead.dst);
}

// Writes at least kLongCopyBytes, with aligned stores. The mask applies to the source's offsets.
JB_INLINE void WriteLongRun(char* dst, const char* src, int64_t mask, int64_t bytes, bool streaming,
                            Lead lead) {
  const auto source = [=](int64_t at) JB_INLINE_LAMBDA { return src + (at & mask); };
  const auto write_lines = [&](auto streams, auto prefetches) JB_INLINE_LAMBDA {
    const auto write = [&](int64_t at, int count) JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int i = 0; i < count; i += kVectorBytes) {
        if (prefetches.value && i % kLineBytes == 0) Prefetch(source(at) + i, lead.src);
        if (prefetches.value && i % kLineBytes == 0 && !streams.value)
          Prefetch(dst + at + i, lead.dst);
        Store(dst + at + i, Load(source(at) + i), streams.value);
      }
    };
    // A line that gets both plain and streaming stores takes many times as long.
    const auto write_end = [&](int64_t at, int64_t count, int64_t line) JB_INLINE_LAMBDA {
      if constexpr (streams.value) return CopyShort<kLineBytes / 2>(dst + at, source(at), count);
      if constexpr (prefetches.value) PrefetchBoth(dst + line, source(line), lead);
      CopyExactly<kLineBytes>(dst + line, source(line));
    };
    int64_t at = -Address(dst) % kLineBytes;
    if (at) write_end(0, at, 0);
    for (; at + kLongCopyBytes <= bytes; at += kLongCopyBytes) write(at, kLongCopyBytes);
    JB_UNROLL
    for (int length = kLongCopyBytes / 2; length >= kLineBytes; length /= 2) {
      if (at + length <= bytes) write(at, length), at += length;
    }
    if (at < bytes) write_end(at, bytes - at, bytes - kLineBytes);
  };
  if (streaming) return write_lines(Constant<true>{}, Constant<true>{});
  lead.src | lead.dst ? write_lines(Constant<false>{}, Constant<true>{})
                      : write_lines(Constant<false>{}, Constant<false>{});
}

// Calls copy(dst, src) for each run of about kBytes, which it prefetches unless that is 0.
template <int kBytes, class Copy>
JB_INLINE void ForEachRun(const Runs& given, const Copy& copy) {
  constexpr int kTogether = kBytes ? 4 : 1;
  Runs runs = given;
  if (!runs.src)
    runs.src = kPadding, runs.inner.src_stride = runs.outer.src_stride = runs.lead.src = 0;
  const Runs::Loop outer = runs.outer;
  for (int64_t line = 0; line < outer.count; ++line) {
    uintptr_t dst = Address(runs.dst) + line * outer.dst_stride;
    uintptr_t src = Address(runs.src) + line * outer.src_stride;
    // Short runs of two lines may share those of the cache, so they are copied together.
    const bool is_pair = kBytes && kBytes < kLineBytes && ++line < outer.count;
    const auto one = [&](uintptr_t to, uintptr_t from, bool prefetches) JB_INLINE_LAMBDA {
      JB_UNROLL
      for (int at = 0; prefetches && at < kBytes; at += kLineBytes)
        Prefetch(from + runs.lead.src + at), Prefetch(to + runs.lead.dst + at);
      copy(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from));
    };
    const auto next = [&](bool prefetches) JB_INLINE_LAMBDA {
      one(dst, src, prefetches);
      if (is_pair) one(dst + outer.dst_stride, src + outer.src_stride, prefetches);
      dst = Opaque(dst + runs.inner.dst_stride);
      src = Opaque(src + runs.inner.src_stride);
    };
    const auto all = [&](auto prefetches) JB_INLINE_LAMBDA {
      int64_t left = runs.inner.count;
      for (; left >= kTogether; left -= kTogether) {
        JB_UNROLL
        for (int i = 0; i < kTogether; ++i) next(prefetches && (i == 0 || kBytes > kGranuleBytes));
      }
      if (left & 2) next(prefetches), next(prefetches);
      if (left & 1) next(prefetches);
    };
    kBytes && (runs.lead.src | runs.lead.dst) ? all(Constant<true>{}) : all(Constant<false>{});
  }
}

template <int kBytes>
void CopyExactRuns(const Runs& runs) {
  ForEachRun<kBytes>(
      runs, [](char* dst, const char* src) JB_INLINE_LAMBDA { CopyExactly<kBytes>(dst, src); });
}

// For up to twice kBytes.
template <int kBytes>
void CopyRunsByEnds(const Runs& runs) {
  ForEachRun<2 * kBytes>(runs, [bytes = runs.bytes](char* dst, const char* src)
                                   JB_INLINE_LAMBDA { CopyEnds<kBytes>(dst, src, bytes); });
}

void CopyMiddlingRuns(const Runs& runs) {
  const int64_t last = runs.bytes - kVectorBytes;
  ForEachRun<0>(runs, [last, lead = runs.lead](char* dst, const char* src) JB_INLINE_LAMBDA {
    const auto copy = [&](int64_t at) JB_INLINE_LAMBDA {
      if (lead.src | lead.dst) PrefetchBoth(dst + at, src + at, lead);
      Store(dst + at, Load(src + at));
    };
    for (int64_t at = 0; at < last; at += kVectorBytes) copy(at);
    copy(last);
  });
}

void CopyLongRuns(const Runs& runs) {
  const bool by_library = runs.bytes >= kLibraryCopyBytes && !runs.streaming;
  ForEachRun<0>(runs, [runs, by_library](char* dst, const char* src) JB_INLINE_LAMBDA {
    if (by_library) {
      runs.src ? __builtin_memcpy(dst, src, runs.bytes) : __builtin_memset(dst, 0, runs.bytes);
    } else {
      const int64_t mask = runs.src ? -1 : 0;  // Zeros are read from one place.
      WriteLongRun(dst, src, mask, runs.bytes, runs.streaming,
                   {runs.lead.src & mask, runs.lead.dst});
    }
  });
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
  return bytes < kLongCopyBytes ? ShortCopierOf(bytes) : CopyLongRuns;
}

void StreamRun(char* dst, const char* src, int64_t bytes) {
  CopierOf(bytes)({dst, src, bytes, {1, 0, 0}, {1, 0, 0}, true, {}});
}

}  // namespace jb::JB_ISA
