// Seeded slices, pads and pixel shuffles against index arithmetic, on every instruction set.
#include "move/pixel_shuffle.h"
#include "move/slice.h"
#include "random_tensors.h"

namespace jb::testing {
namespace {

constexpr char kZero[16] = {};

// Mostly the same layout, as the package asks for.
Spec LayoutAfter(Random& random, Spec from, const Shape& extents) {
  if (random.OneIn(4)) return RandomLayout(random, from.batch, extents);
  from.extents = extents;
  return from;
}

// Gives run-time sizes to some of the axes that `kept` marks.
void AddSizesToBoth(Random& random, Spec& from, Spec& to, const std::vector<bool>& kept) {
  if (!random.OneIn(4)) return;
  for (int axis = 0; axis < from.rank(); ++axis)
    from.run_time[axis] = kept[axis] && random.OneIn(2);
  for (int64_t example = 0; example < Product(from.batch); ++example) {
    for (int axis = 0; axis < from.rank(); ++axis) {
      if (from.run_time[axis]) from.sizes.push_back(random.Between(0, from.extents[axis]));
    }
  }
  to.run_time = from.run_time;
  to.sizes = from.sizes;
}

bool TrySlice(Workers& workers, Random& random) {
  const Shape counts = RandomExtents(random, 1);
  Shape extents[2], ranges;
  std::vector<bool> whole;
  for (int64_t count : counts) {
    whole.push_back(random.OneIn(3));
    ranges.push_back(whole.back() ? -1 : count);
    for (Shape& own : extents) {
      const bool plain = whole.back() || random.OneIn(2);
      const int64_t step = plain ? 1 : random.Of({1, 1, 1, 1, -1, -1, 2, 2, 3, -2, 17});
      const int64_t before = plain ? 0 : random.Of({0, 1, 1, 3, 16, 21});
      const int64_t span = count ? (count - 1) * std::abs(step) + 1 : 0;
      own.push_back(before + span + (plain ? 0 : random.Of({0, 1, 1, 2, 40})));
      ranges = Joined(ranges, {step > 0 ? before : before + span - 1, step});
    }
  }
  Spec from = RandomLayout(random, RandomBatch(random), extents[0]);
  Spec to = LayoutAfter(random, from, extents[1]);
  if (!Small(from) || !Small(to)) return false;
  AddSizesToBoth(random, from, to, whole);
  const int64_t width = RandomWidth(random);
  const Operand source(from, width, random), target(to, width, random);
  Slice(workers, source.tensor(), source.sizes(), ranges, target.tensor());

  std::vector<const char*> expected;
  target.ForEachIndex([&](const char*, int64_t example, Shape index) {
    bool present = true;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      const int64_t* range = &ranges[5 * axis];
      const int64_t distance = index[axis] - range[3], k = distance / range[4];
      present &= distance % range[4] == 0 && k >= 0 && k < counts[axis];
      index[axis] = range[1] + k * range[2];
    }
    expected.push_back(present ? source.At(example, index) : kZero);
  });
  Expect(target.Holds(expected), "slice ", Ints(ranges), " from ", source, " to ", target);
  return true;
}

bool TryPixelShuffle(Workers& workers, Random& random) {
  const int64_t r = random.Of({1, 2, 2, 2, 3, 4, 5});
  const int64_t mode = random.OneIn(2), inverse = random.OneIn(2);
  const int64_t channels = random.OneIn(2) ? random.Of({1, 3, 16, 32}) : random.Between(0, 40);
  const Shape axes = random.OneIn(2) ? Shape{1, 2, 3} : Shape{3, 1, 2};
  const int c = axes[0], h = axes[1], w = axes[2];
  Shape deep(4, random.Of({1, 1, 3}));
  deep[h] = random.Between(1, 9);
  deep[w] = random.Between(1, 70);
  deep[c] = channels * r * r;
  Shape flat = deep;
  flat[h] *= r;
  flat[w] *= r;
  flat[c] = channels;
  Spec from = RandomLayout(random, RandomBatch(random), inverse ? flat : deep);
  if (random.OneIn(2)) from.blocks = {{c, random.Of({4, 8, 16, 32})}};
  Spec to = LayoutAfter(random, from, inverse ? deep : flat);
  if (!Small(from) || !Small(to)) return false;
  AddSizesToBoth(random, from, to, {true, false, false, false});
  const int64_t width = RandomWidth(random);
  const Operand source(from, width, random), target(to, width, random);
  PixelShuffle(workers, {axes, r, mode, inverse}, source.tensor(), source.sizes(), target.tensor());

  std::vector<const char*> expected;
  target.ForEachIndex([&](const char*, int64_t example, Shape i) {
    if (inverse) {
      const int64_t square = mode ? i[c] % (r * r) : i[c] / channels;
      i[c] = mode ? i[c] / (r * r) : i[c] % channels;
      i[h] = i[h] * r + square / r;
      i[w] = i[w] * r + square % r;
    } else {
      const int64_t square = i[h] % r * r + i[w] % r;
      i[c] = mode ? i[c] * r * r + square : square * channels + i[c];
      i[h] /= r;
      i[w] /= r;
    }
    expected.push_back(source.At(example, i));
  });
  Expect(target.Holds(expected), "pixel shuffle of ", Ints(axes), " by ", r, ", mode ", mode,
         ", inverse ", inverse, " from ", source, " to ", target);
  return true;
}

const bool kMappingsAdded = AddSuite("slices", [] { RunSeeded(1000, TrySlice); }) &&
                            AddSuite("pixel_shuffles", [] { RunSeeded(300, TryPixelShuffle); });

}  // namespace
}  // namespace jb::testing
