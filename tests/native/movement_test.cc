// Seeded reorders, reshapes and permutes against the oracle, on every instruction set.
#include "move/copy/run_list.h"
#include "move/permute.h"
#include "move/reorder.h"
#include "move/reshape.h"
#include "random_tensors.h"

namespace jb::testing {
namespace {

bool Linear(const Spec& spec) {
  return spec.blocks.empty() && std::is_sorted(spec.order.begin(), spec.order.end()) &&
         (spec.rank() == 0 || !std::count(spec.run_time.begin() + 1, spec.run_time.end(), true));
}

void ExpectReorder(Workers& workers, Random& random, const Spec& from, const Spec& to) {
  const int64_t width = RandomWidth(random);
  const Operand source(from, width, random), target(to, width, random);
  Reorder(workers, source.tensor(), source.sizes(), target.tensor());
  Expect(target.Holds(source.Elements()), "reorder from ", source, " to ", target);
  if (source.sizes() || target.tensor().bytes > kListedBytes) return;
  const Operand listed(to, width, random);
  const View read = source.tensor().view, written = listed.tensor().view;
  RunList(read, written).Run(read.data, written.data);
  Expect(listed.Holds(source.Elements()), "the runs from ", source, " to ", listed);
}

bool TryReorder(Workers& workers, Random& random) {
  Spec from = RandomLayout(random, RandomBatch(random), RandomExtents(random, 0));
  Spec to = RandomLayout(random, from.batch, from.extents);
  if (!Small(from) || !Small(to)) return false;
  if (random.OneIn(4)) AddRunTimeSizes(random, from);
  to.run_time = from.run_time;
  to.sizes = from.sizes;
  ExpectReorder(workers, random, from, to);
  return true;
}

// Channels by pixels, in the layouts that have kernels of their own.
bool TryImageReorder(Workers& workers, Random& random) {
  const Shape batch = {random.Of({1, 2, 5})};
  const Shape extents = {
      random.OneIn(2) ? random.Of({3, 3, 2, 4, 8, 16, 32}) : random.Between(1, 70),
      random.OneIn(3) ? random.Of({16, 64, 128}) : random.Between(1, 200)};
  Spec specs[2];
  for (Spec& spec : specs) {
    spec = RandomLayout(random, batch, extents, 2);
    const int64_t block = random.Of({0, 0, 0, 1, 1, 1, 2, 4, 4, 8, 16, 32});
    if (block == 1) spec.order = {1, 0};
    if (block > 1) spec.blocks = {{0, block}};
  }
  ExpectReorder(workers, random, specs[0], specs[1]);
  return true;
}

Shape RandomFactors(Random& random, int64_t count) {
  Shape factors;
  for (int more = random.Between(0, 3); more > 0; --more) {
    const int64_t factor = std::gcd(count, random.Of({1, 2, 3, 4, 6, 7, 16, 20, 48, 1160}));
    factors.push_back(factor);
    count /= factor;
  }
  return Joined({count}, factors);
}

void ExpectReshape(Workers& workers, Random& random, const Spec& from, const Spec& to,
                   int64_t longest) {
  const int64_t width = RandomWidth(random);
  const Operand source(from, width, random), target(to, width, random);
  const Array scratch(Joined(from.batch, {longest + random.Of({0, 0, 3})}), width, random);
  const Buffer scratch_buffer = scratch.buffer();
  Reshape(workers, source.tensor(), source.sizes(), target.tensor(), target.sizes(),
          Linear(from) || Linear(to) ? nullptr : &scratch_buffer);
  Expect(target.Holds(source.Elements()), "reshape from ", source, " to ", target);
}

bool TryReshape(Workers& workers, Random& random) {
  const Spec from = RandomLayout(random, RandomBatch(random), RandomExtents(random, 0));
  if (!Small(from)) return false;
  const int64_t count = Product(from.extents);
  const Spec to = RandomLayout(random, from.batch, RandomFactors(random, count));
  if (!Small(to)) return false;
  ExpectReshape(workers, random, from, to, count);
  return true;
}

// Packs examples of run-time sizes into rows, and unpacks them again.
bool TryPacking(Workers& workers, Random& random) {
  // Many tiny examples share their plans.
  const bool tiny = random.OneIn(3);
  const Shape extents =
      tiny ? Shape{random.Between(100, 600), random.Between(1, 5), random.Between(1, 3)}
           : RandomExtents(random, 1);
  const int example_rank = tiny ? 1 : random.Between(0, extents.size() - 1);
  Spec ragged = RandomLayout(random, RandomBatch(random), extents, example_rank);
  if (!Small(ragged)) return false;
  ragged.example_rank = example_rank;
  AddRunTimeSizes(random, ragged);

  const int64_t lines = Product(ragged.batch);
  int64_t examples = 1, row = 0, longest = 0;
  for (int axis = 0; axis < example_rank; ++axis) examples *= extents[axis];
  Shape counts(lines);
  for (int64_t example = 0, used = 0; example < lines * examples; ++example) {
    int64_t count = 1;
    for (int axis = example_rank; axis < ragged.rank(); ++axis) {
      count *= ragged.run_time[axis] ? ragged.sizes[used++] : extents[axis];
    }
    counts[example / examples] += count;
  }
  for (int64_t count : counts) row = std::gcd(row, count), longest = std::max(longest, count);
  row = RandomFactors(random, std::max<int64_t>(row, 1))[0];

  Spec packed = RandomLayout(random, ragged.batch, {longest / row + random.Of({0, 1, 9}), row});
  if (!Small(packed)) return false;
  packed.run_time[0] = true;
  for (int64_t count : counts) packed.sizes.push_back(count / row);
  ExpectReshape(workers, random, ragged, packed, longest);
  ExpectReshape(workers, random, packed, ragged, longest);
  return true;
}

Shape RandomParts(Random& random, int64_t total) {
  Shape parts;
  for (int more = random.Of({0, 0, 0, 1, 1, 4}); more > 0; --more) {
    parts.push_back(random.Between(0, total));
    total -= parts.back();
  }
  return Joined(parts, {total});
}

bool TryPermute(Workers& workers, Random& random) {
  Spec layout = RandomLayout(random, RandomBatch(random), RandomExtents(random, 1));
  int axis = random.Between(0, layout.rank() - 1);
  if (random.OneIn(2)) layout.blocks = {{axis, random.Of({2, 4, 8, 8, 12, 16, 16, 32, 64})}};
  int64_t groups = random.OneIn(8) ? random.Between(1, 60) : random.Of({1, 2, 2, 3, 4, 8});
  if (random.OneIn(6)) {
    // Blocked channels in many groups take tiles.
    layout = RandomLayout(random, {random.Between(1, 3)},
                          {random.Between(60, 200), random.Between(20, 90)}, 2);
    layout.blocks = {{axis = 0, random.Of({4, 8, 16, 32})}};
    groups = random.Of({4, 8, 8, 16});
  }
  const int64_t total = layout.extents[axis] = CeilDiv(layout.extents[axis], groups) * groups;
  if (!Small(layout)) return false;
  if (random.OneIn(5)) AddRunTimeSizes(random, layout, axis);
  const bool inverse = random.OneIn(3);
  const int64_t width = RandomWidth(random);

  Shape sizes[2] = {RandomParts(random, total), RandomParts(random, total)};
  std::deque<Operand> parts[2];
  std::vector<Buffer> buffers[2];
  for (int side : {0, 1}) {
    for (int64_t& size : sizes[side]) {
      layout.extents[axis] = size;
      buffers[side].push_back(parts[side].emplace_back(layout, width, random).buffer());
      size = layout.Fields()[2 + axis];
    }
  }
  Shape fields = layout.Fields();
  fields[2 + axis] = 0;
  // A second call finds its plan kept.
  for (int calls = random.Of({1, 1, 2}); calls > 0; --calls) {
    Permute(workers, {DecodeDescriptor(fields), axis, groups, inverse, sizes[0], sizes[1]},
            buffers[0], parts[0][0].sizes(), buffers[1]);
  }

  // The elements at each index of the concatenated axis, in logical order.
  std::vector<std::vector<const char*>> slices(total);
  int64_t first = 0;
  for (const Operand& input : parts[0]) {
    input.ForEachElement(axis, [&](const char* at, int64_t i) { slices[first + i].push_back(at); });
    first += input.spec().extents[axis];
  }
  first = 0;
  Shape used(total);
  for (const Operand& output : parts[1]) {
    std::vector<const char*> expected;
    output.ForEachElement(axis, [&](const char*, int64_t i) {
      const int64_t g = inverse ? total / groups : groups, to = first + i;
      expected.push_back(slices[to % g * (total / g) + to / g][used[to]++]);
    });
    Expect(output.Holds(expected), "permute of axis ", axis, " in ", groups, " groups, inverse ",
           inverse, ", from ", Ints(sizes[0]), " to ", Ints(sizes[1]), ": ", output);
    first += output.spec().extents[axis];
  }
  return true;
}

const bool kMovesAdded = AddSuite("reorders", [] { RunSeeded(2000, TryReorder); }) &&
                         AddSuite("permutes", [] { RunSeeded(2000, TryPermute); }) &&
                         AddSuite("image_reorders", [] { RunSeeded(1500, TryImageReorder); }) &&
                         AddSuite("reshapes", [] { RunSeeded(500, TryReshape); }) &&
                         AddSuite("packings", [] { RunSeeded(500, TryPacking); });

}  // namespace
}  // namespace jb::testing
