#include "move/permute/transfer_plan.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "base/even_cut.h"
#include "cpu/isa.h"
#include "cpu/workload.h"

namespace jb {

TransferPlan::TransferPlan(const Kernels& kernels, const Tuning& tuning, TransferTable table)
    : kernels_(kernels),
      tuning_(tuning),
      table_(std::move(table)),
      gather_(table_, kernels.SupportedGather(), tuning),
      prefetching_(table_.result_bytes >= tuning_.prefetch_bytes),
      streaming_(table_.result_bytes >= tuning_.streaming_bytes) {
  pieces_ = CeilDiv(table_.unit_bytes, tuning_.box_bytes);
  piece_bytes_ = CeilDiv(table_.unit_bytes, pieces_);
  ChooseStretches();
  ChooseBundles();
  if (prefetching_) TraceBundles();
  if (!gather_.empty()) streaming_ = streaming_ && gather_.FillsLines();
}

void TransferPlan::ChooseStretches() {
  const int64_t box = tuning_.box_bytes;
  const int64_t pixel_bytes = std::min<int64_t>(table_.transfers[0].to.pixel_stride,
                                                table_.transfers.size() * table_.unit_bytes);
  // Vectors that share a line, or a source, must find it still in the cache.
  const int64_t live = pixel_bytes > kLineBytes ? tuning_.stretches_per_box
                                                : std::max<int64_t>(gather_.most_picks(), 2) * 2;
  const int64_t step = gather_.empty() ? 1 : tuning_.stretch_steps * gather_.step_pixels();
  const int64_t stretches =
      std::max<int64_t>(table_.pixels / std::max(box / live / pixel_bytes, step), 1);
  stretch_pixels_ = std::min(CeilDiv(table_.pixels / stretches, step) * step, table_.pixels);
  stretches_ = CeilDiv(table_.pixels, stretch_pixels_);
}

void TransferPlan::ChooseBundles() {
  const int64_t count = table_.transfers.size(), unit = table_.unit_bytes;
  // Cutting contiguous pixels apart would fetch them in scattered pieces.
  const bool keep_pixels =
      stretch_pixels_ > 1 && table_.transfers[0].to.pixel_stride == count * unit;
  const int64_t per_box = std::max<int64_t>(tuning_.box_bytes / (stretch_pixels_ * unit), 1);
  const int64_t bundle_transfers = keep_pixels ? count : CeilDiv(count, CeilDiv(count, per_box));
  for (int64_t begin = 0, end; begin < count; begin = end) {
    end = std::min(begin + bundle_transfers, count);
    if (!gather_.empty()) end = gather_.NextSeam(end);
    bundles_.push_back(
        {begin, end, gather_.empty() ? Gather{} : gather_.Between(begin, end), {}, {}});
  }
}

void TransferPlan::AddRun(const Place& place, std::vector<ByteRun>& runs) const {
  if (place.buffer == kPadding) return;
  ByteRun added = {place, table_.unit_bytes};
  if (place.pixel_stride <= kLineBytes) {
    added.place.offset -= place.lead;
    added.bytes = place.pixel_stride;
  }
  // A shuffle takes turns among its groups, so the run to lengthen is among the latest.
  for (auto old = runs.rbegin(); old != runs.rend() && old - runs.rbegin() < tuning_.joinable_runs;
       ++old) {
    const int64_t offset = added.place.offset - old->place.offset;
    if (old->place.buffer == place.buffer && offset >= 0 && offset <= old->bytes) {
      old->bytes = std::max(old->bytes, offset + added.bytes);
      return;
    }
  }
  runs.push_back(added);
}

// Extends runs of one pixel to a stretch's, and joins those that then touch.
std::vector<TransferPlan::ByteRun> TransferPlan::OverStretch(
    const std::vector<ByteRun>& runs) const {
  std::vector<ByteRun> joined;
  const auto add = [&](Place place, int64_t pixel, int64_t bytes) {
    place.offset += pixel * place.pixel_stride;
    ByteRun* last = joined.empty() ? nullptr : &joined.back();
    if (last && last->place.buffer == place.buffer &&
        last->place.offset + last->bytes == place.offset) {
      last->bytes += bytes;
    } else if (joined.size() < kMostPrefetchedRanges) {
      joined.push_back({place, bytes});
    }
  };
  for (const auto& [place, bytes] : runs) {
    if (place.pixel_stride < bytes + kLineBytes) {
      add(place, 0, (stretch_pixels_ - 1) * place.pixel_stride + bytes);
    } else {
      for (int64_t pixel = 0; pixel < stretch_pixels_; ++pixel) add(place, pixel, bytes);
    }
  }
  return joined;
}

void TransferPlan::TraceBundles() {
  const auto before = [](const ByteRun& a, const ByteRun& b) {
    return std::tie(a.place.buffer, a.place.offset) < std::tie(b.place.buffer, b.place.offset);
  };
  std::vector<ByteRun> previous;
  for (Bundle& bundle : bundles_) {
    std::vector<ByteRun> sources, fresh, targets;
    for (int64_t i = bundle.begin; i < bundle.end; ++i) {
      AddRun(table_.transfers[i].from, sources);
      AddRun(table_.transfers[i].to, targets);
    }
    std::sort(sources.begin(), sources.end(), before);
    std::set_difference(sources.begin(), sources.end(), previous.begin(), previous.end(),
                        std::back_inserter(fresh), before);
    bundle.sources = OverStretch(fresh);
    bundle.targets = OverStretch(targets);
    previous.swap(sources);
  }
}

void TransferPlan::Run(Workers& workers, const std::vector<char*>& buffers) const {
  const int64_t items = table_.outers * stretches_ * bundles_.size() * pieces_;
  const int64_t bytes = table_.outers * table_.pixels * table_.transfers.size() * table_.unit_bytes;
  const Workload workload = WorkloadOfMove(workers, items, bytes);
  const EvenCut cut = EvenCut::Into(items, workload.tasks);
  ParallelFor(workers, workload, [&](int64_t task) { RunItems(cut[task], buffers); });
}

void TransferPlan::RunItems(Range items, const std::vector<char*>& buffers) const {
  const auto [begin, end] = items;
  const int64_t bundles = bundles_.size(), stretch = begin / pieces_ / bundles;
  Item next = {stretch / stretches_, stretch % stretches_, begin / pieces_ % bundles,
               begin % pieces_};
  std::vector<char*> origins(buffers.size());
  for (int64_t i = begin; i < end; ++i) {
    const Item item = next;
    if (++next.piece == pieces_) next.piece = 0, ++next.bundle;
    if (next.bundle == bundles) next.bundle = 0, ++next.stretch;
    if (next.stretch == stretches_) next.stretch = 0, ++next.outer;
    if (i == begin || (item.bundle == 0 && item.piece == 0)) {
      for (size_t b = 0; b < buffers.size(); ++b) {
        const auto [outer, pixel] = table_.strides[b];
        origins[b] = buffers[b] + item.outer * outer + item.stretch * stretch_pixels_ * pixel;
      }
    }
    Footprint sources, targets;
    if (prefetching_ && next.outer < table_.outers) {
      Trace(bundles_[next.bundle].sources, next, buffers, sources);
      Trace(bundles_[next.bundle].targets, next, buffers, targets);
    }
    Lookahead lookahead = {sources.At(), targets.At()};
    RunItem(item, origins.data(), lookahead);
  }
  if (streaming_) FenceStreamingStores();
}

void TransferPlan::Trace(const std::vector<ByteRun>& runs, const Item& item,
                         const std::vector<char*>& buffers, Footprint& footprint) const {
  for (const auto& [place, bytes] : runs) {
    const int64_t offset = place.offset + item.outer * table_.strides[place.buffer].outer +
                           item.stretch * stretch_pixels_ * place.pixel_stride +
                           item.piece * piece_bytes_;
    footprint.Add(reinterpret_cast<uintptr_t>(buffers[place.buffer]) + offset,
                  pieces_ > 1 ? piece_bytes_ : bytes);
  }
}

void TransferPlan::RunItem(const Item& item, char* const* origins, Lookahead& lookahead) const {
  const Bundle& bundle = bundles_[item.bundle];
  const int64_t first = item.stretch * stretch_pixels_;
  Stretch stretch = {origins, 0, std::min(stretch_pixels_, table_.pixels - first), streaming_};
  if (!gather_.empty()) {
    Stretch safe = stretch;
    safe.pixels = std::min(stretch.pixels, gather_.safe_pixels() - first);
    if (safe.pixels >= gather_.step_pixels()) {
      kernels_.RunGather(bundle.gather, safe, lookahead);
      stretch.first_pixel = safe.pixels;
      stretch.pixels -= safe.pixels;
    }
  }
  const int64_t first_byte = item.piece * piece_bytes_;
  const int64_t bytes = std::min(piece_bytes_, table_.unit_bytes - first_byte);
  if (stretch.pixels == 0 || bytes <= 0) return;
  kernels_.TransferUnits(&table_.transfers[bundle.begin], bundle.end - bundle.begin, stretch,
                         first_byte, bytes, lookahead);
}

}  // namespace jb
