// A task takes a chunk of squares to a piece of the outputs:
//
//   transform the chunk's inputs
//   for each panel of these outputs:
//     for each span of the segments:
//       transform those weights, and test them        (once, if the kernel is small)
//       sums[point][panel][chunk] += inputs[point][span][chunk] * weights[point], for each point
//     untransform the sums, and finish them
//
// A large kernel is quicker to transform again than to fetch transformed.
#include <atomic>
#include <cstring>

#include "nn/conv/squares.h"
#include "nn/widened.h"

namespace jb::nn {
namespace {

struct WinogradPlan {
  WinogradPlan(const Workers& workers, const Conv& conv, const SquareGrid& grid,
               const Tuning& tuning = ActiveTuning()) {
    const int64_t points = grid.Points(), segments = grid.Segments(), blocks = Blocks(conv.outputs);
    const double weights = 1. * points * grid.Terms() * blocks, squares = grid.Count();
    const int64_t tile = conv.microkernel->tile_squares;
    keeps_weights = weights * kLanes <= tuning.kept_weight_floats;
    spans = EvenCut::AtMost(segments,
                            keeps_weights ? kMostWinogradSegments : grid.Fewer(kWinogradSegments));
    panel_blocks = keeps_weights ? kMostWinogradBlocks : kWinogradBlocks;
    const int64_t in_cache =
        kPointFloats / (points * kLanes * (segments + Min(blocks, panel_blocks)));
    const int64_t wanted =
        keeps_weights ? Max(in_cache, 2 * tile) : grid.Fewer(tuning.winograd_squares);
    const int64_t most =
        std::min({wanted, kMostSquares, kMostTransformedBlocks / points / segments});
    const int64_t unit = most >= tile && squares > 8 * most ? tile : 1;
    chunks = EvenCut::AtMost(grid.Count(), most, unit);
    threads = ThreadsFor(workers, squares * weights / 2);
    // Threads that share a chunk each transform its inputs, and those that share outputs their
    // weights.
    const double for_inputs = squares * segments * points * kPointOperations;
    const double for_weights = weights * kPointOperations;
    const int64_t fewest = chunks.pieces();
    double least = INFINITY;  // What the busiest thread does.
    for (int64_t sharing = 1; sharing <= Min(threads, blocks); ++sharing) {
      const int64_t teams = threads / sharing, turns = CeilDiv(fewest, teams);
      const double for_outputs =
          squares * weights / teams + for_weights * (keeps_weights ? 1 : turns);
      const double own = for_inputs / teams + for_outputs * CeilDiv(blocks, sharing) / blocks;
      if (own >= least) continue;
      least = own, outputs = EvenCut::Into(blocks, sharing);
      chunks = EvenCut::Into(grid.Count(), turns * teams, unit);
    }
    operations = squares * (weights + blocks * points * kPointOperations) +
                 for_inputs * outputs.pieces() +
                 for_weights * (keeps_weights ? threads / outputs.pieces() : chunks.pieces());
  }

  bool keeps_weights;
  int64_t panel_blocks, threads;
  // Of the segments, the squares and the blocks.
  EvenCut spans, chunks, outputs;
  double operations;  // On blocks.
};

// The transforms cancel terms, so a zero would no longer hide its input, nor a tiny tap keep its
// sign. An input that has such taps for a block is left out of them, and added directly.
struct DirectInput {
  int64_t segment, lane;
  float taps[Power(kWinogradTaps, kMostWinogradRank)][kLanes];
};

// What transforming a block's weights has shown.
struct BlockWeights {
  // Each such input costs what two do by the direct method.
  bool HasTooManyDirect(int64_t terms) const { return int64_t(direct.size()) * 4 > terms; }

  // With weights of one sign, even a sum that underflows must have that sign.
  bool NeedsDirectMethod(int64_t terms, int64_t lanes) const {
    return HasTooManyDirect(terms) ||
           !std::equal(signs.positive, signs.positive + lanes, signs.negative);
  }

  WeightSigns signs = {};
  std::vector<DirectInput> direct;
};

// Each thread has its own copy, which remembers whose weights its scratch holds.
struct WinogradTask {
  void operator()(int64_t task) {
    const int64_t chunk = task % plan.chunks.pieces(), spans = plan.spans.pieces();
    const Range squares = plan.chunks[chunk], all = {0, grid.Segments()};
    const Range piece = plan.outputs[task / plan.chunks.pieces()];
    const bool has_weights = plan.keeps_weights && kept_block == piece.begin;
    const EvenCut panels = EvenCut::AtMost(piece, plan.panel_blocks);
    if (AllDirect(piece)) return;
    found.resize(Blocks(conv.outputs));
    Scratch& scratch = ThreadScratch();
    float* const inputs =
        scratch.inputs.Room(grid.Sheets() * SheetFloats(all.end * squares.size()));
    grid.TransformInputs(squares, all, stage.x, inputs);

    SquareRun room[kMostSquares];
    const Squares outputs = grid.Outputs(squares, panels[0].size(), room);
    float* const sums = scratch.sums.Room(grid.Sheets() * outputs.sheet_floats);
    const int64_t span_floats =
        grid.Points() * PointFloats(panels[0].size() * plan.spans[0].size() * kLanes);
    float* const weights =
        scratch.weights.Room(span_floats * (plan.keeps_weights ? panels.pieces() * spans : 1));
    for (int64_t panel = 0; panel < panels.pieces(); ++panel) {
      const Range blocks = panels[panel];
      if (AllDirect(blocks)) continue;
      if (!has_weights) std::fill_n(&found[blocks.begin], blocks.size(), BlockWeights{});
      for (int64_t span = 0; span < spans; ++span) {
        const Range segments = plan.spans[span];
        scratch.upcoming.clear();
        const bool is_last = span + 1 == spans;
        for (int64_t block = blocks.begin; is_last && block < blocks.end; ++block)
          AddPixels(outputs, ResultAt(block), scratch.upcoming);
        if (is_last && panel + 1 == panels.pieces() && chunk + 1 < plan.chunks.pieces())
          grid.AddInputs(plan.chunks[chunk + 1], all, stage.x, scratch.upcoming);
        if (!has_weights && (!is_last || panel + 1 < panels.pieces()))
          AddWeights(plan.spans[is_last ? 0 : span + 1], panels[panel + is_last], scratch.upcoming);
        PointProduct product = grid.ProductOf(segments, blocks, outputs, scratch.upcoming);
        product.inputs = inputs + SheetFloats(segments.begin * outputs.count);
        product.input_sheet = SheetFloats(all.end * outputs.count);
        product.weights = weights + plan.keeps_weights * (panel * spans + span) * span_floats;
        product.sums = sums, product.accumulates = span > 0;
        if (!has_weights) TransformWeights(scratch, segments, blocks, product);
        conv.microkernel->MultiplyPoints(product);
      }
      for (int64_t i = 0, block = blocks.begin; block < blocks.end; ++i, ++block) {
        const int64_t lanes = LanesOf(block, conv.outputs), at = block * conv.OutputPlaneSize();
        if (!has_weights && found[block].NeedsDirectMethod(grid.Terms(), lanes))
          direct[block] = true;
        if (direct[block]) continue;
        float* const points = sums + SheetFloats(i * outputs.count);
        for (const auto& [segment, lane, taps] : found[block].direct)
          grid.AddDirectTerms(outputs, squares, segment, Advanced(stage.x, lane, conv.input_type),
                              taps[0], points);
        const Epilogue part = epilogue.At(block, at);
        if (!conv.kernels->UntransformOutputs(outputs, points, lanes, part, ResultAt(block)))
          trusted = false;
      }
    }
    kept_block = piece.begin;
  }

  float* ResultAt(int64_t block) const {
    return Advanced(stage.y, block * conv.OutputPlaneSize(), conv.output_type);
  }

  bool AllDirect(Range blocks) const {
    return std::count(direct + blocks.begin, direct + blocks.end, false) == 0;
  }

  void AddWeights(Range segments, Range blocks, std::vector<Range>& upcoming) const {
    if (!conv.packed) return;
    // At each tap, the weights for all inputs of a block adjoin.
    ForEachPart(segments, Blocks(conv.inputs), [&](int64_t outer_tap, Range part) {
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        for (int64_t tap = outer_tap * grid.Taps(); tap < (outer_tap + 1) * grid.Taps(); ++tap) {
          const float* const first =
              stage.kernel + strides.At(tap, 0, part.begin * kLanes, block * kLanes);
          upcoming.push_back({intptr_t(first), intptr_t(first + part.size() * kLanes * kLanes)});
        }
      }
    });
  }

  void TransformWeights(Scratch& scratch, Range segments, Range blocks,
                        const PointProduct& product) {
    const int64_t plane = segments.size() * kLanes * kLanes, taps = grid.Taps();
    const int64_t first = strides.At(0, 0, 0, blocks.begin * kLanes) - strides.first;
    for (int64_t segment = 0; segment < segments.size(); ++segment) {
      const int64_t count = product.terms[segment];
      const float* from = stage.kernel + grid.WeightsOf(segments.begin + segment) + first;
      WeightSquares squares = {grid.Rank(), count * kLanes, strides.tap, product.weight_floats};
      int64_t block_floats = strides.block;
      if (!conv.packed) {
        WeightRows rows[Power(kWinogradTaps, kMostWinogradRank)];
        static_assert(std::size(rows) * kMostWinogradBlocks * kLanes * kLanes <= kMatrixFloats);
        for (int64_t tap = 0; tap < taps; ++tap) rows[tap] = {tap * strides.tap, 0, count};
        const Range lanes = {0, product.lanes};
        conv.microkernel->Pack(
            {rows, taps, from, strides.input, strides.output, lanes, false, scratch.matrix});
        from = scratch.matrix, squares.tap_floats = squares.floats;
        block_floats = taps * squares.floats;
      }
      float* points = product.weights + segment * kLanes * kLanes;
      for (int64_t block = blocks.begin; block < blocks.end;
           ++block, from += block_floats, points += plane) {
        squares.lanes = LanesOf(block, conv.outputs);
        TransformBlock(squares, segments.begin + segment, from, points, found[block]);
      }
    }
  }

  void TransformBlock(const WeightSquares& squares, int64_t segment, const float* weights,
                      float* points, BlockWeights& block) const {
    uint32_t wide = conv.kernels->TransformWeights(squares, weights, points, block.signs);
    for (; wide != 0 && !block.HasTooManyDirect(grid.Terms()); wide &= wide - 1) {
      DirectInput& input = block.direct.emplace_back(DirectInput{segment, __builtin_ctz(wide), {}});
      const int64_t row = input.lane * kLanes;
      for (int64_t tap = 0; tap < grid.Taps(); ++tap)
        std::copy_n(weights + row + tap * squares.tap_floats, squares.lanes, input.taps[tap]);
      for (int64_t point = 0; point < grid.Points(); ++point)
        std::fill_n(points + row + point * squares.point_floats, kLanes, 0.f);
    }
  }

  const Stage& stage;
  const SquareGrid& grid;
  const WinogradPlan& plan;
  const PackedEpilogue& epilogue;
  std::atomic<bool>* direct;   // For each block, whether it is left to the direct method.
  std::atomic<bool>& trusted;  // Whether no sum of the others must be done again.
  const Conv& conv = stage.conv;
  const KernelStrides strides = conv.Strides();
  int64_t kept_block = -1;
  std::vector<BlockWeights> found = {};
};

class WinogradRun {
 public:
  WinogradRun(Workers& workers, const Conv& conv, int rank)
      : workers_(workers), rank_(rank), direct_(Blocks(conv.outputs)) {}

  void Transform(const Stage& stage) {
    const SquareGrid grid(stage.conv, rank_);
    const WinogradPlan plan(workers_, stage.conv, grid);
    ParallelFor(workers_, {plan.threads, plan.chunks.pieces() * plan.outputs.pieces()},
                WinogradTask{stage, grid, plan, PackedEpilogue(stage.post_ops, stage.conv),
                             direct_.data(), trusted_});
  }

  bool IsComplete() const {
    return trusted_ && std::count(direct_.begin(), direct_.end(), true) == 0;
  }

  // Gives the direct method what Transform has left.
  void Complete(Stage stage) {
    Widened widened(workers_);
    widened.AddInput(stage);
    const int64_t blocks = direct_.size();
    for (int64_t first = 0, end = 0; first < blocks; first = ++end) {
      while (end < blocks && direct_[end]) ++end;
      const Range channels = {first * kLanes, Min(end * kLanes, stage.conv.outputs)};
      if (end > first) ProductWriter(stage, channels)->WriteAll(workers_);
    }
    if (!trusted_) RedoDoubtfulSums(stage);
  }

 private:
  // Each sum that is tiny or not finite takes the direct method, and no other.
  void RedoDoubtfulSums(const Stage& stage) {
    const Conv& conv = stage.conv;
    std::vector<float> sums(conv.examples * conv.OutputExampleSize()), redone(sums.size());
    Stage again = stage;
    again.y = redone.data();
    ProductWriter(again, {0, conv.outputs})->WriteAll(workers_);
    again.y = sums.data(), again.post_ops = {}, again.conv.output_type = Number::kF32;
    Transform(again);
    const Number type = conv.output_type;
    for (size_t i = 0; i < sums.size(); ++i) {
      const bool is_tiny = sums[i] != 0 && std::abs(sums[i]) < kLeastTransformedSum;
      if (is_tiny || !std::isfinite(sums[i]))
        std::memcpy(Advanced(stage.y, i, type), Advanced(redone.data(), i, type), WidthOf(type));
    }
  }

  Workers& workers_;
  const int rank_;
  std::vector<std::atomic<bool>> direct_;  // As in WinogradTask.
  std::atomic<bool> trusted_{true};
};

}  // namespace

int WinogradRank(const Conv& conv) {
  return CheapestRank(conv, [&](const SquareGrid& grid) -> double {
    const int64_t most = kMostTransformedBlocks / grid.Points() / conv.microkernel->tile_squares;
    return grid.Segments() > most ? INFINITY : WinogradPlan(CallingThread(), conv, grid).operations;
  });
}

void ConvolveByWinograd(Workers& workers, const Stage& stage, int rank) {
  const Conv& conv = stage.conv;
  WinogradRun run(workers, conv, rank);
  run.Transform(stage);
  if (run.IsComplete()) return;
  // A few examples at a time, which bounds the copies.
  for (const Range some : RunsOfExamples(conv)) run.Complete(ExamplesOf(stage, some));
}

}  // namespace jb::nn
