// Normalizes each of a few consecutive pixels over all its channels.
#include "nn/kernels/block.h"

namespace jb::JB_ISA {
namespace {

// Calls visit(lane, offset of the first pixel's vector, its channels) for each vector of a pixel.
template <class Visit>
JB_INLINE void ForVectors(const Layers& layers, Visit visit) {
  for (int64_t first = 0, at = 0; first < layers.channels; first += kLanes, at += layers.plane) {
    JB_UNROLL
    for (int lane = 0; lane < kLanes; lane += kVectorFloats) {
      visit(first + lane, at + lane, FirstFloats(layers.channels - first - lane));
    }
  }
}

template <class Visit>
JB_INLINE void ForPixels(const Layers& layers, Visit visit) {
  JB_UNROLL
  for (int i = 0; i < kLayerPixels; ++i) {
    if (__builtin_expect(i < layers.pixels, true)) visit(i);
  }
}

// The pixels' means of value(lane, offset, i) over the channels.
template <class Value>
JB_INLINE void FindMeans(const Layers& layers, float (&means)[kLayerPixels], Value value) {
  Floats sums[kLayerPixels] = {};
  double totals[kLayerPixels] = {};
  const auto drain = [&]() JB_INLINE_LAMBDA {
    ForPixels(layers, [&](int i) JB_INLINE_LAMBDA {
      totals[i] += SumAcross(sums[i])[0];
      sums[i] = Floats{};
    });
  };
  ForVectors(layers, [&](int64_t lane, int64_t at, Mask channels) JB_INLINE_LAMBDA {
    if (__builtin_expect(lane % kLayerSumChannels == kLayerSumChannels - kLanes, false)) drain();
    ForPixels(layers, [&](int i) JB_INLINE_LAMBDA {
      sums[i] += Keep(channels, value(lane, at + i * kLanes, i));
    });
  });
  drain();
  const double share = 1. / layers.channels;
  for (int i = 0; i < kLayerPixels; ++i) means[i] = totals[i] * share;
}

template <Number kType>
struct Statistics {
  JB_INLINE Statistics(const Layers& layers, const float* x) {
    if (layers.centered) {
      FindMeans(layers, mean, [&](int64_t, int64_t at, int) JB_INLINE_LAMBDA {
        return LoadFloats<kType>(x, at);
      });
    }
    FindMeans(layers, inverse, [&](int64_t, int64_t at, int i) JB_INLINE_LAMBDA {
      Prefetch<kSecondLevel>(Advanced(x, at + kLayerPixels * kLanes, kType), 0);
      const Floats centered = LoadFloats<kType>(x, at) - mean[i];
      return centered * centered;
    });
    for (float& value : inverse) value = 1 / __builtin_sqrtf(value + layers.epsilon);
  }

  JB_INLINE Floats Normalized(const float* x, int64_t at, int i) const {
    return (LoadFloats<kType>(x, at) - mean[i]) * inverse[i];
  }

  float mean[kLayerPixels] = {}, inverse[kLayerPixels];  // Of the deviation.
};

template <Number kType>
void NormalizeNumbers(const Layers& given, const float* x, float* y) {
  const Layers layers = given;
  const Statistics<kType> statistics(layers, x);
  ForVectors(layers, [&](int64_t lane, int64_t at, Mask channels) JB_INLINE_LAMBDA {
    const Finisher finish(layers.epilogue, lane);
    ForPixels(layers, [&](int i) JB_INLINE_LAMBDA {
      const int64_t offset = at + i * kLanes;
      Prefetch<kSecondLevel>(Advanced(y, offset + kLayerPixels * kLanes, kType), 0);
      const Floats value = finish(statistics.Normalized(x, offset, i), offset);
      StoreFloats<kType>(y, offset, Keep(channels, value), layers.epilogue.has_bf16);
    });
  });
}

}  // namespace

// A narrow image takes only the post-ops that are in registers.
void NormalizeLayers(const Layers& layers, const float* x, float* y) {
  WithFloatType(layers.epilogue.type,
                [&](auto type) { NormalizeNumbers<type.value>(layers, x, y); });
  for (int64_t block = 0; block < Blocks(layers.channels); ++block) {
    const int64_t lanes = LanesOf(block, layers.channels);
    FinishPixels(layers.epilogue, {block * kLanes, block * layers.plane, layers.pixels, lanes}, y);
  }
}

// Adds to `sums`: for each block, one for the bias's gradient and one for the scale's.
void PullBackLayers(const Layers& given, const float* x, const float* dy, float* dx, float* sums) {
  const Layers layers = given;
  const Statistics<Number::kF32> statistics(layers, x);
  const auto scaled = [&](int64_t lane, int64_t at, int) JB_INLINE_LAMBDA {
    return Load(dy + at) * Load(layers.epilogue.scale + lane);
  };
  float plain[kLayerPixels] = {}, weighted[kLayerPixels];
  if (layers.centered) FindMeans(layers, plain, scaled);
  FindMeans(layers, weighted, [&](int64_t lane, int64_t at, int i) JB_INLINE_LAMBDA {
    Prefetch<kSecondLevel>(dy, at + kLayerPixels * kLanes);
    return scaled(lane, at, i) * statistics.Normalized(x, at, i);
  });
  ForVectors(layers, [&](int64_t lane, int64_t at, Mask channels) JB_INLINE_LAMBDA {
    Floats dscale = {}, dbias = {};
    ForPixels(layers, [&](int i) JB_INLINE_LAMBDA {
      const int64_t offset = at + i * kLanes;
      const Floats normalized = statistics.Normalized(x, offset, i), gradient = Load(dy + offset);
      dscale += gradient * normalized;
      dbias += gradient;
      const Floats direct = scaled(lane, offset, i) - plain[i];
      Prefetch<kSecondLevel>(dx, offset + kLayerPixels * kLanes);
      Store(dx + offset,
            Keep(channels, (direct - normalized * weighted[i]) * statistics.inverse[i]));
    });
    AddTo(sums + OffsetOfLane(2 * kLanes, lane), dbias);
    AddTo(sums + OffsetOfLane(2 * kLanes, lane) + kLanes, dscale);
  });
}

}  // namespace jb::JB_ISA
