// The handlers of network operations: each names its buffers' shapes, then runs every problem.
#include "base/error.h"
#include "base/small_vector.h"
#include "ffi/targets.h"
#include "nn/conv/conv.h"
#include "nn/image.h"
#include "nn/normalize.h"
#include "nn/pool.h"

namespace jb {
namespace {

using namespace nn;

constexpr int kImageRank = 5;
using OwnShape = SmallVector<int64_t, kImageRank>;

// An extent counted from the last, which is 1.
int64_t FromEnd(Ints shape, int64_t position) {
  Require(shape.size >= position, "a buffer has ", shape.size, " axes, not ", position, " or more");
  return shape[shape.size - position];
}

// One array for each problem.
struct Arrays {
  float* operator[](int64_t problem) const { return data + problem * size; }
  float* data;
  int64_t size;
};

// The independent problems of a call: the axes of its first operand before the image's.
class Problems {
 public:
  explicit Problems(Call& call)
      : call_(call), first_(call.OperandShape(0)), examples_(FromEnd(first_, kImageRank)) {}

  int64_t examples() const { return examples_; }

  Arrays Operand(const char* name, const OwnShape& own) {
    return Shaped(name, call_.Operand(kF32), own);
  }
  Arrays Result(const char* name, const OwnShape& own) {
    return Shaped(name, call_.Result(kF32), own);
  }

  // Accepts the call, and calls solve(workers, problem) for each problem.
  template <class Solve>
  void Run(const Solve& solve) const {
    call_.Accept();
    int64_t count = call_.HasWork();
    for (int64_t extent : BatchShape()) count *= extent;
    for (int64_t problem = 0; problem < count; ++problem) solve(call_.workers(), problem);
  }

 private:
  Ints BatchShape() const { return first_.First(first_.size - kImageRank); }

  Arrays Shaped(const char* name, const Buffer& buffer, const OwnShape& own) const {
    RequireShape(name, buffer.shape, BatchShape(), Ints(own.begin(), own.size()));
    int64_t size = 1;
    for (int64_t extent : own) size *= extent;
    return {reinterpret_cast<float*>(buffer.data), size};
  }

  Call& call_;
  const Ints first_;
  const int64_t examples_;
};

// ---- Windows

Conv TakeConv(Call& call, const Problems& problems, Ints x) {
  const Ints window = call.Array("window"), channels = call.Array("channels");
  Require(window.size == 10, "window has ", window.size, " entries, not 10");
  Require(channels.size == 3, "channels has ", channels.size, " entries, not 3");
  for (int64_t count : channels) Require(count <= INT32_MAX, count, " channels are too many");
  const auto axis = [&](int i) {
    return MakeWindowAxis(FromEnd(x, 3 - i), window[i], window[2 + i], window[4 + i],
                          window[6 + 2 * i], window[7 + 2 * i]);
  };
  const Conv conv = {{axis(0), axis(1)}, problems.examples(), channels[0],
                     channels[1],        channels[2],         FromEnd(x, 1) != kLanes};
  Validate(conv);
  return conv;
}

OwnShape InputShape(const Conv& conv) {
  const auto& [rows, cols] = conv.window;
  if (conv.dense_input) return {conv.examples, 1, rows.in, cols.in, conv.inputs};
  return {conv.examples, Blocks(conv.inputs), rows.in, cols.in, kLanes};
}

OwnShape OutputShape(const Conv& conv) {
  return {conv.examples, Blocks(conv.outputs), conv.window.rows.out, conv.window.cols.out, kLanes};
}

OwnShape KernelShape(const Conv& conv) {
  return {conv.window.rows.taps, conv.window.cols.taps, conv.inputs / conv.groups, conv.outputs};
}

// A pooling is encoded as the depthwise convolution that has its windows.
Pooling PoolingOf(const Conv& conv) {
  Require(conv.IsDepthwise(), "pooling keeps its channels apart");
  return {conv.window, conv.examples, conv.inputs};
}

// ---- Normalization

// The shapes that follow from x and center.
struct NormShapes {
  NormShapes(const Problems& problems, Ints x, Ints center)
      : channel({FromEnd(center, 1)}),
        image({problems.examples(), Blocks(channel[0]), FromEnd(x, 3), FromEnd(x, 2), kLanes}) {}
  Planes planes() const { return {image[0], channel[0], image[2] * image[3]}; }

  OwnShape channel, image;
};

struct Affines {
  Affines(Call& call, Problems& problems, const NormShapes& shapes)
      : activation(ParseActivation(call.Scalar("activation"))),
        center(problems.Operand("center", shapes.channel)),
        scale(problems.Operand("scale", shapes.channel)),
        bias(problems.Operand("bias", shapes.channel)) {}
  Affine operator[](int64_t i) const { return {center[i], scale[i], bias[i], activation}; }

  Activation activation;
  Arrays center, scale, bias;
};

}  // namespace

void HandleConv(Call& call) {
  Problems problems(call);
  const Conv conv = TakeConv(call, problems, call.OperandShape(0));
  const Activation activation = ParseActivation(call.Scalar("activation"));
  const Arrays x = problems.Operand("x", InputShape(conv));
  const Arrays y = problems.Result("y", OutputShape(conv));
  const Arrays kernel = problems.Operand("the kernel", KernelShape(conv));
  const Arrays bias = problems.Operand("the bias", {conv.outputs});
  problems.Run([&](Workers& workers, int64_t i) {
    Convolve(workers, conv, x[i], kernel[i], {bias[i], activation}, y[i]);
  });
}

void HandleInputGradient(Call& call) {
  Problems problems(call);
  const Conv conv = TakeConv(call, problems, call.ResultShape(0));
  Require(!conv.dense_input, "dx has blocks of ", FromEnd(call.ResultShape(0), 1), ", not ",
          kLanes);
  const Arrays dy = problems.Operand("dy", OutputShape(conv));
  const Arrays dx = problems.Result("dx", InputShape(conv));
  const Arrays kernel = problems.Operand("the kernel", KernelShape(conv));
  problems.Run(
      [&](Workers& workers, int64_t i) { InputGradient(workers, conv, dy[i], kernel[i], dx[i]); });
}

void HandleKernelGradient(Call& call) {
  Problems problems(call);
  const Conv conv = TakeConv(call, problems, call.OperandShape(0));
  const Arrays x = problems.Operand("x", InputShape(conv));
  const Arrays dy = problems.Operand("dy", OutputShape(conv));
  const Arrays dkernel = problems.Result("the kernel", KernelShape(conv));
  problems.Run(
      [&](Workers& workers, int64_t i) { KernelGradient(workers, conv, x[i], dy[i], dkernel[i]); });
}

void HandleMaxPool(Call& call) {
  Problems problems(call);
  const Conv conv = TakeConv(call, problems, call.OperandShape(0));
  const Pooling pooling = PoolingOf(conv);
  const Arrays x = problems.Operand("x", InputShape(conv));
  const Arrays y = problems.Result("y", OutputShape(conv));
  problems.Run([&](Workers& workers, int64_t i) { MaxPool(workers, pooling, x[i], y[i]); });
}

void HandleMaxPoolGradient(Call& call) {
  Problems problems(call);
  const Conv conv = TakeConv(call, problems, call.OperandShape(0));
  const Pooling pooling = PoolingOf(conv);
  const Arrays x = problems.Operand("x", InputShape(conv));
  const Arrays dy = problems.Operand("dy", OutputShape(conv));
  const Arrays dx = problems.Result("dx", InputShape(conv));
  problems.Run(
      [&](Workers& workers, int64_t i) { MaxPoolGradient(workers, pooling, x[i], dy[i], dx[i]); });
}

void HandleMoments(Call& call) {
  Problems problems(call);
  const NormShapes shapes(problems, call.OperandShape(0), call.OperandShape(1));
  const Arrays x = problems.Operand("x", shapes.image);
  const Arrays center = problems.Operand("center", shapes.channel);
  const Arrays sums = problems.Result("sums", shapes.channel);
  const Arrays squares = problems.Result("squares", shapes.channel);
  problems.Run([&](Workers& workers, int64_t i) {
    Moments(workers, shapes.planes(), x[i], center[i], sums[i], squares[i]);
  });
}

void HandleNormalize(Call& call) {
  Problems problems(call);
  const NormShapes shapes(problems, call.OperandShape(0), call.OperandShape(1));
  const Arrays x = problems.Operand("x", shapes.image);
  const Affines affine(call, problems, shapes);
  const Arrays y = problems.Result("y", shapes.image);
  problems.Run([&](Workers& workers, int64_t i) {
    Normalize(workers, shapes.planes(), affine[i], x[i], y[i]);
  });
}

void HandleNormalizeSums(Call& call) {
  Problems problems(call);
  const NormShapes shapes(problems, call.OperandShape(0), call.OperandShape(2));
  const Arrays x = problems.Operand("x", shapes.image), dy = problems.Operand("dy", shapes.image);
  const Affines affine(call, problems, shapes);
  const Arrays dscale = problems.Result("dscale", shapes.channel);
  const Arrays dbias = problems.Result("dbias", shapes.channel);
  problems.Run([&](Workers& workers, int64_t i) {
    NormalizeGradient(workers, shapes.planes(), affine[i], x[i], dy[i], nullptr, dscale[i],
                      dbias[i]);
  });
}

void HandleNormalizeGradient(Call& call) {
  Problems problems(call);
  const NormShapes shapes(problems, call.OperandShape(0), call.OperandShape(2));
  const Arrays x = problems.Operand("x", shapes.image), dy = problems.Operand("dy", shapes.image);
  const Affines affines(call, problems, shapes);
  const Arrays slope = problems.Operand("slope", shapes.channel);
  const Arrays offset = problems.Operand("offset", shapes.channel);
  const Arrays dx = problems.Result("dx", shapes.image);
  const Arrays dscale = problems.Result("dscale", shapes.channel);
  const Arrays dbias = problems.Result("dbias", shapes.channel);
  problems.Run([&](Workers& workers, int64_t i) {
    Affine affine = affines[i];
    affine.slope = slope[i];
    affine.offset = offset[i];
    NormalizeGradient(workers, shapes.planes(), affine, x[i], dy[i], dx[i], dscale[i], dbias[i]);
  });
}

}  // namespace jb
