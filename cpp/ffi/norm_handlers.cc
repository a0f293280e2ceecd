// The handlers of normalizations, to which an image is a list of pixels.
#include "base/error.h"
#include "ffi/problems.h"
#include "ffi/targets.h"
#include "nn/layer_norm.h"
#include "nn/normalize.h"

namespace jb {
namespace {

using namespace nn;

// Its images have two spatial axes, and it takes x.
struct NormProblems : Problems {
  NormProblems(Call& call, int64_t channels)
      : Problems(call, 2),
        channel({channels}),
        image({examples(), Blocks(channels), FromEnd(call.OperandShape(0), 3),
               FromEnd(call.OperandShape(0), 2), kLanes}),
        x(Operand("x", image)),
        planes{examples(), channels, image[2] * image[3]} {}

  const OwnShape channel, image;
  const Arrays x;
  const Planes planes;
};

int64_t LengthOf(Call& call, int64_t operand) { return FromEnd(call.OperandShape(operand), 1); }

struct Affines {
  explicit Affines(NormProblems& problems)
      : center(problems.Operand("center", problems.channel)),
        epilogue(problems, problems.image, problems.planes.channels,
                 InVersion1(problems.call(), {true, true, true})) {}
  Affine operator[](int64_t i) const { return {center[i], epilogue[i]}; }

  Arrays center;
  Epilogues epilogue;
};

void PullBack(Call& call, bool to_images) {
  NormProblems problems(call, LengthOf(call, 2));
  const Arrays dy = problems.Operand("dy", problems.image);
  const Affines affines(problems);
  Arrays slope, offset, dx, dresidual;
  if (to_images) {
    slope = problems.Operand("slope", problems.channel);
    offset = problems.Operand("offset", problems.channel);
    dx = problems.Result("dx", problems.image);
  }
  const Arrays dscale = problems.Result("dscale", problems.channel);
  const Arrays dbias = problems.Result("dbias", problems.channel);
  if (to_images && affines.epilogue.has_residual())
    dresidual = problems.Result("dresidual", problems.image);
  problems.Run([&](Workers& workers, int64_t i) {
    Affine affine = affines[i];
    affine.slope = slope[i];
    affine.offset = offset[i];
    NormalizeGradient(workers, problems.planes, affine, problems.x[i], dy[i],
                      {dx[i], dresidual[i], dscale[i], dbias[i]});
  });
}

int64_t TakeChannels(Call& call) {
  const int64_t channels = call.Scalar("channels");
  Require(channels >= 1 && channels <= INT32_MAX, "cannot normalize ", channels, " channels");
  return channels;
}

LayerNorm TakeLayerNorm(Call& call, const Planes& planes) {
  const int64_t centered = call.Scalar("centered");
  Require(Within(centered, 2), "centered is ", centered, ", not 0 or 1");
  Require(planes.pixels > 0, "an image has a spatial axis of size 0");
  return {planes, FloatOfBits(call.Scalar("epsilon")), centered == 1};
}

}  // namespace

void HandleMoments(Call& call) {
  NormProblems problems(call, LengthOf(call, 1));
  const Arrays center = problems.Operand("center", problems.channel);
  const Arrays sums = problems.Result("sums", problems.channel);
  const Arrays squares = problems.Result("squares", problems.channel);
  problems.Run([&](Workers& workers, int64_t i) {
    Moments(workers, problems.planes, problems.x[i], center[i], sums[i], squares[i]);
  });
}

void HandleNormalize(Call& call) {
  NormProblems problems(call, LengthOf(call, 1));
  const Affines affine(problems);
  const Arrays y = problems.Result("y", problems.image);
  problems.Run([&](Workers& workers, int64_t i) {
    Normalize(workers, problems.planes, affine[i], problems.x[i], y[i]);
  });
}

void HandleNormalizeSums(Call& call) { PullBack(call, false); }

void HandleNormalizeGradient(Call& call) { PullBack(call, true); }

void HandleLayerNorm(Call& call) {
  NormProblems problems(call, TakeChannels(call));
  const LayerNorm norm = TakeLayerNorm(call, problems.planes);
  const Epilogues epilogue(problems, problems.image, problems.planes.channels);
  const Arrays y = problems.Result("y", problems.image);
  problems.Run([&](Workers& workers, int64_t i) {
    NormalizeLayers(workers, norm, problems.x[i], epilogue[i], y[i]);
  });
}

void HandleLayerNormGradient(Call& call) {
  NormProblems problems(call, TakeChannels(call));
  const LayerNorm norm = TakeLayerNorm(call, problems.planes);
  const Arrays dy = problems.Operand("dy", problems.image);
  const Arrays scale = problems.Operand("the scale", problems.channel);
  const Arrays dx = problems.Result("dx", problems.image);
  const Arrays dscale = problems.Result("dscale", problems.channel);
  const Arrays dbias = problems.Result("dbias", problems.channel);
  problems.Run([&](Workers& workers, int64_t i) {
    LayerNormGradient(workers, norm, problems.x[i], dy[i], scale[i],
                      {dx[i], nullptr, dscale[i], dbias[i]});
  });
}

}  // namespace jb
