// That convolutions take bf16 images with no whole copy in f32, where the CPU multiplies in f32.
#include "cpu/number_runs.h"
#include "nn/conv/methods.h"
#include "typed_array.h"

namespace jb::testing {
namespace {

// What the kernels were given.
struct NarrowSeen {
  bool transforms_inputs, transforms_others, rounds_in_registers;
  int64_t widened;  // In chunks.
} narrow_seen;

NarrowSeen Watch(void (*run)(Workers&, Stage&), WindowAxis axis, int64_t inputs = 64,
                 int64_t groups = 1, int64_t width = 0) {
  Stage stage = {
      Stage::kConv,
      {WindowOf({axis, width ? Same(width, 3) : axis}), 1, inputs, 64, groups, inputs < kLanes}};
  Conv& conv = stage.conv;
  conv.input_type = conv.output_type = Number::kBf16, conv.may_transform = true;
  conv.packed = run == Convolve;
  std::vector<float> x(conv.InputExampleSize()), y(conv.OutputExampleSize()),
      kernel(conv.KernelSize());
  // Winograd's algorithm needs both signs in each output.
  for (size_t i = 0; i < kernel.size(); ++i) kernel[i] = (i / kLanes + i / 64) % 2 ? 1 : -1;
  stage.x = stage.dx = x.data(), stage.y = stage.dy = y.data(), stage.kernel = kernel.data();

  Kernels kernels = ActiveKernels();
  kernels.TransformInputs = [](const Squares& squares, const float*, float*) {
    narrow_seen.transforms_inputs = squares.type == Number::kBf16;
  };
  kernels.TransformGradients = [](const Squares& squares, const float*, float*) {
    narrow_seen.transforms_others = squares.type == Number::kBf16;
  };
  kernels.UntransformOutputs = [](const Squares& squares, const float*, int64_t, const Epilogue&,
                                  float*) {
    return narrow_seen.transforms_others = squares.type == Number::kBf16, true;
  };
  // Whole images are widened by the active kernels, and not by these.
  kernels.ConvertNumbers = [](const NumberRuns& runs) {
    narrow_seen.widened += runs.length * runs.count;
  };
  kernels.ConvolveBand = [](const Stencil&, const Band&, const float*, const Epilogue&, float*) {};
  kernels.CorrelateBand = [](const Stencil&, const Band&, const float*, TapSums&) {};
  Microkernel row = *FindMicrokernel({Number::kF32, Number::kF32});
  const auto multiply = [](const auto& product) {
    narrow_seen.rounds_in_registers = product.epilogue && product.epilogue->type == Number::kBf16;
  };
  row.Multiply = multiply, row.MultiplyAdjacent = multiply;
  row.MultiplyOuter = [](const OuterProduct&) {};
  row.MultiplyPoints = row.CorrelatePoints = [](const PointProduct&) {};
  conv.kernels = &kernels, conv.microkernel = &row;
  ThreadPool one(1);
  narrow_seen = {};
  run(one, stage);
  return narrow_seen;
}

const bool kNarrowMethodsAdded = AddSuite("narrow_methods", [] {
  const WindowAxis patch = MakeWindowAxis(256, 32, 32, 1, 1, 0, 0);
  Expect(!Conv{WindowOf({patch, patch}), 1, 16, 16, 1}.WidensPatches(),
         "each span widens the window");
  ForEachIsa([] {
    const bool has_avx2 = FindMicrokernel({Number::kF32, Number::kF32})->vector_lanes == 8;
    for (const auto run : {Convolve, InputGradient, KernelGradient}) {
      const NarrowSeen wide = Watch(run, Same(20, 3));
      Expect(wide.transforms_inputs && wide.transforms_others, "Winograd's algorithm takes copies");
      for (const WindowAxis& axis : {WindowAxis{20, 20}, Same(20, 2, 2)}) {
        const NarrowSeen product = Watch(run, axis);
        Expect(product.widened > 0, "a product takes a copy of its whole input");
        Expect(product.rounds_in_registers == (has_avx2 && run != KernelGradient),
               "the wrong microkernels round");
      }
      Expect(Watch(run, Same(10, 5), 64, 64).widened > 0, "a stencil takes a whole copy");
      const int64_t tall = Watch(run, MakeWindowAxis(32, 3, 1, 8, 1, 8, 8), 64, 64, 600).widened;
      Expect(tall < 4 * 32 * 600 * 64, "thin bands widen a tall window's rows too often");
    }
    for (const auto run : {Convolve, KernelGradient})
      Expect(Watch(run, Same(20, 3, 2), 3).widened > 0, "a dense image is copied whole");
  });
});

}  // namespace
}  // namespace jb::testing
