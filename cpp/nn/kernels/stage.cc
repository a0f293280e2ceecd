// Copies a convolution's patches to where a product can read them in order.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

// The same meetings, without those before `position`.
JB_INLINE Meetings From(Meetings m, int64_t position) {
  const int64_t distance = Max(position - m.first, 0);
  const int64_t skipped = m.step == 1 || distance == 0 ? distance : CeilDiv(distance, m.step);
  return {m.first + skipped * m.step, m.end, m.step, m.source + skipped * m.source_step,
          m.source_step};
}

JB_INLINE void ClearPixel(float* to) {
  for (int at = 0; at < kLanes; at += kVectorFloats) Store(to + at, Floats{});
}

JB_INLINE void CopyPixel(float* to, const float* from) {
  for (int at = 0; at < kLanes; at += kVectorFloats) Store(to + at, Load(from + at));
}

JB_INLINE void StageBlockedRow(const Meetings& meetings, const float* line, Range cols, float* to) {
  const Meetings m = From(meetings, cols.begin);
  const int64_t end = Min(m.end, cols.end), jump = m.source_step * kLanes;
  int64_t col = cols.begin, at = m.source * kLanes;
  if (m.step == 1) {
    for (; col < Min(m.first, end); ++col, to += kLanes) ClearPixel(to);
    for (; col < end; ++col, to += kLanes, at += jump) CopyPixel(to, line + at);
  }
  for (int64_t next = m.first; col < cols.end; ++col, to += kLanes) {
    if (col == next && col < end) {
      CopyPixel(to, line + at);
      next += m.step, at += jump;
    } else {
      ClearPixel(to);
    }
  }
}

JB_INLINE void StageDenseRow(const Staging& s, const float* line, Range cols, float* to) {
  int64_t at = s.dense_start + cols.begin * s.dense_step;
  for (int64_t col = cols.begin; col < cols.end; ++col, to += kLanes, at += s.dense_step) {
    if (at >= 0 && at + kLanes <= s.row_floats) {
      Prefetch<kSecondLevel>(line, at + kLeadRows * s.row_floats);
      CopyPixel(to, line + at);
    } else {
      ClearPixel(to);
      const int64_t last = Min(kLanes, s.row_floats - at);
      for (int64_t lane = Max(-at, 0); lane < last; ++lane) to[lane] = line[at + lane];
    }
  }
}

}  // namespace

void Stage(const Staging& staging) {
  const Staging s = staging;
  Meetings rows = From(s.rows, s.row);
  float* to = s.stage;
  for (int64_t row = s.row, col = s.col, left = s.pixels; left > 0; ++row, col = 0) {
    const Range cols = {col, Min(s.width, col + left)};
    if (row == rows.first && row < rows.end) {
      const float* line = s.plane + rows.source * s.row_floats;
      s.dense ? StageDenseRow(s, line, cols, to) : StageBlockedRow(s.cols, line, cols, to);
      rows.first += rows.step;
      rows.source += rows.source_step;
    } else {
      for (int64_t i = 0; i < cols.size(); ++i) ClearPixel(to + i * kLanes);
    }
    left -= cols.size();
    to += cols.size() * kLanes;
  }
}

}  // namespace jb::JB_ISA
