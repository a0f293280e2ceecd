// Stages that run one after another on strips of rows, which stay in each thread's cache.
//
// A task writes one strip of one example's result. For that, each stage but the last keeps the rows
// that the next one reads. A thread that goes on to the next strip reuses those that both need.
// Where many threads would so compute much twice, the chain runs in parts, with whole images
// between.
#include <cmath>
#include <cstring>

#include "nn/conv/byte_squares.h"
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"
#include "nn/conversions.h"

namespace jb::nn {
namespace {

int64_t Reach(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

Range RowsReadFor(const WindowAxis& axis, Range rows) {
  const int64_t first = rows.begin * axis.stride - axis.pad;
  const int64_t begin = std::clamp<int64_t>(first, 0, axis.in);
  return {begin,
          rows.size() > 0 ? std::clamp(first + Reach(axis, rows.size()), begin, axis.in) : begin};
}

// A shuffle, which in one group is the identity.
class ShuffleWriter final : public Writer {
 public:
  explicit ShuffleWriter(const Stage& stage) : Writer(stage) {
    if (conv_.groups == 1) return;
    channels_.assign(Blocks(conv_.outputs) * kLanes, conv_.outputs - 1);
    ForEachShuffled(conv_.outputs, conv_.groups,
                    [&](int64_t before, int64_t after) { channels_[after] = before; });
  }

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    const int64_t width = conv_.window[kWidth].out, pixels = rows.size() * width,
                  blocks = Blocks(conv_.outputs);
    const int64_t from = conv_.InputPlaneSize(), to = conv_.OutputPlaneSize();
    const int64_t start = conv_.OutputAt(example, 0) + rows.begin * width * kLanes;
    x = Advanced(x, conv_.InputAt(example, 0) + rows.begin * width * kLanes, conv_.input_type);
    const bool mixes = conv_.groups > 1;
    if (mixes)
      conv_.kernels->MixLanes({x, from, 0, 1, pixels, channels_.data(), y + start, blocks, to});
    // Lanes that are no channels must become zeros, too.
    if (mixes && stage_.post_ops.empty() && conv_.outputs % kLanes == 0) return;
    for (int64_t block = 0, at = start; block < blocks; ++block, at += to) {
      const float* const values = mixes ? y + at : Advanced(x, block * from, conv_.input_type);
      Finish(block, pixels, values, conv_.input_type, y, at, example);
    }
  }

 private:
  const Conv& conv_ = stage_.conv;
  std::vector<int32_t> channels_;  // That each lane takes.
};

std::unique_ptr<ImageWriter> ImageWriterOf(const Stage& stage) {
  const Conv& conv = stage.conv;
  if (conv.SuitsPointwise()) return PointwiseWriter(stage);
  return stage.is_stencil ? StencilWriter(stage) : ProductWriter(stage, {0, conv.outputs});
}

bool PoolsBytes(const Stage& stage) {
  return stage.kind == Stage::kMaxPool && IsInteger(stage.conv.input_type);
}

std::unique_ptr<Writer> WriterOf(const Stage& stage) {
  if (!Stage::HasWindow(stage.kind)) return std::make_unique<ShuffleWriter>(stage);
  if (stage.conv.SuitsSheets()) return SheetRowsWriter(stage);
  if (PoolsBytes(stage)) return BytePoolWriter(stage);
  return ImageWriterOf(stage);
}

// Gives a depthwise stage its channels in the order that they have before a shuffle.
void Unshuffle(Stage& stage, int64_t groups, AlignedFloats& room) {
  const int64_t channels = stage.conv.outputs, taps = stage.conv.window.Taps();
  float* const kernel = room.Zeros(stage.conv.KernelSize() + stage.post_ops.size() * channels);
  const KernelStrides strides = stage.conv.Strides();
  ForEachShuffled(channels, groups, [&](int64_t before, int64_t after) {
    const int64_t to = strides.At(0, before, 0, 0), from = strides.At(0, after, 0, 0);
    for (int64_t at = 0; stage.kernel && at < taps * strides.tap; at += strides.tap)
      kernel[to + at] = stage.kernel[from + at];
  });
  if (stage.kernel) stage.kernel = kernel;
  float* vector = kernel + stage.conv.KernelSize();
  for (PostOp& op : stage.post_ops) {
    if (!op.HasOperand()) continue;
    ForEachShuffled(channels, groups,
                    [&](int64_t before, int64_t after) { vector[before] = op.values[after]; });
    op.values = std::exchange(vector, vector + channels);
  }
}

// Makes room for strips of so many rows of the result. Gives where each stage's rows start.
std::vector<int64_t> MakeRoom(std::vector<Stage>& stages, int64_t rows) {
  std::vector<int64_t> starts(stages.size());
  for (size_t i = stages.size() - 1; i > 0; --i) {
    Conv &reader = stages[i].conv, &writer = stages[i - 1].conv;
    rows = Min(Reach(reader.window[kHeight], rows), reader.window[kHeight].in);
    // An odd number of lines keeps the blocks out of each other's sets in the cache.
    const int64_t line = kLineBytes / WidthOf(reader.input_type);
    reader.kept_input_plane = writer.kept_output_plane =
        (CeilDiv(rows * writer.window[kWidth].out * kLanes, line) | 1) * line;
  }
  for (size_t i = 1; i < stages.size(); ++i) {
    const Conv& conv = stages[i].conv;
    const int64_t elements = Blocks(conv.inputs) * conv.kept_input_plane;
    starts[i] = starts[i - 1] + elements * WidthOf(conv.input_type) / sizeof(float);
  }
  return starts;
}

// Each thread has its own copy, which remembers the rows that its scratch holds.
struct StripTask {
  void operator()(int64_t task) {
    if (example != task / strips.pieces()) std::fill(kept.begin(), kept.end(), Range{});
    example = task / strips.pieces();
    // Tiles may read up to a line beyond the last row.
    Write(stages.size() - 1, strips[task % strips.pieces()], y,
          ThreadScratch().strips.Room(starts.back() + kLanes));
  }

  void Write(size_t stage, Range rows, float* target, float* room) {
    const float* source =
        stage > 0 ? Keep(stage - 1, RowsReadFor(stages[stage].conv.window[kHeight], rows), room)
                  : x;
    writers[stage]->WriteRows(example, rows, source, target);
  }

  const float* Keep(size_t stage, Range rows, float* room) {
    const Conv& conv = stages[stage].conv;
    const int64_t line = conv.window[kWidth].out * kLanes;
    float* const first = room + starts[stage];
    // The address that row 0 would have. It may lie outside the scratch.
    float* const origin = Advanced(first, -rows.begin * line, conv.output_type);
    const Range old = std::exchange(kept[stage], rows);
    const int64_t reused =
        old.begin <= rows.begin ? std::clamp(old.end, rows.begin, rows.end) - rows.begin : 0;
    for (int64_t block = 0; reused > 0 && block < Blocks(conv.outputs); ++block) {
      float* const plane = Advanced(first, block * conv.kept_output_plane, conv.output_type);
      std::memmove(plane, Advanced(plane, (rows.begin - old.begin) * line, conv.output_type),
                   reused * line * WidthOf(conv.output_type));
    }
    if (reused < rows.size()) Write(stage, {rows.begin + reused, rows.end}, origin, room);
    return origin;
  }

  const std::vector<Stage>& stages;
  const std::vector<std::unique_ptr<Writer>>& writers;
  const std::vector<int64_t>& starts;
  const EvenCut strips;
  const float* x;
  float* y;
  std::vector<Range> kept = std::vector<Range>(stages.size());
  int64_t example = -1;
};

double WeightsOf(const Stage& stage) {
  return stage.Convolves() ? 1. * stage.conv.window.Taps() * stage.conv.GroupInputs() *
                                 stage.conv.outputs / stage.conv.TermInputs()
                           : 0;
}

// Winograd's algorithm gains more than a chain does.
bool MayBeWinograd(const Conv& conv) {
  const auto suits = [](const WindowAxis& axis) {
    return axis.taps == kWinogradTaps && axis.stride == 1 && axis.dilation == 1;
  };
  return suits(conv.window[kHeight]) && suits(conv.window[kWidth]) && conv.groups == 1 &&
         !conv.dense_input && (!conv.IsInteger() || ByteSquares::Suit(conv));
}

double BlocksOfResult(const Conv& conv) {
  return 1. * conv.examples * conv.window.OutPixels() * Blocks(conv.outputs);
}

// With the loads and the stores.
double OperationsOf(const Conv& conv) {
  return conv.DirectOperations() / conv.TermInputs() +
         kStencilPixelOperations * BlocksOfResult(conv);
}

void RunInStrips(Workers& workers, int64_t threads, std::vector<Stage>& stages) {
  const int64_t examples = stages[0].conv.examples, height = stages.back().conv.window[kHeight].out;
  const int64_t least = MakeRoom(stages, 1).back(),
                per_row = Max(MakeRoom(stages, 2).back() - least, 1);
  int64_t count = CeilDiv(height, Max(ActiveTuning().strip_floats - least, 0) / per_row + 1);
  while (count < height && examples * count % threads != 0) ++count;
  const EvenCut strips = EvenCut::Into(height, count);
  const std::vector<int64_t> starts = MakeRoom(stages, strips[0].size());

  // With small images, planning sheets takes a quarter as long as the work.
  const bool is_slow = std::any_of(stages.begin(), stages.end(),
                                   [](const Stage& stage) { return stage.conv.SuitsSheets(); });
  std::vector<std::unique_ptr<Writer>> writers(stages.size());
  ParallelFor(workers, {is_slow ? Min(threads, stages.size()) : 1, int64_t(stages.size())},
              [&](int64_t i) { writers[i] = WriterOf(stages[i]); });
  ParallelFor(workers, {threads, examples * count},
              StripTask{stages, writers, starts, strips, stages[0].x, stages.back().y});
}

}  // namespace

bool IsChainable(const Stage& stage) {
  const Window& window = stage.conv.window;
  // No buffer bounds the images within a chain.
  const double blocks = 1. * window[kHeight].out * window[kWidth].out * Blocks(stage.conv.outputs);
  return (stage.Convolves() || stage.kind == Stage::kMaxPool || stage.kind == Stage::kShuffle ||
          stage.kind == Stage::kIdentity) &&
         window.rank == 2 && !stage.conv.IsWidened() && window.AllOnes(&WindowAxis::spread) &&
         blocks > 0 && blocks < 0x1p32;
}

bool GainsByJoining(const std::vector<Stage>& chain, const Stage& stage, bool is_narrow) {
  if (stage.Convolves() &&
      (!(stage.conv.IsInteger() || stage.conv.GainsByPacking()) || MayBeWinograd(stage.conv)))
    return false;
  if (chain.empty()) return true;
  const Tuning& tuning = ActiveTuning();
  const Stage& last = chain.back();
  const bool converts = is_narrow && !FindMicrokernel({Number::kBf16, Number::kBf16});
  const double toll = converts ? kConvertedImageToll : 1;
  const double image = toll * last.conv.window.OutPixels() * Blocks(last.conv.outputs) * kLanes;
  const double around = WeightsOf(last) + WeightsOf(stage);
  if (Takes(last.post_ops, PostOp::kImage) || image < tuning.chained_image_floats ||
      image < around * tuning.chained_image_percent / 100)
    return false;
  std::vector<Stage> joined = chain;
  joined.push_back(stage);
  double kernels = 0;
  for (const Stage& each : joined) kernels += WeightsOf(each);
  // A thread must keep what one row of the result needs, and the others need rows to share.
  constexpr double kEnoughRows = 16;
  const double share = std::min(stage.conv.window[kHeight].out / kEnoughRows, 1.);
  return kernels <= toll * kChainedKernelFloats &&
         MakeRoom(joined, 1).back() <= share * kMostStripFloats;
}

// A shuffle moves behind a depthwise convolution, whose result may be smaller, and a pointwise one
// reads its inputs where they were before the shuffle.
std::vector<AlignedFloats> AbsorbShuffles(std::vector<Stage>& stages) {
  std::vector<AlignedFloats> weights;
  for (size_t i = 0; i + 1 < stages.size(); ++i) {
    Stage &shuffle = stages[i], &next = stages[i + 1];
    if (shuffle.kind != Stage::kShuffle || !shuffle.post_ops.empty() || !next.Convolves()) continue;
    if (next.conv.IsDepthwise() && !Takes(next.post_ops, PostOp::kImage)) {
      Unshuffle(next, shuffle.conv.groups, weights.emplace_back());
      for (int axis = 0; axis < kAxes; ++axis)
        shuffle.conv.window.axes[axis] = {next.conv.window[axis].out, next.conv.window[axis].out};
      std::swap(shuffle, next);
    } else if (next.conv.SuitsPointwise() && !next.conv.paired) {
      next.conv.shuffled_groups = shuffle.conv.groups;
      stages.erase(stages.begin() + i);
    }
  }
  return weights;
}

// Finds the parts in which the busiest thread does least.
std::vector<ChainPart> PartsOfChain(const std::vector<Stage>& stages, int64_t threads) {
  const int64_t count = stages.size(), examples = stages[0].conv.examples;
  if (threads <= examples) return {{{0, count}, true}};
  const Tuning& tuning = ActiveTuning();
  // For the stages before each: the least operations, and the last part that gives those.
  std::vector<std::pair<double, ChainPart>> best(count + 1, {INFINITY, {}});
  best[0].first = 0;
  for (int64_t end = 1; end <= count; ++end) {
    const Conv& last = stages[end - 1].conv;
    if (end < count && BlocksOfResult(last) * kLanes > kMostSharedFloats) continue;
    const auto offer = [&](double operations, ChainPart part) {
      operations += best[part.stages.begin].first + tuning.thread_operations +
                    BlocksOfResult(last) * tuning.shared_block_operations / threads;
      if (operations < best[end].first) best[end] = {operations, part};
    };
    double operations = 0;
    int64_t rows = CeilDiv(last.window[kHeight].out, threads / examples);
    for (int64_t first = end - 1; first >= 0; --first) {
      const WindowAxis& axis = stages[first].conv.window[kHeight];
      operations += OperationsOf(stages[first].conv) * rows / axis.out / examples;
      offer(operations, {{first, end}, true});
      rows = Min(Reach(axis, rows), axis.in);
    }
    if (Stage::HasWindow(stages[end - 1].kind) && !PoolsBytes(stages[end - 1]))
      offer(kLoneStageToll * OperationsOf(last) / threads, {{end - 1, end}, false});
  }
  std::vector<ChainPart> parts;
  for (int64_t end = count; end > 0; end = parts[0].stages.begin)
    parts.insert(parts.begin(), best[end].second);
  return parts;
}

void RunChain(Workers& workers, std::vector<Stage>& stages) {
  float* const y = stages.back().y;
  const Number from = stages[0].conv.input_type, to = stages.back().conv.output_type;
  float* x = stages[0].x;
  const auto unshuffled_weights = AbsorbShuffles(stages);
  // A stencil skips the padding, which lax multiplies.
  for (Stage& stage : stages) {
    const Conv& conv = stage.conv;
    stage.is_stencil = Stage::HasWindow(stage.kind) && conv.TermInputs() == 1 &&
                       conv.SuitsStencil() &&
                       (!stage.kernel || AllFinite(workers, stage.kernel, conv.KernelSize()));
  }
  Widened widened(workers);
  stages = WithConversions(std::move(stages), from, to, widened);
  RoundBeforePools(stages);
  if (stages[0].conv.dense_input) x = stages[0].x;  // It may have been widened.
  double operations = 0;
  for (const Stage& stage : stages) operations += stage.conv.DirectOperations();
  const int64_t threads = ThreadsFor(workers, operations / 2);

  int turn = 0;
  for (const auto [range, in_strips] : PartsOfChain(stages, threads)) {
    std::vector<Stage> part(std::make_move_iterator(stages.begin() + range.begin),
                            std::make_move_iterator(stages.begin() + range.end));
    Stage& last = part.back();
    part[0].x = x;
    x = last.y = range.end == int64_t(stages.size())
                     ? y
                     : ThreadScratch().shared[turn++ % 2].Room(BlocksOfResult(last.conv) * kLanes);
    if (in_strips) {
      RunInStrips(workers, threads, part);
    } else {
      last.conv.SuitsSheets() ? ConvolveSheets(workers, last)
                              : ImageWriterOf(last)->WriteAll(workers);
    }
  }
}

}  // namespace jb::nn
