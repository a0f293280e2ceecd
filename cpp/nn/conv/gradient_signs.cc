// Winograd's algorithm mixes the rounding of all taps into each sum of a kernel's gradient, which
// can outweigh a small one. So each sum must show a term of its own sign, and 0 a term of each.
// One that cannot is summed again by the definition.
#include <atomic>
#include <cmath>
#include <memory>
#include <optional>

#include "nn/conv/methods.h"
#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

// The signs of an image's output pixels, as (blocks, rows, words, 16).
struct SignPlanes {
  SignPlanes(const Conv& shape, const float* values, Number number)
      : conv(shape), image(values), type(number) {}

  // `live` gets a value that is not 0 for each channel that has one.
  void Mark(int64_t block, int32_t* live) const {
    int32_t* const first = &words[block * plane];
    int32_t* to = first;
    for (int64_t row = 0; row < rows; ++row, to += row_words * kLanes)
      conv.kernels->MarkSigns(RowAt(row, block), type, area.size[kWidth], to);
    int32_t any[kLanes] = {};
    for (const int32_t* word = first; live && word != to; word += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) any[lane] |= word[lane];
    }
    if (live) std::copy_n(any, LanesOf(block, conv.outputs), live + block * kLanes);
  }

  const float* RowAt(int64_t row, int64_t block) const {
    const int64_t outer = row / area.size[kHeight];
    const int64_t line = outer % area.size[kDepth] * area.room[kHeight] + row % area.size[kHeight];
    const int64_t plane = conv.OutputAt(outer / area.size[kDepth], block * kLanes);
    return Advanced(image, plane + line * area.room[kWidth] * kLanes, type);
  }

  const float* FloatsOf(int64_t row, int64_t block, AlignedFloats& room) const {
    if (type == Number::kF32) return RowAt(row, block);
    float* const copy = room.Room(area.size[kWidth] * kLanes);
    WidenRuns(*conv.kernels, RowAt(row, block), type, area.size[kWidth] * kLanes, copy);
    return copy;
  }

  const Conv conv;
  const float* const image;
  const Number type;
  const Area area = conv.window.Out();
  const int64_t rows = conv.examples * area.size[kDepth] * area.size[kHeight];
  const int64_t row_words = CeilDiv(area.size[kWidth], kWordPixels);
  const int64_t plane = rows * row_words * kLanes;
  const std::unique_ptr<int32_t[]> words{new int32_t[Blocks(conv.outputs) * plane]};
};

// It checks one tap for one block of inputs. Each thread has its own copy.
struct SignTask {
  void operator()(int64_t task) {
    const int64_t tap = task / Blocks(conv.inputs), block = task % Blocks(conv.inputs);
    const WindowAxis& width = conv.window[kWidth];
    if (paired_tap != tap / width.taps) PairRows(paired_tap = tap / width.taps);
    signs.resize(2 * live.size()), doubtful.resize(live.size());
    SignedTerms terms = {rows.data(), rows.data() + rows.size(), x.row_words, dy.row_words,
                         tap % width.taps * width.dilation - width.pad};
    terms.dy = dy.words.get(), terms.dy_plane = dy.plane, terms.live = live.data();
    terms.outputs = conv.outputs, terms.doubtful = doubtful.data();
    terms.positive = signs.data(), terms.negative = signs.data() + live.size();
    for (int64_t lane = 0; lane < LanesOf(block, conv.inputs); ++lane) {
      const int64_t input = block * kLanes + lane;
      terms.x = &x.words[block * x.plane + lane];
      terms.sums = stage.kernel + conv.Strides().At(tap, 0, input, 0);
      const int64_t count = conv.kernels->FindDoubtfulSums(terms);
      for (int64_t i = 0; i < count; ++i) Mend(terms, input, doubtful[i]);
    }
  }

  // Neighbouring rows have much the same signs, so distant ones come first.
  void PairRows(int64_t outer_tap) {
    const WindowAxis &depth = conv.window[kDepth], &height = conv.window[kHeight];
    const Range outs = StepsWithin(outer_tap % height.taps * height.dilation - height.pad,
                                   height.stride, height.out, height.in);
    const int64_t first_in = InputAt(height, outs.begin, outer_tap % height.taps);
    rows.clear();
    for (int64_t outer = 0; outer < conv.examples * depth.out; ++outer) {
      const int64_t face = InputAt(depth, outer % depth.out, outer_tap / height.taps);
      const int64_t first = (outer / depth.out * depth.in + face) * height.in + first_in;
      for (int64_t i = 0; face >= 0 && i < outs.size(); ++i)
        rows.push_back({first + i * height.stride, outer * height.out + outs.begin + i});
    }
    const int64_t count = rows.size();
    for (int64_t i = 0; i < Min(count / 2, 16); ++i)
      std::swap(rows[i], rows[count * (2 * i * 7 % 32 + 1) / 32]);
  }

  void Mend(const SignedTerms& terms, int64_t input, Range outputs) const {
    std::optional<std::array<double, kLanes>> direct;
    for (int64_t i = outputs.begin; i < outputs.end; ++i) {
      float& sum = terms.sums[i];
      const bool positive = terms.positive[i], negative = terms.negative[i];
      if (!std::isfinite(sum)) {
        finite = false;
      } else if (!positive && !negative) {
        sum = 0;
      } else if ((sum >= 0 && !positive) || (sum <= 0 && !negative)) {
        if (!direct) direct = SumDirectly(terms.shift, input, i / kLanes);
        sum = (*direct)[i % kLanes];
      }
    }
  }

  std::array<double, kLanes> SumDirectly(int64_t shift, int64_t input, int64_t block) const {
    std::array<double, kLanes> sums = {};
    const Range cols = StepsWithin(shift, 1, dy.area.size[kWidth], x.area.size[kWidth]);
    for (const auto& [in, out] : rows) {
      const float* const inputs =
          x.FloatsOf(in, input / kLanes, ThreadScratch().inputs) + input % kLanes;
      const float* const gradients = dy.FloatsOf(out, block, ThreadScratch().sums);
      for (int64_t col = cols.begin; col < cols.end; ++col) {
        const double value = inputs[(col + shift) * kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          sums[lane] += value * gradients[col * kLanes + lane];
      }
    }
    return sums;
  }

  const Stage& stage;
  const SignPlanes &x, &dy;
  const std::vector<int32_t>& live;
  std::atomic<bool>& finite;
  const Conv& conv = stage.conv;
  int64_t paired_tap = -1;  // Along the depth and the height. These rows meet at it.
  std::vector<RowPair> rows = {};
  std::vector<int32_t> signs = {};
  std::vector<Range> doubtful = {};
};

}  // namespace

bool KeepGradientSigns(Workers& workers, const Stage& stage) {
  const Conv& conv = stage.conv;
  const SignPlanes x(conv.Adjoint(), stage.x, conv.input_type),
      dy(conv, stage.dy, conv.output_type);
  const int64_t inputs = Blocks(conv.inputs), outputs = Blocks(conv.outputs);
  const int64_t threads =
      ThreadsFor(workers, 1. * inputs * x.plane + 1. * outputs * dy.plane + conv.KernelSize() / 2);
  std::vector<int32_t> live(outputs * kLanes);
  ParallelFor(workers, {threads, inputs + outputs}, [&](int64_t i) {
    i < inputs ? x.Mark(i, nullptr) : dy.Mark(i - inputs, live.data());
  });
  std::atomic<bool> finite{true};
  ParallelFor(workers, {threads, conv.window.Taps() * inputs},
              SignTask{stage, x, dy, live, finite});
  return finite;
}

}  // namespace jb::nn
