// Stages that keep their channels apart, or nearly so: depthwise convolution and pooling.
#include <optional>

#include "nn/conv/methods.h"
#include "nn/stencil.h"
#include "nn/widened.h"

namespace jb::nn {
namespace {

// A stencil has a block of weights for each input of a group and each tap. This calls
// copy(where a weight is among those of `block`, where it is in the kernel, how many follow in
// both).
template <class Copy>
void ForEachWeight(const Conv& conv, int64_t block, const Copy& copy) {
  const KernelStrides strides = conv.Strides();
  const int64_t lanes = LanesOf(block, conv.outputs), outputs = conv.GroupOutputs(),
                taps = conv.window.Taps();
  int64_t starts[kLanes];
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const uint32_t channel = block * kLanes + lane;
    starts[lane] = strides.At(0, channel / uint32_t(outputs), 0, channel % uint32_t(outputs));
  }
  const bool adjacent = lanes == kLanes && (!conv.is_adjoint || conv.IsDepthwise());
  for (int64_t input = 0, at = 0; input < conv.GroupInputs(); ++input) {
    for (int64_t tap = 0; tap < taps; ++tap, at += kLanes) {
      const int64_t offset = tap * strides.tap + input * strides.input;
      if (adjacent) copy(at, starts[0] + offset, kLanes);
      for (int64_t lane = 0; !adjacent && lane < lanes; ++lane)
        copy(at + lane, starts[lane] + offset, 1);
    }
  }
}

class BandWriter final : public ImageWriter {
 public:
  explicit BandWriter(const Stage& stage) : ImageWriter(stage) {
    const Conv& conv = stage.conv;
    const int64_t size = plan_.stencil().taps * kLanes;
    const bool rounds =
        slides_ && conv.output_type == Number::kBf16 && AreInRegisters(stage.post_ops);
    if (conv.output_type != Number::kF32 && !rounds) {
      Conv wide = conv;
      wide.output_type = Number::kF32;
      plain_.emplace(PostOps{}, wide);
    }
    if (stage.kind == Stage::kMaxPool) return;
    if (!stage.kernel) {
      std::fill_n(weights_ = packed_.Room(size), size, 1.f);
      return;
    }
    block_weights_ = size;
    if (conv.packed && (conv.GroupInputs() == 1 || conv.window.Taps() == 1)) return;
    weights_ = packed_.Zeros(Blocks(conv.outputs) * size);
    for (int64_t block = 0; block < Blocks(conv.outputs); ++block) {
      ForEachWeight(conv, block, [&](int64_t packed, int64_t at, int64_t count) {
        std::copy_n(stage.kernel + at, count, weights_ + block * size + packed);
      });
    }
  }

  void WriteAll(Workers& workers) const override {
    const int64_t threads = plan_.Threads(workers), lines = plan_.Lines();
    const EvenCut cut = EvenCut::Into(plan_.Planes() * lines, threads * kBandTasksPerThread);
    ParallelFor(workers, {threads, cut.pieces()},
                [&, room = StencilPlan::Room()](int64_t task) mutable {
                  ForEachPart(cut[task], lines, [&](int64_t plane, Range part) {
                    Write(plane, part, room, stage_.x, stage_.y);
                  });
                });
  }

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    StencilPlan::Room room;
    const int64_t blocks = Blocks(stage_.conv.outputs);
    for (int64_t plane = example * blocks; plane < (example + 1) * blocks; ++plane) {
      for (int64_t first = 0; first < plan_.Lines(); first += plan_.stencil().rows.extent)
        Write(plane, {first + rows.begin, first + rows.end}, room, x, y);
    }
  }

 private:
  void Write(int64_t plane, Range lines, StencilPlan::Room& room, const float* x, float* y) const {
    const Kernels& kernels = *stage_.conv.kernels;
    const int64_t block = plane % Blocks(stage_.conv.outputs);
    plan_.ForBands(x, plane, lines, room, [&](const Band& band, int64_t at) {
      const Epilogue epilogue = plain_ ? plain_->At(block, 0) : epilogue_.At(block, at);
      float* const to =
          plain_ ? plan_.TargetIn(room, band) : Advanced(y, at, stage_.conv.output_type);
      weights_ ? kernels.ConvolveBand(plan_.stencil(), band, weights_ + block * block_weights_,
                                      epilogue, to)
               : kernels.MaximizeBand(plan_.stencil(), band, epilogue, to);
      if (!plain_) return;
      plan_.ForEachRun(band, [&](int64_t first, int64_t count) {
        Finish(block, count / kLanes, Advanced(to, first, Number::kF32), Number::kF32, y,
               at + first);
      });
    });
  }

  const bool slides_ = stage_.kind != Stage::kMaxPool && SlidesInBf16(stage_.conv);
  const bool reads_bf16_ = slides_ && stage_.conv.input_type == Number::kBf16;
  const StencilPlan plan_{stage_.conv, reads_bf16_};
  std::optional<PackedEpilogue> plain_;  // For sums that wait in the room for their rounding.
  AlignedFloats packed_;
  float* weights_ = stage_.kernel;  // Null in a max pool.
  int64_t block_weights_ = 0;
};

// A band's part of dy, in f32.
const float* GradientOf(const StencilPlan& plan, const Band& band, const Conv& conv,
                        const float* dy, StencilPlan::Room& room) {
  const Number type = conv.output_type;
  if (type == Number::kF32) return dy;
  float* const copy = plan.TargetIn(room, band);
  plan.ForEachRun(band, [&](int64_t first, int64_t count) {
    WidenRuns(*conv.kernels, Advanced(dy, first, type), type, count,
              Advanced(copy, first, Number::kF32));
  });
  return copy;
}

// The most windows that hold any one position.
int64_t Overlap(const Window& window) {
  int64_t windows = 1;
  for (const WindowAxis& axis : window.axes) {
    windows *=
        std::min({axis.out, axis.taps, CeilDiv((axis.taps - 1) * axis.dilation + 1, axis.stride)});
  }
  return windows;
}

// Rows are cleared just before their first window, while they will stay in the cache.
void RoutePlane(const Stage& stage, const StencilPlan& plan, int64_t plane,
                StencilPlan::Room& room) {
  const Stencil& stencil = plan.stencil();
  float* const sums = stage.dx + plane * stage.conv.InputPlaneSize();
  int64_t cleared = 0;
  plan.ForBands(stage.x, plane, {0, plan.Lines()}, room, [&](Band band, int64_t at) {
    for (auto [row, end] = band.rows; row < end && band.slab_count > 0; ++row) {
      const Taps taps = stencil.row_taps[row];
      if (taps.count == 0) continue;
      const int64_t lines = taps.source + (taps.count - 1) * stencil.rows.source_step + 1;
      const int64_t needed =
          Max(band.slabs[band.slab_count - 1].source + lines * band.line_floats, cleared);
      std::fill(sums + std::exchange(cleared, needed), sums + needed, 0.f);
      band.rows = {row, row + 1};
      stage.conv.kernels->RouteBand(stencil, band, stage.dy + at, sums);
    }
  });
  std::fill(sums + cleared, sums + stage.conv.InputPlaneSize(), 0.f);
}

}  // namespace

std::unique_ptr<ImageWriter> StencilWriter(const Stage& stage) {
  return std::make_unique<BandWriter>(stage);
}

// A task sums one block over a share of the lines.
void KernelGradientAsStencil(Workers& workers, const Stage& stage) {
  const Conv& conv = stage.conv;
  const StencilPlan plan(conv);
  const int64_t blocks = Blocks(conv.outputs), taps = plan.stencil().taps, size = taps * kLanes;
  const auto sum = [&, sums = AlignedFloats(), totals = std::vector<double>(),
                    room = StencilPlan::Room()](int64_t block, Share share,
                                                float* dkernel) mutable {
    totals.assign(size, 0);
    TapSums result = {sums.Zeros(size), totals.data(), 0, {0, taps}};
    ForEachPart(
        share.Of(conv.examples * plan.Lines()), plan.Lines(), [&](int64_t example, Range lines) {
          plan.ForBands(
              stage.x, example * blocks + block, lines, room, [&](const Band& band, int64_t at) {
                const float* dy =
                    GradientOf(plan, band, conv, Advanced(stage.dy, at, conv.output_type), room);
                conv.kernels->CorrelateBand(plan.stencil(), band, dy, result);
              });
        });
    for (int64_t i = 0; i < size; ++i) result.sums[i] += totals[i];
    ForEachWeight(conv, block, [&](int64_t packed, int64_t at, int64_t count) {
      std::copy_n(result.sums + packed, count, dkernel + at);
    });
  };
  SumShares(workers, stage, {plan.Threads(workers), blocks}, kSumTasksPerThread,
            conv.examples * plan.Lines(), sum);
}

void MaxPoolGradient(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  if (conv.window.InPixels() == 0 || conv.window.OutPixels() == 0)
    return void(std::fill_n(stage.dx, conv.examples * conv.InputExampleSize(), 0.f));
  conv.window = WithLongRows(conv.window);
  const StencilPlan plan(conv);
  const bool is_long = Overlap(conv.window) > plan.stencil().float_sum_terms;
  const auto route = [&, totals = std::vector<double>(),
                      room = StencilPlan::Room()](int64_t plane) mutable {
    if (!is_long) return RoutePlane(stage, plan, plane, room);
    totals.assign(conv.InputPlaneSize(), 0);
    plan.ForBands(stage.x, plane, {0, plan.Lines()}, room, [&](const Band& band, int64_t at) {
      conv.kernels->RouteBandToTotals(plan.stencil(), band, stage.dy + at, totals.data());
    });
    std::copy(totals.begin(), totals.end(), stage.dx + plane * conv.InputPlaneSize());
  };
  ParallelFor(workers, {plan.Threads(workers), plan.Planes()}, route);
}

}  // namespace jb::nn
