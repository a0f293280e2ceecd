#include "move/converter.h"

#include "cpu/tuning.h"

namespace jb {

void Converter::Plan(const View& source, const View& target, Lead lead) {
  loops_ = {{1, source.width, target.width, 0}};
  for (int i = source.digits.size() - 1; i >= 0; --i) {
    const Digit& digit = target.digits[i];
    const Loop loop = {digit.extent, source.digits[i].stride, digit.stride,
                       digit.weight * scales_.steps[digit.axis]};
    Loop& inner = loops_.back();
    const bool adjoins = loop.src_stride == inner.src_stride * inner.extent &&
                         loop.dst_stride == inner.dst_stride * inner.extent;
    if (loop.extent == 1) continue;
    if (adjoins && inner.extent == 1) {
      inner = loop;
    } else if (adjoins && loop.scale_step == inner.scale_step * inner.extent) {
      inner.extent *= loop.extent;
    } else {
      loops_.push_back(loop);
    }
  }
  ChooseRuns();
  // Short runs prefetch the ones after them.
  const int64_t runs =
      CeilDiv(Max(lead.src, lead.dst), runs_.length * Max(source.width, target.width));
  runs_.lead = runs > 1 && runs_.count > 1 ? Lead{lead.src ? runs * runs_.src_stride : 0,
                                                  lead.dst ? runs * runs_.dst_stride : 0}
                                           : lead;
  taken_ = -1;
}

// Takes from the loops those that one kernel call runs, and lists the scales that it needs.
void Converter::ChooseRuns() {
  const int64_t from = WidthOf(runs_.from), to = WidthOf(runs_.to);
  const auto adjoins = [&] {
    return !loops_.empty() && loops_[0].src_stride == runs_.length * from &&
           loops_[0].dst_stride == runs_.length * to;
  };
  const auto repeat_offsets = [&](int64_t size, int64_t step) {
    const int64_t period = offsets_.size();
    offsets_.resize(size);
    for (int64_t i = period; i < size; ++i) offsets_[i] = offsets_[i - period] + step;
  };
  offsets_ = {0};
  runs_.length = 1;
  if (!scales_.scale || (!loops_[0].scale_step && loops_[0].extent >= kScaledRun)) {
    runs_.scaling = scales_.scale ? Scaling::kEachRun : Scaling::kNone;
    runs_.length = loops_.Take(0).extent;
  } else {
    // A period reaches as far as the scales first vary.
    runs_.scaling = Scaling::kPeriodic;
    for (bool varied = false; adjoins() && (loops_[0].scale_step || !varied);) {
      const Loop loop = loops_.Take(0);
      varied |= loop.scale_step != 0;
      repeat_offsets(runs_.length *= loop.extent, loop.scale_step);
    }
    runs_.period = CeilDiv(kLeastPeriod, runs_.length) * runs_.length;
    repeat_offsets(runs_.period + kLeastPeriod, 0);
    if (adjoins()) runs_.length *= loops_.Take(0).extent;
  }
  Loop next = {1, 0, 0, 0};
  if (!loops_.empty() && (runs_.scaling != Scaling::kPeriodic || !loops_[0].scale_step)) {
    next = loops_.Take(0);
  }
  runs_.count = next.extent;
  runs_.src_stride = next.src_stride;
  runs_.dst_stride = next.dst_stride;
  if (runs_.scaling == Scaling::kEachRun) repeat_offsets(next.extent, next.scale_step);
}

void Converter::Visit(int depth, const char* src, char* dst, int64_t first) {
  if (depth-- > 0) {
    const auto [extent, src_stride, dst_stride, scale_step] = loops_[depth];
    for (int64_t i = 0; i < extent; ++i) {
      Visit(depth, src + i * src_stride, dst + i * dst_stride, first + i * scale_step);
    }
    return;
  }
  if (scales_.scale && first != taken_) TakeScales(first);
  runs_.src = src;
  runs_.dst = dst;
  kernels_.ConvertNumbers(runs_);
}

void Converter::TakeScales(int64_t first) {
  const int64_t count = offsets_.size(), lines = CeilDiv(count * sizeof(float), kLineBytes);
  tables_.resize(3 * lines);
  const auto table = [&](int i) { return reinterpret_cast<float*>(&tables_[i * lines]); };
  float *const scale = table(0), *const zero_point = table(1), *const reciprocal = table(2);
  for (int64_t i = 0; i < count; ++i) {
    // Padding has no scale, and any will do for it.
    const int64_t index = Min(first + offsets_[i], scales_.count - 1);
    scale[i] = scales_.scale[index];
    zero_point[i] = scales_.zero_point[index];
  }
  for (int64_t i = 0, end = IsInteger(runs_.to) * count; i < end; ++i) reciprocal[i] = 1 / scale[i];
  runs_.scale = scale, runs_.zero_point = zero_point, runs_.reciprocal = reciprocal;
  taken_ = first;
}

}  // namespace jb
