// Seeded shapes and layouts for the tests of moves.
#pragma once

#include "oracle.h"

namespace jb::testing {

inline constexpr int64_t kMostSlots = 40000;

inline int64_t RandomWidth(Random& random) { return random.Of({1, 1, 1, 2, 2, 4, 4, 4, 8, 16}); }

inline Shape RandomBatch(Random& random) {
  Shape batch(random.Of({0, 0, 1, 1, 2}));
  for (int64_t& extent : batch) extent = random.OneIn(50) ? 0 : random.Of({1, 2, 2, 3, 5, 26});
  return batch;
}

// Few long axes reach the vector kernels, and many short ones the planner's corners.
inline Shape RandomExtents(Random& random, int least_rank) {
  Shape extents(std::max<int64_t>(least_rank, random.Of({0, 1, 2, 2, 2, 2, 3, 3, 3, 4, 6})));
  const int64_t longest = extents.size() <= 1 ? 20000 : extents.size() == 2 ? 300 : 40;
  for (int64_t& extent : extents) {
    extent = random.OneIn(60)  ? 0
             : random.OneIn(3) ? random.Of({1, 2, 3, 4, 8, 9, 16, 32, 49, 64, 116})
                               : random.Between(1, random.OneIn(3) ? 6 : longest);
  }
  if (extents.size() == 2 && random.OneIn(5)) {
    extents = {random.OneIn(3) ? 3 : random.Between(2, 33), random.Between(500, 3000)};
    if (random.OneIn(2)) std::swap(extents[0], extents[1]);
  }
  return extents;
}

inline Spec RandomLayout(Random& random, const Shape& batch, const Shape& extents,
                         int kept_axes = 0) {
  Spec spec;
  spec.batch = batch;
  spec.extents = extents;
  spec.run_time.resize(extents.size());
  spec.implicit_sizes = random.OneIn(3);
  const int rank = spec.rank();
  for (int axis = 0; axis < rank; ++axis) spec.order.push_back(axis);
  if (kept_axes == rank) return spec;
  for (int axis = kept_axes, moved = random.OneIn(2); moved && axis < rank; ++axis) {
    std::swap(spec.order[axis], spec.order[random.Between(axis, rank - 1)]);
  }
  for (int count = random.Of({0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 5}); count > 0; --count) {
    const int64_t size = random.OneIn(5) ? random.Between(1, 24) : random.Of({2, 4, 8, 16, 16, 32});
    spec.blocks.push_back({static_cast<int>(random.Between(kept_axes, rank - 1)), size});
  }
  return spec;
}

inline void AddRunTimeSizes(Random& random, Spec& spec, int static_axis = -1) {
  for (int axis = spec.example_rank; axis < spec.rank(); ++axis) {
    spec.run_time[axis] = axis != static_axis && random.OneIn(2);
  }
  int64_t examples = Product(spec.batch);
  for (int axis = 0; axis < spec.example_rank; ++axis) examples *= spec.extents[axis];
  const bool ragged = random.OneIn(2);
  for (int64_t example = 0; example < examples; ++example) {
    for (int axis = 0, i = 0; axis < spec.rank(); ++axis) {
      if (!spec.run_time[axis]) continue;
      const int64_t extent = spec.extents[axis];
      const int64_t fresh = random.OneIn(4) ? extent : random.Between(0, extent);
      spec.sizes.push_back(ragged || example == 0 ? fresh : spec.sizes[i]);
      ++i;
    }
  }
}

inline bool Small(const Spec& spec) {
  int64_t slots = 1;
  for (int64_t extent : spec.StoredShape()) slots *= std::max<int64_t>(extent, 1);
  return slots <= kMostSlots;
}

// `attempt` returns false if its draw was too large.
inline void RunSeeded(int count, bool (*attempt)(Workers&, Random&)) {
  ThreadPool workers(3);
  const auto run = [&](int share) {
    for (int seed = 0; seed < ScaledCount(count) / share; ++seed) {
      Random random(seed * 3 + __builtin_popcount(ActiveFeatures()));
      VaryTuning(random);
      while (!attempt(workers, random)) continue;
    }
  };
  ForEachIsa([&] { run(1); });
  if (ActiveFeatures() & kAvx512Vbmi) run(2);
}

}  // namespace jb::testing
