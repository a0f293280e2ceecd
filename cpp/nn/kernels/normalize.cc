// Passes over consecutive pixels of one block of channels: batch and group normalization.
#include "nn/kernels/activation.h"
#include "nn/kernels/typed.h"

namespace jb::JB_ISA {
namespace {

// The rest of an epilogue takes this many pixels at a time, between the passes over memory.
constexpr int64_t kActivatedPixels = 16, kRoundedRun = 64;

[[gnu::noinline]] void Differentiate(const Activation activation, float* values, int64_t floats) {
  WithConstant<kFunctions - 1>(int64_t(activation.function), [&](auto function) JB_INLINE_LAMBDA {
    for (int64_t at = 0; at < floats; at += kVectorFloats)
      Store(values + at,
            Derivative({Function(function.value), activation.slope}, Load(values + at)));
  });
}

// Calls visit(which of its block, offset) for each vector of these pixels.
template <class Visit>
JB_INLINE void ForPixelVectors(Range pixels, Visit visit) {
  for (int64_t at = pixels.begin * kLanes; at < pixels.end * kLanes; at += kLanes) {
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) visit(v, at + v * kVectorFloats);
  }
}

// Stores value(which of its block, offset) for each. Two vectors are narrowed as quickly as one.
template <Number kType, class Value>
JB_INLINE void StorePixels(float* y, int64_t pixels, bool has_bf16, Value value) {
  ForPixelVectors({0, pixels}, [&](int v, int64_t at) JB_INLINE_LAMBDA {
    if constexpr (kType == Number::kF32 || kBlockVectors == 1) {
      StoreFloats<kType>(y, at, value(v, at), has_bf16);
    } else if (v % 2 == 0) {
      StoreNumbers<kType>(reinterpret_cast<char*>(Advanced(y, at, kType)),
                          [&](int i)
                              JB_INLINE_LAMBDA { return value(v + i, at + i * kVectorFloats); });
    }
  });
}

// One block of values in registers.
struct BlockVectors {
  BlockVectors() = default;
  JB_INLINE explicit BlockVectors(const float* values) { __builtin_memcpy(at, values, sizeof at); }
  JB_INLINE void StoreTo(float* values) const { __builtin_memcpy(values, at, sizeof at); }

  Floats at[kBlockVectors] = {};
};

struct BlockFinisher {
  JB_INLINE BlockFinisher(const Epilogue& epilogue, int64_t lanes) {
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      at[v] = Finisher(epilogue, v * kVectorFloats);
      channels[v] = FirstFloats(lanes - v * kVectorFloats);
    }
  }

  Finisher at[kBlockVectors];
  Mask channels[kBlockVectors];
};

template <Number kFrom, Number kTo>
void ApplyToNumbers(const Epilogue& epilogue, int64_t lanes, int64_t pixels, const float* x,
                    float* y) {
  constexpr Number kImages = ImageTypeFor(kTo);
  const BlockFinisher finish(epilogue, lanes);
  const float* const residual = epilogue.residual;
  const bool has_bf16 = epilogue.has_bf16;
  const auto loaded = [&](int v, int64_t at) JB_INLINE_LAMBDA {
    if (v == 0) Prefetch<kSecondLevel>(Advanced(x, at, kFrom), kLeadFloats);
    if (v == 0 && !IsInteger(kTo)) Prefetch(Advanced(y, at, kTo), kLeadFloats);
    return LoadFloats<kFrom>(x, at);
  };
  const auto finished = [&](int v, int64_t at) JB_INLINE_LAMBDA {
    Floats value = finish.at[v].Affine(finish.at[v].Shifted(loaded(v, at)));
    if (residual) {
      if (v == 0) Prefetch<kSecondLevel>(Advanced(residual, at, kImages), kLeadFloats);
      value += LoadFloats<kImages>(residual, at);
    }
    return Keep(finish.channels[v], finish.at[v].Lowered(finish.at[v].Raised(value)));
  };
  if (!IsInteger(kTo) && !HasRest(epilogue)) {
    if (epilogue.has_start || lanes < kLanes)
      return StorePixels<kImages>(y, pixels, has_bf16, finished);
    return StorePixels<kImages>(y, pixels, has_bf16, loaded);
  }
  // A narrow result is rounded only after the rest.
  constexpr int64_t kRun = IsInteger(kTo) ? kRoundedRun : kActivatedPixels;
  alignas(kVectorBytes) float held[kRun * kLanes];
  for (int64_t first = 0; first < pixels * kLanes; first += kRun * kLanes) {
    const Range run = {0, Min(kRun, pixels - first / kLanes)};
    float* const values = kTo == Number::kF32 ? y + first : held;
    ForPixelVectors(run, [&](int v, int64_t at)
                             JB_INLINE_LAMBDA { Store(values + at, finished(v, first + at)); });
    FinishPixels(epilogue, {0, first, run.size(), lanes}, Advanced(values, -first, Number::kF32));
    if constexpr (IsInteger(kTo)) {
      RoundPixels(epilogue, lanes, run.size(), held, reinterpret_cast<char*>(y) + first);
    } else if constexpr (kTo != Number::kF32) {
      StorePixels<kTo>(Advanced(y, first, kTo), run.size(), has_bf16,
                       [&](int, int64_t at) JB_INLINE_LAMBDA { return Load(held + at); });
    }
  }
}

template <Number kType>
void SumNumbers(const ChannelBlock& block, int64_t pixels, const float* x, float* result) {
  const BlockVectors center(block.center);
  BlockVectors sums, squares;
  ForPixelVectors({0, pixels}, [&](int v, int64_t at) JB_INLINE_LAMBDA {
    if (v == 0) Prefetch<kSecondLevel>(Advanced(x, at, kType), 2 * kLeadFloats);
    const Floats centered = LoadFloats<kType>(x, at) - center.at[v];
    sums.at[v] += centered, squares.at[v] += centered * centered;
  });
  sums.StoreTo(result), squares.StoreTo(result + kLanes);
}

template <Number kType>
void PullBackNumbers(const ChannelBlock& block, int64_t pixels, const float* x, const float* dy,
                     float* dx, float* dresidual, float* result) {
  const Epilogue& epilogue = block.epilogue;
  const BlockFinisher finish(epilogue, block.lanes);
  const BlockVectors center(block.center), slope(block.slope), offset(block.offset);
  const BlockVectors scale(epilogue.scale);
  const auto activation =
      HasRest(epilogue) ? epilogue.rest->activation : Activation{epilogue.clamp};
  const Gate gate(activation.function);
  const bool smooth = !IsClamp(activation.function);
  const bool clamps = !smooth && activation.function != Function::kNone;
  const bool has_bf16 = epilogue.has_bf16;
  BlockVectors sums, weighted;
  alignas(kVectorBytes) float derivatives[kActivatedPixels * kLanes];
  for (int64_t first = 0, step = smooth ? kActivatedPixels : pixels; first < pixels;
       first += step) {
    const Range run = {first, Min(first + step, pixels)};
    if (smooth) {
      ForPixelVectors(run, [&](int v, int64_t at) JB_INLINE_LAMBDA {
        const Floats argument =
            finish.at[v].template Argument<kType>(LoadFloats<kType>(x, at) - center.at[v], at);
        Store(derivatives + (at - first * kLanes), argument);
      });
      Differentiate(activation, derivatives, run.size() * kLanes);
    }
    ForPixelVectors(run, [&](int v, int64_t at) JB_INLINE_LAMBDA {
      if (v == 0) Prefetch<kSecondLevel>(Advanced(x, at, kType), kLeadFloats);
      if (v == 0) Prefetch<kSecondLevel>(Advanced(dy, at, kType), kLeadFloats);
      if (v == 0 && dx) Prefetch(Advanced(dx, at, kType), kLeadFloats);
      const Floats centered = LoadFloats<kType>(x, at) - center.at[v];
      Floats gradient = LoadFloats<kType>(dy, at);
      if (clamps)
        gradient = Keep(gate(finish.at[v].template Argument<kType>(centered, at)), gradient);
      if (smooth) gradient *= Load(derivatives + (at - first * kLanes));
      sums.at[v] += gradient, weighted.at[v] += gradient * centered;
      if (dresidual)
        StoreFloats<kType>(dresidual, at, Keep(finish.channels[v], gradient), has_bf16);
      // A zero slope adds nothing, even where x is infinite.
      const Floats indirect = Keep(slope.at[v] != 0, centered) * slope.at[v] + offset.at[v];
      if (dx)
        StoreFloats<kType>(dx, at, Keep(finish.channels[v], gradient * scale.at[v] + indirect),
                           has_bf16);
    });
  }
  sums.StoreTo(result), weighted.StoreTo(result + kLanes);
}

}  // namespace

void SumMoments(const ChannelBlock& block, int64_t pixels, const float* x, float* result) {
  WithFloatType(block.epilogue.type,
                [&](auto type) { SumNumbers<type.value>(block, pixels, x, result); });
}

void ApplyEpilogue(const Epilogue& epilogue, int64_t lanes, int64_t pixels, const float* x,
                   Number type, float* y) {
  if (IsInteger(epilogue.type) && type == Number::kF32 && !epilogue.has_start && !HasRest(epilogue))
    return RoundPixels(epilogue, lanes, pixels, x, reinterpret_cast<char*>(y));
  WithFloatType(type, [&](auto from) {
    if (IsInteger(epilogue.type))
      return ApplyToNumbers<decltype(from)::value, Number::kS8>(epilogue, lanes, pixels, x, y);
    WithFloatType(epilogue.type, [&](auto to) {
      ApplyToNumbers<decltype(from)::value, decltype(to)::value>(epilogue, lanes, pixels, x, y);
    });
  });
}

// Either image that it writes may be null.
void PullBackPixels(const ChannelBlock& block, int64_t pixels, const float* x, const float* dy,
                    float* dx, float* dresidual, float* result) {
  WithFloatType(block.epilogue.type, [&](auto type) {
    PullBackNumbers<type.value>(block, pixels, x, dy, dx, dresidual, result);
  });
}

}  // namespace jb::JB_ISA
