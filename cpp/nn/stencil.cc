#include "nn/stencil.h"

#include "nn/widened.h"

namespace jb::nn {
namespace {

// How many more positions of the source than of a phase a window spans.
int64_t Halo(const PhasedAxis& axis) {
  const Steps& steps = axis.steps;
  return Min((CeilDiv(steps.taps, steps.tap_step) - 1) * steps.source_step, steps.source_extent);
}

// Widens `range` to the positions of the source that `count` windows with these taps read.
void Cover(Range& range, const Steps& steps, Taps taps, int64_t count) {
  if (taps.count == 0 || count <= 0) return;
  const int64_t last =
      taps.source + (taps.count - 1) * steps.source_step + (count - 1) * steps.advance;
  range = {Min(range.begin, Max(taps.source, 0)),
           Max(range.end, Min(last + 1, steps.source_extent))};
}

}  // namespace

bool SlidesInBf16(const Conv& conv) {
  const WindowAxis &down = conv.window[kHeight], &across = conv.window[kWidth];
  const auto taps_of = [&](int64_t row) {
    return StepsWithin(row * down.stride - down.pad, down.dilation, down.taps, down.in).size();
  };
  return conv.window.rank == 2 && conv.window.AllOnes(&WindowAxis::spread) && conv.IsDepthwise() &&
         down.taps <= 3 && down.dilation == 1 && Min(taps_of(0), taps_of(down.out - 1)) >= 2 &&
         across.taps == 3 && across.dilation == 1 && across.stride <= 2;
}

StencilPlan::StencilPlan(const Conv& conv, bool takes_narrow)
    : conv_(conv),
      window_(conv.window),
      cols_(EvenCut::AtMost(window_[kWidth].phases[0].count,
                            Max(ActiveTuning().band_columns, 2 * Halo(window_[kWidth])),
                            kStencilColumns)),
      copies_(!conv.IsDepthwise() || (conv.input_type != Number::kF32 && !takes_narrow)) {
  const PhasedAxis &rows = window_[kHeight], &cols = window_[kWidth];
  row_taps_.resize(rows.steps.extent);
  for (const Phase& phase : rows.phases) {
    for (int64_t j = 0; j < phase.count; ++j) {
      row_taps_[phase.first + j * rows.steps.step] = TapsAt(rows.steps, phase, j, 1);
    }
  }
  stencil_.rows = rows.steps, stencil_.cols = cols.steps;
  stencil_.taps = conv.window.Taps() * conv.GroupInputs();
  stencil_.row_taps = row_taps_.data();
  stencil_.phases = cols.phases.data(), stencil_.phase_count = cols.phases.size();
  stencil_.float_sum_terms = ActiveTuning().float_sum_terms;
  stencil_.source_type = copies_ ? Number::kF32 : conv.input_type;
  most_rows_ = rows.steps.extent;
  if (!copies_ && conv.output_type == Number::kF32) return;
  // The copies fit the cache, unless most would then be made again for the next band.
  const int64_t width =
      Min(cols_[0].size() * cols.steps.advance + Halo(cols), cols.steps.source_extent);
  const int64_t lines =
      ActiveTuning().mixed_floats / kLanes / width / conv.GroupInputs() / conv.window[kDepth].taps;
  int64_t advances = (lines - Halo(rows)) / rows.steps.advance;
  // A copy of the target has whole rows.
  if (conv.output_type != Number::kF32)
    advances =
        Min(advances, ActiveTuning().mixed_floats / kLanes / cols.steps.room / rows.steps.step);
  most_rows_ = (Max(advances, 2 * Halo(rows) / rows.steps.advance) + 1) * rows.steps.step;
}

float* StencilPlan::TargetIn(Room& room, const Band& band) const {
  const Steps& cols = stencil_.cols;
  const int64_t pixels = (band.rows.size() - 1) * cols.room + band.cols.size() * cols.step;
  const int64_t first = band.rows.begin * cols.room + band.cols.begin * cols.step;
  return Advanced(room.target.Room(pixels * kLanes), -first * kLanes, Number::kF32);
}

int64_t StencilPlan::Threads(const Workers& workers) const {
  const double taps = static_cast<double>(stencil_.taps) / window_.Phases();
  return ThreadsFor(workers,
                    Planes() * conv_.window.OutPixels() * (taps + kStencilPixelOperations));
}

Band StencilPlan::MakeBand(const float* source, int64_t example, int64_t block, int64_t depth,
                           Range rows, Range cols, Room& room) const {
  const Steps& steps = window_[kDepth].steps;
  const Taps taps =
      TapsAt(steps, window_[kDepth].phases[depth % steps.step], depth / steps.step, 1);
  const int64_t line = stencil_.cols.source_room * kLanes;
  room.slabs.resize(taps.count * conv_.GroupInputs());
  for (int64_t k = 0; k < taps.count; ++k) {
    room.slabs[k] = {(taps.source + k * steps.source_step) * stencil_.rows.source_room * line,
                     (taps.first + k * steps.tap_step) * stencil_.rows.taps * stencil_.cols.taps};
  }
  source = Advanced(source, conv_.InputAt(example, conv_.IsDepthwise() ? block * kLanes : 0),
                    conv_.input_type);
  const int64_t lanes = LanesOf(block, conv_.outputs);
  Band band = {source, room.slabs.data(), taps.count, line, rows, cols, lanes};
  if (copies_) CopyInputs(block, band, room);
  return band;
}

// Replaces each of the band's slabs with a copy in f32 for each input of a group.
void StencilPlan::CopyInputs(int64_t block, Band& band, Room& room) const {
  Range rows = {INT64_MAX, 0}, cols = rows;
  for (int64_t row = band.rows.begin; row < band.rows.end; ++row)
    Cover(rows, stencil_.rows, row_taps_[row], 1);
  for (const Phase& phase : window_[kWidth].phases) {
    const int64_t count = Min(band.cols.end, phase.count) - band.cols.begin;
    if (count > 0)
      Cover(cols, stencil_.cols, TapsAt(stencil_.cols, phase, band.cols.begin, count), count);
  }
  const int64_t depths = std::exchange(band.slab_count, 0), inputs = conv_.GroupInputs();
  if (rows.end <= rows.begin || cols.end <= cols.begin) return;

  const int64_t first_output = block * kLanes;
  const float* const example = band.source;
  int32_t channels[kLanes];
  const int64_t plane = conv_.InputPlaneSize(), line = band.line_floats;
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    channels[lane] =
        (first_output + Min(lane, band.lanes - 1)) / conv_.GroupOutputs() * inputs + inputs;
  }
  band.line_floats = cols.size() * kLanes;
  band.slab_count = depths * inputs;
  const int64_t size = rows.size() * band.line_floats;
  float* const mixed = room.source.Room(band.slab_count * size);
  band.source = mixed;
  // The first input comes last, since it overwrites the slabs that the others start from.
  for (int64_t input = inputs - 1; input >= 0; --input) {
    for (int32_t& channel : channels) --channel;
    for (int64_t depth = 0; depth < depths; ++depth) {
      const Slab slab = room.slabs[depth];
      const int64_t index = input * depths + depth;
      const Number type = conv_.input_type;
      const float* const from =
          Advanced(example, slab.source + rows.begin * line + cols.begin * kLanes, type);
      float* const to = mixed + index * size;
      if (conv_.IsDepthwise()) {
        WidenRuns(*conv_.kernels, from, type, band.line_floats, to, rows.size(), line,
                  band.line_floats);
      } else {
        conv_.kernels->MixLanes({from, plane, line, rows.size(), cols.size(), channels, to});
      }
      room.slabs[index] = {index * size - rows.begin * band.line_floats - cols.begin * kLanes,
                           slab.tap + input * conv_.window.Taps()};
    }
  }
}

}  // namespace jb::nn
