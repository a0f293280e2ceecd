#include "nn/conv/patches.h"

#include <algorithm>

namespace jb::nn {
namespace {

bool IsIdentity(const WindowAxis& axis) {
  return axis.taps == 1 && axis.stride == 1 && axis.in == axis.out;
}

std::vector<Meetings> MeetingsOfTaps(const WindowAxis& axis, Direction direction) {
  std::vector<Meetings> meetings(axis.taps);
  for (int64_t tap = 0; tap < axis.taps; ++tap) {
    const int64_t start = tap * axis.dilation - axis.pad;
    const Range outs = StepsWithin(start, axis.stride, axis.out, axis.in);
    const int64_t in = outs.size() ? start + outs.begin * axis.stride : 0;
    meetings[tap] = direction == Direction::kForward
                        ? Meetings{outs.begin, outs.end, 1, in, axis.stride}
                        : Meetings{in, in + outs.size() * axis.stride, axis.stride, outs.begin, 1};
  }
  return meetings;
}

}  // namespace

Patches::Patches(const Conv& conv, Direction direction, const float* source)
    : conv_(conv), source_(source) {
  const bool forward = direction == Direction::kForward;
  dense_ = forward && conv.dense_input;
  in_place_ = !dense_ && IsIdentity(conv.window.rows) && IsIdentity(conv.window.cols);
  height_ = forward ? conv.window.rows.out : conv.window.rows.in;
  width_ = forward ? conv.window.cols.out : conv.window.cols.in;
  row_floats_ =
      (forward ? conv.window.cols.in : conv.window.cols.out) * (dense_ ? conv.inputs : kLanes);
  plane_floats_ = (forward ? conv.window.rows.in : conv.window.rows.out) * row_floats_;
  example_floats_ = plane_floats_ * (dense_ ? 1 : Blocks(forward ? conv.inputs : conv.outputs));
  if (!in_place_) {
    rows_ = MeetingsOfTaps(conv.window.rows, direction);
    cols_ = MeetingsOfTaps(conv.window.cols, direction);
  }
  starts_.push_back(0);
  for (int64_t group = 0; group < conv.groups; ++group) {
    dense_ ? AddDenseSegments() : AddBlockedSegments(group, direction);
    starts_.push_back(segments_.size());
  }
}

void Patches::AddBlockedSegments(int64_t group, Direction direction) {
  const bool forward = direction == Direction::kForward;
  const int64_t inputs = conv_.inputs / conv_.groups, outputs = conv_.outputs / conv_.groups;
  const int64_t size = forward ? inputs : outputs;
  for (int64_t tap = 0; tap < conv_.Taps(); ++tap) {
    const int64_t row_tap = tap / conv_.window.cols.taps, col_tap = tap % conv_.window.cols.taps;
    for (int64_t done = 0; done < size;) {
      const int64_t channel = group * size + done, lane = channel % kLanes;
      const int64_t count = std::min(kLanes - lane, size - done);
      const int64_t weights =
          tap * inputs * conv_.outputs + group * outputs + done * (forward ? conv_.outputs : 1);
      segments_.push_back({row_tap, col_tap, channel / kLanes, lane, count, 0, weights});
      done += count;
    }
  }
}

// Without dilation a window's row is contiguous, so one copy serves several taps.
void Patches::AddDenseSegments() {
  const WindowAxis& cols = conv_.window.cols;
  const int64_t joined = cols.dilation == 1 ? cols.taps : 1, size = joined * conv_.inputs;
  for (int64_t row_tap = 0; row_tap < conv_.window.rows.taps; ++row_tap) {
    for (int64_t col_tap = 0; col_tap < cols.taps; col_tap += joined) {
      for (int64_t done = 0; done < size; done += kLanes) {
        const int64_t row = (row_tap * cols.taps + col_tap) * conv_.inputs + done;
        segments_.push_back({row_tap, col_tap, 0, 0, std::min(kLanes, size - done),
                             col_tap * cols.dilation * conv_.inputs + done, row * conv_.outputs});
      }
    }
  }
}

const float* Patches::Read(const Kernels& kernels, const Segment* segments, int64_t count,
                           const Chunk& chunk, float* stage, Terms* terms) const {
  const float* example = source_ + chunk.example * example_floats_;
  if (in_place_) {
    for (int64_t i = 0; i < count; ++i) {
      terms[i] = {segments[i].block * plane_floats_ + segments[i].lane, 0, segments[i].count};
    }
    return example + chunk.pixels.begin * kLanes;
  }
  const WindowAxis& cols = conv_.window.cols;
  Staging staging;
  staging.dense = dense_;
  staging.dense_step = cols.stride * conv_.inputs;
  staging.row_floats = row_floats_;
  staging.width = width_;
  staging.row = chunk.pixels.begin / width_;
  staging.col = chunk.pixels.begin % width_;
  staging.pixels = chunk.pixels.size();
  for (int64_t i = 0; i < count; ++i) {
    const Segment& segment = segments[i];
    staging.plane = example + segment.block * plane_floats_;
    staging.rows = rows_[segment.row_tap];
    staging.cols = cols_[segment.col_tap];
    staging.dense_start = segment.dense_start - cols.pad * conv_.inputs;
    staging.stage = stage + i * staging.pixels * kLanes;
    kernels.Stage(staging);
    terms[i] = {i * staging.pixels * kLanes + segment.lane, 0, segment.count};
  }
  return stage;
}

}  // namespace jb::nn
