// Passes over consecutive pixels of one block of channels: batch and group normalization.
#include "nn/kernels/activation.h"
#include "nn/kernels/pixel_tile.h"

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

#define JB_CHANGE(tile, result)                                                                  \
  tile.Change([&]([[maybe_unused]] Floats value, [[maybe_unused]] int v, [[maybe_unused]] int k) \
                  JB_INLINE_LAMBDA { return result; })

// Calls visit(which of its block, offset) for each vector of these pixels.
template <class Visit>
JB_INLINE void ForPixelVectors(Range pixels, Visit visit) {
  for (int64_t at = pixels.begin * kLanes; at < pixels.end * kLanes; at += kLanes) {
    JB_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) visit(v, at + v * kVectorFloats);
  }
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
  const bool has_start = epilogue.has_start, shifts = epilogue.shifts;
  const Function clamp = epilogue.clamp;
  const auto start = [&](auto& tile) JB_INLINE_LAMBDA {
    tile.template Lead<kSecondLevel, kFrom>(x);
    if (!IsInteger(kTo)) tile.template Lead<kFirstLevel, kImages>(y);
    tile.template LoadFrom<kFrom>(x);
    if (shifts) JB_CHANGE(tile, finish.at[v].Shifted(value));
    if (has_start) JB_CHANGE(tile, finish.at[v].Affine(value));
    if (residual) {
      tile.template Lead<kSecondLevel, kImages>(residual);
      JB_CHANGE(tile, value + LoadFloats<kImages>(residual, tile.OffsetOf(k)));
    }
    if (clamp != Function::kNone) JB_CHANGE(tile, finish.at[0].Raised(value));
    if (clamp == Function::kRelu6) JB_CHANGE(tile, finish.at[0].Lowered(value));
    if (lanes < kLanes) JB_CHANGE(tile, Keep(finish.channels[v], value));
  };
  if (!IsInteger(kTo) && !HasRest(epilogue)) {
    return ForPixelTiles<kTilePixels>({0, pixels}, [&](auto tile) JB_INLINE_LAMBDA {
      start(tile), tile.template StoreTo<kImages>(y, has_bf16);
    });
  }
  // A narrow result is rounded only after the rest.
  constexpr int64_t kRun = IsInteger(kTo) ? kRoundedRun : kActivatedPixels;
  alignas(kVectorBytes) float held[kRun * kLanes];
  for (int64_t first = 0; first < pixels; first += kRun) {
    const Range run = {first, Min(first + kRun, pixels)};
    float* const values =
        kTo == Number::kF32 ? y : Advanced(held + 0, -first * kLanes, Number::kF32);
    ForPixelTiles<kTilePixels>(run, [&](auto tile) JB_INLINE_LAMBDA {
      start(tile), tile.template StoreTo<Number::kF32>(values, false);
    });
    FinishPixels(epilogue, {0, first * kLanes, run.size(), lanes}, values);
    if constexpr (IsInteger(kTo)) {
      RoundPixels(epilogue, lanes, run.size(), held, reinterpret_cast<char*>(y) + first * kLanes);
    } else if constexpr (kTo != Number::kF32) {
      ForPixelTiles<kTilePixels>(run, [&](auto tile) JB_INLINE_LAMBDA {
        tile.template LoadFrom<Number::kF32>(values), tile.template StoreTo<kTo>(y, has_bf16);
      });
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
  const int64_t lanes = block.lanes;
  const BlockFinisher finish(epilogue, lanes);
  const BlockVectors center(block.center), slope(block.slope), offset(block.offset);
  const BlockVectors scale(epilogue.scale);
  const auto activation =
      HasRest(epilogue) ? epilogue.rest->activation : Activation{epilogue.clamp};
  const Gate gate(activation.function);
  const bool smooth = !IsClamp(activation.function);
  const bool clamps = !smooth && activation.function != Function::kNone;
  const bool has_bf16 = epilogue.has_bf16;
  const float* const residual = epilogue.residual;
  const auto argument = [&](int v, Floats centered, int64_t at) JB_INLINE_LAMBDA {
    const Floats value = finish.at[v].Affine(centered);
    return residual ? value + LoadFloats<kType>(residual, at) : value;
  };
  BlockVectors sums, weighted;
  alignas(kVectorBytes) float derivatives[kActivatedPixels * kLanes];
  for (int64_t first = 0, step = smooth ? kActivatedPixels : pixels; first < pixels;
       first += step) {
    const Range run = {first, Min(first + step, pixels)};
    if (smooth) {
      ForPixelVectors(run, [&](int v, int64_t at) JB_INLINE_LAMBDA {
        Store(derivatives + (at - first * kLanes),
              argument(v, LoadFloats<kType>(x, at) - center.at[v], at));
      });
      Differentiate(activation, derivatives, run.size() * kLanes);
    }
    ForPixelTiles<kTilePixels / 2>(run, [&](auto tile) JB_INLINE_LAMBDA {
      auto centered = tile;
      centered.template Lead<kSecondLevel, kType>(x), centered.template LoadFrom<kType>(x);
      JB_CHANGE(centered, value - center.at[v]);
      tile.template Lead<kSecondLevel, kType>(dy), tile.template LoadFrom<kType>(dy);
      if (clamps) JB_CHANGE(tile, Keep(gate(argument(v, centered.at[k], tile.OffsetOf(k))), value));
      if (smooth) JB_CHANGE(tile, value * Load(derivatives + (tile.OffsetOf(k) - first * kLanes)));
      JB_CHANGE(tile, (sums.at[v] += value, weighted.at[v] += value * centered.at[k], value));
      const auto store = [&](auto copy, float* image) JB_INLINE_LAMBDA {
        if (lanes < kLanes) JB_CHANGE(copy, Keep(finish.channels[v], value));
        copy.template Lead<kFirstLevel, kType>(image),
            copy.template StoreTo<kType>(image, has_bf16);
      };
      if (dresidual) store(tile, dresidual);
      if (!dx) return;
      // A zero slope adds nothing, even where x is infinite.
      JB_CHANGE(centered, Keep(slope.at[v] != 0, value) * slope.at[v] + offset.at[v]);
      JB_CHANGE(tile, value * scale.at[v] + centered.at[k]);
      store(tile, dx);
    });
  }
  sums.StoreTo(result), weighted.StoreTo(result + kLanes);
}

#undef JB_CHANGE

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
