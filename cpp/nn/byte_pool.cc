// A max pool between an integer convolution and a rounding to 8 bits. The rounding keeps the order
// of values, so the convolution can do it, and the pool then has a quarter of the bytes.
#include <cstring>

#include "nn/conv/patches.h"
#include "nn/writer.h"

namespace jb::nn {
namespace {

using Pixel = uint8_t __attribute__((vector_size(kLanes)));

Range InputsOf(const WindowAxis& axis, int64_t out) {
  const int64_t first = out * axis.stride - axis.pad;
  return {Max(first, 0), Min(first + axis.taps, axis.in)};
}

class BytePool final : public Writer {
 public:
  using Writer::Writer;

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    const Conv& conv = stage_.conv;
    const WindowAxis down = conv.window[kHeight], across = conv.window[kWidth];
    // Every x86 can compare unsigned bytes, which are in the same order after this.
    const Pixel flip = conv.input_type == Number::kS8 ? Pixel{} + 0x80 : Pixel{};
    auto* const columns = reinterpret_cast<Pixel*>(ThreadScratch().inputs.Room(across.in * 4));
    for (int64_t channel = 0; channel < conv.outputs; channel += kLanes) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const Range lines = InputsOf(down, row);
        for (int64_t line = lines.begin; line < lines.end; ++line) {
          const int64_t at = conv.InputAt(example, channel) + line * across.in * kLanes;
          const auto* const from = reinterpret_cast<const Pixel*>(Advanced(x, at, Number::kU8));
          for (int64_t col = 0; col < across.in; ++col) {
            const Pixel next = from[col] ^ flip;
            columns[col] = line > lines.begin ? Larger(columns[col], next) : next;
          }
        }
        const int64_t at = conv.OutputAt(example, channel) + row * across.out * kLanes;
        auto* const to = reinterpret_cast<char*>(Advanced(y, at, Number::kU8));
        for (int64_t col = 0; col < across.out; ++col) {
          const auto [first, end] = InputsOf(across, col);
          Pixel most = columns[first];
          for (int64_t i = first + 1; i < end; ++i) most = Larger(most, columns[i]);
          most ^= flip;
          std::memcpy(to + col * kLanes, &most, kLanes);
        }
      }
    }
  }

 private:
  static Pixel Larger(Pixel a, Pixel b) { return a > b ? a : b; }
};

// Whether each window has neighbouring inputs, and at least one.
bool AlwaysReads(const WindowAxis& axis) {
  return axis.dilation == 1 && InputsOf(axis, 0).size() > 0 &&
         InputsOf(axis, axis.out - 1).size() > 0;
}

// A folded epilogue has no division but one by a positive number.
bool KeepsOrder(const PostOp& op) {
  return op.kind != PostOp::kMultiply && op.operand != PostOp::kImage;
}

}  // namespace

void RoundBeforePools(std::vector<Stage>& stages) {
  for (size_t i = 0; i + 2 < stages.size(); ++i) {
    Stage &pool = stages[i + 1], &rounding = stages[i + 2];
    const Number type = rounding.conv.output_type;
    if (!stages[i].conv.IsInteger() || pool.kind != Stage::kMaxPool ||
        rounding.kind != Stage::kIdentity || WidthOf(type) > 1 ||
        !std::all_of(pool.conv.window.axes.begin(), pool.conv.window.axes.end(), AlwaysReads) ||
        stages[i].post_ops.size() + pool.post_ops.size() + rounding.post_ops.size() > kMostPostOps)
      continue;
    Stage first = stages[i];
    for (const Stage* later : {&pool, &rounding}) {
      for (const PostOp& op : later->post_ops) first.post_ops.push_back(op);
    }
    first.conv.output_type = type;
    // NaN wins a pool but rounds to 0. What can be folded gives none, since it has no residual.
    AlignedFloats room;
    if (!std::all_of(first.post_ops.begin() + stages[i].post_ops.size(), first.post_ops.end(),
                     KeepsOrder) ||
        !PackedEpilogue(first.post_ops, first.conv).Folded(first.conv, room))
      continue;
    stages[i] = first, pool.post_ops = {};
    pool.conv.input_type = pool.conv.output_type = type;
    stages.erase(stages.begin() + i + 2);
  }
}

std::unique_ptr<Writer> BytePoolWriter(const Stage& stage) {
  return std::make_unique<BytePool>(stage);
}

}  // namespace jb::nn
