// Seeded conversions against scalar arithmetic, on every instruction set.
#include "move/convert.h"

#include <cmath>

#include "random_tensors.h"

namespace jb::testing {
namespace {

template <class To, class From>
To Reinterpreted(From from) {
  To to = {};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

float ReadNumber(Number type, const char* at) {
  uint32_t bits = 0;
  std::memcpy(&bits, at, WidthOf(type));
  if (type == Number::kS8) return static_cast<int8_t>(bits);
  if (type == Number::kU8) return bits;
  if (type != Number::kF16) return Reinterpreted<float>(type == Number::kF32 ? bits : bits << 16);
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                    : std::ldexp(1.f * fraction, -24);
  return bits >> 15 ? -size : size;
}

// The nearest value of a floating type, or the even one of two.
float RoundedTo(Number type, float value) {
  if (type == Number::kF32 || !std::isfinite(value) || value == 0) return value;
  const bool half = type == Number::kF16;
  const int last_bit = std::max(std::ilogb(value), half ? -14 : -126) - (half ? 10 : 7);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(1. * value, -last_bit)), last_bit);
  return std::abs(rounded) >= (half ? 0x1p16 : 0x1p128) ? std::copysign(INFINITY, value) : rounded;
}

float Converted(const Conversion& conversion, float value, float scale, float zero_point) {
  if (!IsInteger(conversion.to)) {
    return RoundedTo(conversion.to, conversion.scale ? (value - zero_point) * scale : value);
  }
  const int low = conversion.to == Number::kS8 ? -128 : 0;
  if (conversion.scale) {
    value = std::isnan(value / scale) ? zero_point : std::nearbyint(value / scale) + zero_point;
  } else if (IsInteger(conversion.from)) {
    return ((static_cast<int>(value) - low) & 255) + low;
  }
  return std::isnan(value) ? 0 : static_cast<int>(std::clamp<float>(value, low, low + 255));
}

// Noise has every kind of value, but few that are near integers or ties.
void AddTies(Random& random, const Operand& source) {
  source.ForEachElement(-1, [&](const char* at, int64_t) {
    if (random.OneIn(2)) return;
    const float tie = random.OneIn(2) ? random.Between(-1200, 1200) / 4.f
                                      : Reinterpreted<float>(random.Bits() & 0xffff9000);
    std::memcpy(const_cast<char*>(at), &tie, sizeof tie);
  });
}

bool TryConvert(Workers& workers, Random& random) {
  Spec from = RandomLayout(random, RandomBatch(random), RandomExtents(random, 0));
  Spec to = random.OneIn(4) ? from : RandomLayout(random, from.batch, from.extents);
  if (!Small(from) || !Small(to)) return false;
  if (random.OneIn(5)) AddRunTimeSizes(random, from);
  to.run_time = from.run_time;
  to.sizes = from.sizes;

  const bool batched = random.OneIn(4), scaled = !random.OneIn(3);
  Conversion conversion = {Number(random.Between(0, 4)), Number(random.Between(0, 4)), {}, {}};
  Shape dims;
  for (int64_t extent : from.extents) dims.push_back(random.OneIn(3) ? extent : 1);
  const Shape shape = batched ? Joined(from.batch, dims) : dims;
  if (!Product(shape) && from.sizes.size()) return false;
  std::vector<float> scales, zero_points;
  for (int64_t i = 0; i < Product(shape); ++i) {
    scales.push_back(random.OneIn(20) ? random.OneIn(2) ? 0x1p-130f : 0x1.8p127f
                                      : random.Between(-2, 40) / 8.f);
    zero_points.push_back(random.Between(0, 127) * (IsInteger(conversion.to) ? 1 : 0.3f));
  }
  const Buffer scale = {reinterpret_cast<char*>(scales.data()), shape, 4};
  const Buffer zero_point = {reinterpret_cast<char*>(zero_points.data()), shape, 4};
  if (scaled) conversion.scale = &scale, conversion.zero_point = &zero_point;

  const Operand source(from, WidthOf(conversion.from), random);
  const Operand target(to, WidthOf(conversion.to), random);
  if (conversion.from == Number::kF32) AddTies(random, source);
  Convert(workers, conversion, source.tensor(), source.sizes(), target.tensor());

  const std::vector<const char*> results = target.Elements();
  size_t count = 0;
  source.ForEachIndex([&](const char* at, int64_t example, const Shape& index) {
    int64_t own = batched ? example : 0;
    for (size_t i = 0; i < dims.size(); ++i) own = own * dims[i] + index[i] % dims[i];
    const float value = ReadNumber(conversion.from, at);
    const float expected = Converted(conversion, value, scales[own], zero_points[own]);
    const float found = ReadNumber(conversion.to, results[count++]);
    if (std::isnan(expected) && std::isnan(found)) return;
    Expect(Reinterpreted<uint32_t>(found) == Reinterpreted<uint32_t>(expected), value, " became ",
           found, ", not ", expected, ", from ", source, " to ", target, " with scales ",
           Ints(shape), scaled ? "" : " unused");
  });
  Expect(target.Holds(results), "the padding is not zero from ", source, " to ", target);
  return true;
}

const bool kConversionsAdded = AddSuite("conversions", [] { RunSeeded(800, TryConvert); });

}  // namespace
}  // namespace jb::testing
