#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

alignas(64) constexpr float kZeros[kLanes] = {};

uintptr_t AddressOf(const float* values) { return reinterpret_cast<uintptr_t>(values); }

bool Holds(Range range, int64_t index) { return index >= range.begin && index < range.end; }

// The columns of `row` that are among `cols`, unless the segment misses the row altogether. An
// empty range also lies within the row.
Range Meeting(const Segment& segment, const Chunk::Row& row, Range cols) {
  if (!Holds(segment.within[kDepth], row.depth) || !Holds(segment.within[kHeight], row.row)) {
    return {row.cols.begin, row.cols.begin};
  }
  const int64_t begin = std::clamp(cols.begin, row.cols.begin, row.cols.end);
  return {begin, std::clamp(cols.end, begin, row.cols.end)};
}

// Calls visit(column) for those of `all` that are not among `inner`.
template <class Visit>
void ForEachOutside(Range all, Range inner, const Visit& visit) {
  for (int64_t col = all.begin; col < Min(inner.begin, all.end); ++col) visit(col);
  for (int64_t col = Max(inner.end, all.begin); col < all.end; ++col) visit(col);
}

}  // namespace

Scratch& ThreadScratch() {
  static_assert(kMostSpanSegments * kLanes * kMostTileChannels <= kMatrixFloats);
  static_assert(kMostGradientSegments * kMostGradientBlocks * kLanes * kLanes <= kMatrixFloats);
  static_assert(kMostGradientSegments <= kMostSpanSegments);
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new Scratch);
  return *scratch;
}

Patches::Patches(const Conv& conv, const PhasedWindow& window, int64_t phase, const float* source)
    : conv_(conv), source_(source), pixel_size_(conv.dense_input ? conv.inputs : kLanes) {
  uintptr_t bytes = pixel_size_ * width_;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const int64_t count = window[axis].phases.size();
    steps_[axis] = window[axis].steps;
    phases_[axis] = window[axis].phases[phase % count];
    phase /= count;
    source_bytes_[axis] = bytes;
    bytes *= steps_[axis].source_room;
  }
}

// In whole rows where those are short, since a stride skips some.
uintptr_t Patches::LeadBytes() const {
  if (widens_) return 0;
  if (Count(kWidth) > 4 * kLeadPixels) return kLeadPixels * uintptr_t(SourceBytes());
  return CeilDiv(kLeadPixels, Count(kWidth)) * steps_[kHeight].advance * source_bytes_[kHeight];
}

Range Patches::ChannelsOf(int64_t group) const {
  return {group * conv_.GroupInputs(), (group + 1) * conv_.GroupInputs()};
}

// Without dilation a dense window's row is contiguous, and counts as the channels of one tap.
int64_t Patches::JoinedTaps() const {
  return conv_.dense_input && steps_[kWidth].source_step == 1 ? Taps(kWidth) : 1;
}

int64_t Patches::SegmentCount(int64_t group) const {
  const auto [begin, end] = ChannelsOf(group);
  const int64_t taps = Taps(kDepth) * Taps(kHeight) * Taps(kWidth), joined = JoinedTaps();
  return taps / joined * (Blocks(end * joined) - begin / kLanes);
}

void Patches::FindSegments(int64_t group, Range indices, Segment* segment) const {
  const KernelStrides strides = conv_.Strides();
  const Range channels = ChannelsOf(group);
  const int64_t joined = JoinedTaps();
  const EvenCut dense_values = EvenCut::AtMost(joined * conv_.inputs, kLanes);
  for (int64_t index = indices.begin; index < indices.end; ++index, ++segment) {
    int64_t block = index, tap = 0, taps = 1, starts[kAxes];
    segment->offset = 0;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const Steps& steps = steps_[axis];
      const int64_t count = axis == kWidth && joined > 1 ? Taps(axis) / joined : Taps(axis);
      int64_t k = 0;
      if (count > 1) k = block % count, block /= count;
      tap += (phases_[axis].taps.first + k * steps.tap_step) * taps;
      taps *= steps.taps;
      starts[axis] = phases_[axis].taps.source + k * steps.source_step;
      segment->offset += starts[axis] * source_bytes_[axis];
      segment->within[axis] =
          StepsWithin(starts[axis], steps.advance, Count(axis), steps.source_extent);
    }
    Range values;
    if (conv_.dense_input) {
      values = dense_values[block];
      segment->block = segment->lane = 0;
      segment->offset += values.begin * sizeof(float);
      segment->in_row = starts[kWidth] * pixel_size_ + values.begin;
      const int64_t step = steps_[kWidth].advance * pixel_size_, more = values.size() - 1;
      const int64_t row_size = steps_[kWidth].source_extent * pixel_size_;
      segment->within[kWidth] = StepsWithin(segment->in_row, step, Count(kWidth), row_size - more);
      segment->touching = StepsWithin(segment->in_row + more, step, Count(kWidth), row_size + more);
    } else {
      block += channels.begin / kLanes;
      values = {Max(channels.begin, block * kLanes), Min(channels.end, (block + 1) * kLanes)};
      segment->lane = values.begin % kLanes;
      segment->block = block;
      segment->offset += ((widens_ ? 0 : block * conv_.InputPlaneSize()) + segment->lane) * width_;
      segment->touching = segment->within[kWidth];
    }
    segment->count = values.size();
    segment->weights = strides.At(tap, conv_.packed ? 0 : group, values.begin - channels.begin, 0);
  }
}

// From the first to the last, in the first block.
Range Patches::ElementsReadBy(const Chunk::Row& row) const {
  const Range positions[kAxes] = {{row.depth, row.depth + 1}, {row.row, row.row + 1}, row.cols};
  int64_t first = 0, last = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    const Steps& steps = steps_[axis];
    const int64_t start = phases_[axis].taps.source, reach = (Taps(axis) - 1) * steps.source_step;
    const int64_t low = Max(start + positions[axis].begin * steps.advance, 0);
    const int64_t high =
        Min(start + reach + (positions[axis].end - 1) * steps.advance, steps.source_extent - 1);
    if (Taps(axis) == 0 || high < low) return {};
    first = first * steps.source_room + low, last = last * steps.source_room + high;
  }
  const int64_t example = conv_.InputAt(row.example, 0);
  return {example + first * pixel_size_, example + (last + 1) * pixel_size_};
}

void Patches::FindChunk(Range pixels, Chunk& chunk) const {
  const int64_t source_size = conv_.InputExampleSize(), target_size = conv_.OutputExampleSize();
  int64_t at[kAxes], example = pixels.begin;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    at[axis] = example % Count(axis);
    example /= Count(axis);
  }
  chunk.pixels = pixels.size();
  chunk.row_count = 0;
  chunk.source.Clear();
  for (int64_t left = chunk.pixels; left > 0;) {
    Chunk::Row& row = chunk.rows[chunk.row_count++];
    const Range cols = {at[kWidth], Min(at[kWidth] + left, Count(kWidth))};
    row = {example, at[kDepth], at[kHeight], cols, uintptr_t(example * source_size * width_), 0};
    for (int axis = 0; axis < kAxes; ++axis) {
      const Steps& steps = steps_[axis];
      row.source += at[axis] * steps.advance * source_bytes_[axis];
      row.target = row.target * steps.room + phases_[axis].first + at[axis] * steps.step;
    }
    const Range read = widens_ ? ElementsReadBy(row) : Range{};
    row.source += !widens_          ? AddressOf(source_)
                  : read.size() > 0 ? chunk.source.Add(read) * width_
                                    : 0;
    row.target = example * target_size + row.target * conv_.OutputPixelSize();
    left -= row.cols.size();
    at[kWidth] = 0;
    if (++at[kHeight] == Count(kHeight)) at[kHeight] = 0, ++at[kDepth];
    if (at[kDepth] == Count(kDepth)) at[kDepth] = 0, ++example;
  }
}

void Patches::Widen(Chunk& chunk, const Segment* segments, int64_t count) const {
  if (!widens_ || count == 0) return;
  chunk.source.Fill(*conv_.kernels, source_, conv_.input_type, conv_.InputPlaneSize(),
                    {segments[0].block, segments[count - 1].block + 1});
}

void Patches::WidenGradient(Chunk& chunk, const float* dy, Range blocks) const {
  chunk.gradient.Clear();
  for (Chunk::Row *row = chunk.rows, *end = row + chunk.row_count; row != end; ++row) {
    const int64_t last = row->target + (row->cols.size() - 1) * TargetStep();
    row->target += chunk.gradient.Add({row->target, last + kLanes});
  }
  chunk.gradient.Fill(*conv_.kernels, dy, conv_.output_type, conv_.OutputPlaneSize(), blocks);
}

uintptr_t Patches::CopyOverhang(const Chunk& chunk, const Segment& segment, const Chunk::Row& row,
                                int64_t col, float*& room) const {
  const int64_t start = segment.in_row + col * steps_[kWidth].advance * pixel_size_;
  const Range present =
      StepsWithin(start, 1, segment.count, steps_[kWidth].source_extent * pixel_size_);
  const uintptr_t from = row.source + OffsetOf(chunk, segment) +
                         (col - row.cols.begin) * SourceBytes() + present.begin * sizeof(float);
  std::fill_n(room, kLanes, 0.f);
  std::copy_n(reinterpret_cast<const float*>(from), present.size(), room + present.begin);
  return AddressOf((room += kLanes) - kLanes);
}

void Patches::LocatePixels(Chunk& chunk) const {
  const Chunk::Row* const rows = chunk.rows;
  uintptr_t* const patches = chunk.sources[0];
  const int64_t source_bytes = SourceBytes(), target_step = TargetStep();
  for (int64_t i = 0, pixel = 0; i < chunk.row_count; ++i) {
    uintptr_t source = rows[i].source;
    int64_t target = rows[i].target;
    for (const int64_t end = pixel + rows[i].cols.size(); pixel < end; ++pixel) {
      patches[pixel] = source, source += source_bytes;
      chunk.targets[pixel] = target, target += target_step;
    }
  }
}

void Patches::Locate(Chunk& chunk, const Segment* segments, int64_t count, Terms* terms) const {
  const Chunk::Row *const rows = chunk.rows, *const rows_end = rows + chunk.row_count;
  uintptr_t* const patches = chunk.sources[0];
  float* room = chunk.overhangs;
  for (int64_t i = 0, tables = 0, packed = 0; i < count; ++i) {
    const Segment& segment = segments[i];
    const uintptr_t offset = OffsetOf(chunk, segment),
                    zeros = AddressOf(kZeros + segment.lane) - offset;
    // Only a segment that meets padding needs addresses of its own.
    uintptr_t* table = patches;
    int64_t pixel = 0;
    for (const Chunk::Row* row = rows; row != rows_end; pixel += row++->cols.size()) {
      const Range whole = Meeting(segment, *row, segment.within[kWidth]);
      if (whole.size() == row->cols.size()) continue;
      if (table == patches) std::copy_n(patches, chunk.pixels, table = chunk.sources[++tables]);
      const Range touching = Meeting(segment, *row, segment.touching);
      ForEachOutside(row->cols, whole, [&](int64_t col) {
        table[pixel + col - row->cols.begin] =
            Holds(touching, col) ? CopyOverhang(chunk, segment, *row, col, room) - offset : zeros;
      });
    }
    terms[i] = {table, offset, segment.lane, conv_.paired ? segment.count / 2 : segment.count,
                conv_.packed ? segment.weights : packed};
    packed += segment.count * kLanes;
  }
}

void Patches::Locate(Chunk& chunk, const Segment* segments, int64_t count, KernelRows* rows) const {
  const uintptr_t source_bytes = SourceBytes();
  const int64_t target_step = TargetStep();
  float* room = chunk.overhangs;
  PixelRun* run = chunk.runs;
  for (int64_t i = 0; i < count; ++i) {
    const Segment& segment = segments[i];
    PixelRun* const first = run;
    for (const Chunk::Row *row = chunk.rows, *end = row + chunk.row_count; row != end; ++row) {
      const Range whole = Meeting(segment, *row, segment.within[kWidth]);
      const auto gradient = [&](int64_t col) {
        return row->target + (col - row->cols.begin) * target_step;
      };
      if (whole.size() > 0) {
        const uintptr_t source =
            row->source + OffsetOf(chunk, segment) + (whole.begin - row->cols.begin) * source_bytes;
        *run++ = {source, gradient(whole.begin), whole.size()};
      }
      if (!conv_.dense_input) continue;
      ForEachOutside(Meeting(segment, *row, segment.touching), whole, [&](int64_t col) {
        *run++ = {CopyOverhang(chunk, segment, *row, col, room), gradient(col), 1};
      });
    }
    rows[i] = {first, run - first, segment.count};
  }
}

}  // namespace jb::nn
