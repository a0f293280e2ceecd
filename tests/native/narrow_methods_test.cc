// That convolutions take bf16 images with no copy of them in f32, where the CPU multiplies in f32.
#include "nn/conv/methods.h"
#include "typed_array.h"

namespace jb::testing {
namespace {

// What the kernels were given.
struct NarrowSeen {
  bool reads, writes, widens_chunks, rounds_in_registers;
} narrow_seen;

NarrowSeen WatchConvolution(WindowAxis axis) {
  Stage stage = {Stage::kConv, {WindowOf({axis, axis}), 1, 64, 64, 1}};
  Conv& conv = stage.conv;
  conv.input_type = conv.output_type = Number::kBf16, conv.packed = conv.may_transform = true;
  std::vector<float> x(conv.InputExampleSize() / 2), y(x), kernel(conv.KernelSize());
  // Winograd's algorithm needs both signs in each output.
  for (size_t i = 0; i < kernel.size(); ++i) kernel[i] = i / kLanes % 2 ? 1 : -1;
  stage.x = x.data(), stage.y = y.data(), stage.kernel = kernel.data();

  Kernels kernels = ActiveKernels();
  kernels.TransformInputs = [](const Squares& squares, const float*, float*) {
    narrow_seen.reads = squares.type == Number::kBf16;
  };
  kernels.UntransformOutputs = [](const Squares& squares, const float*, int64_t, const Epilogue&,
                                  float*) {
    return narrow_seen.writes = squares.type == Number::kBf16, true;
  };
  kernels.ConvertNumbers = [](const NumberRuns&) { narrow_seen.widens_chunks = true; };
  Microkernel row = *FindMicrokernel({Number::kF32, Number::kF32});
  row.MultiplyAdjacent = [](const PixelProduct& product) {
    narrow_seen.rounds_in_registers = product.epilogue && product.epilogue->type == Number::kBf16;
  };
  conv.kernels = &kernels, conv.microkernel = &row;
  Expect(!WidensInput(stage), "the batch is cut for a copy");
  ThreadPool one(1);
  narrow_seen = {};
  Convolve(one, stage);
  return narrow_seen;
}

const bool kNarrowMethodsAdded = AddSuite("narrow_methods", [] {
  ForEachIsa([] {
    const NarrowSeen wide = WatchConvolution(Same(20, 3)), pointwise = WatchConvolution({20, 20});
    Expect(wide.reads && wide.writes, "Winograd's algorithm takes copies");
    Expect(pointwise.widens_chunks, "a pointwise convolution takes a copy of its whole input");
    const bool has_avx2 = FindMicrokernel({Number::kF32, Number::kF32})->vector_lanes == 8;
    Expect(pointwise.rounds_in_registers == has_avx2, "the wrong microkernels round");
  });
});

}  // namespace
}  // namespace jb::testing
