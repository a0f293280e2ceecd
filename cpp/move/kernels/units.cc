// Runs a permute's transfers one by one.
#include "move/kernels/place.h"
#include "move/kernels/runs.h"

namespace jb::JB_ISA {
namespace {

template <class Copy>
[[gnu::noinline]] void ForEachShortUnit(const Transfer* transfers, int64_t count,
                                        const Stretch stretch, int64_t first_byte, int64_t bytes,
                                        Lookahead& lookahead, const Copy copy) {
  Prefetcher prefetcher(lookahead, false);
  const int64_t pace = PaceOf(bytes);
  if (stretch.pixels == 1 && stretch.first_pixel == 0 && first_byte == 0) {
    return PacedLoop(count, bytes, pace, prefetcher, [&](int64_t i) JB_INLINE_LAMBDA {
      const Transfer& transfer = transfers[i];
      copy(At(transfer.to, stretch),
           transfer.from.buffer == kPadding ? kZeros : At(transfer.from, stretch));
    });
  }
  for (const Transfer* transfer = transfers; transfer < transfers + count; ++transfer) {
    char* dst = At(transfer->to, stretch, stretch.first_pixel) + first_byte;
    const char* src = transfer->from.buffer == kPadding
                          ? kZeros
                          : At(transfer->from, stretch, stretch.first_pixel) + first_byte;
    const int64_t dst_stride = transfer->to.pixel_stride, src_stride = transfer->from.pixel_stride;
    PacedLoop(stretch.pixels, bytes, pace, prefetcher, [&](int64_t i) JB_INLINE_LAMBDA {
      copy(dst + i * dst_stride, src + i * src_stride);
    });
  }
}

void TransferLongUnits(const Transfer* transfers, int64_t count, const Stretch stretch,
                       int64_t first_byte, int64_t bytes, Lookahead& lookahead) {
  Prefetcher prefetcher(lookahead, stretch.streaming);
  for (const Transfer* transfer = transfers; transfer < transfers + count; ++transfer) {
    for (int64_t i = 0; i < stretch.pixels; ++i) {
      char* dst = At(transfer->to, stretch, stretch.first_pixel + i) + first_byte;
      if (transfer->from.buffer != kPadding) {
        const char* src = At(transfer->from, stretch, stretch.first_pixel + i) + first_byte;
        CopyLongRun(dst, src, bytes, stretch.streaming, prefetcher);
      } else {
        ZeroRun(dst, bytes, stretch.streaming, prefetcher);
      }
    }
  }
}

}  // namespace

void TransferUnits(const Transfer* transfers, int64_t count, const Stretch& stretch,
                   int64_t first_byte, int64_t bytes, Lookahead& lookahead) {
  if (bytes >= kPaceBytes)
    return TransferLongUnits(transfers, count, stretch, first_byte, bytes, lookahead);
  WithShortCopier(bytes, false, [&](const auto& copy) {
    ForEachShortUnit(transfers, count, stretch, first_byte, bytes, lookahead, copy);
  });
}

}  // namespace jb::JB_ISA
