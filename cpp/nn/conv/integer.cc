// Convolutions of 8-bit integers, with exact sums. A task takes some blocks of the outputs:
//
//   for each of its chunks:
//     copy the inputs to sheets
//     y[chunk][blocks] = sheets * weights - zero point * the sums of the weights
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"
#include "nn/conv/sheets.h"

namespace jb::nn {
namespace {

// What a thread has of the sums of each phase's weights.
struct WeightSums {
  std::vector<uint32_t> values;
  std::vector<bool> known;
  int64_t first_block = -1;
};

class ByteWriter final : public ImageWriter {
 public:
  ByteWriter(const Stage& stage, int64_t threads) : ImageWriter(stage), threads_(threads) {
    ListTerms();
    const float largest_sum =
        std::min(255.f * 255 * conv_.window.Taps() * conv_.GroupInputs(), 0x1p31f);
    if (window_[kWidth].steps.step == 1) folded_ = epilogue_.Folded(conv_, largest_sum);
  }

  // For WriteRows, which has no memory from call to call.
  void SumAllWeights() {
    Reset(all_sums_, {0, blocks_});
    ByteProduct product = ProductOf(0, {0, blocks_}, all_sums_);
    product.sums_weights = true;
    for (int64_t block = 0; block < blocks_; block += TogetherFrom(block))
      Multiply(product, 0, {block, block + TogetherFrom(block)});
    all_sums_.known[0] = true;
  }

  void WriteAll(Workers& workers) const override {
    const EvenCut rows = EvenCut::AtMost(window_[kHeight].phases[0].count, sheets_.rows());
    const int64_t cols = CeilDiv(window_[kWidth].phases[0].count, sheets_.cols());
    const int64_t depths = window_[kDepth].phases[0].count, phases = window_.Phases();
    const int64_t chunks = conv_.examples * depths * rows.pieces() * cols * phases;
    const EvenCut channels = EvenCut::Into(blocks_, channel_pieces_);
    const EvenCut shares = EvenCut::Into(
        chunks, channel_pieces_ >= threads_ ? 1 : TasksFor(threads_, kProductTasksPerThread));
    ParallelFor(workers, {threads_, channels.pieces() * shares.pieces()},
                [&, sums = WeightSums()](int64_t task) mutable {
                  const Range blocks = channels[task / shares.pieces()];
                  if (sums.first_block != blocks.begin) Reset(sums, blocks);
                  for (auto [index, end] = shares[task % shares.pieces()]; index < end; ++index) {
                    int64_t rest = index;
                    const auto next = [&](int64_t count) {
                      return std::exchange(rest, rest / count) % count;
                    };
                    ByteChunk chunk;
                    chunk.phase = next(phases), chunk.cols.begin = next(cols) * sheets_.cols();
                    chunk.rows = rows[next(rows.pieces())], chunk.depth = next(depths);
                    chunk.example = rest;
                    if (Write(chunk, blocks, stage_.x, stage_.y, sums))
                      sums.known[chunk.phase] = true;
                  }
                });
  }

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    for (const Range some : EvenCut::AtMost(rows, sheets_.rows())) {
      for (int64_t col = 0; col < conv_.window[kWidth].out; col += sheets_.cols())
        Write({example, 0, 0, some, {col, col}}, {0, blocks_}, x, y, all_sums_);
    }
  }

 private:
  // The terms of a phase, for a block whose first is 0 to 3 terms into a block of the inputs.
  struct TermList {
    int64_t first, taps;
  };

  // Threads that share the outputs each copy all inputs, and the others each read all weights.
  int64_t ChannelPieces() const {
    const int64_t pixels = conv_.examples * conv_.window.OutPixels();
    const bool is_apart = conv_.IsByteStencil() ? blocks_ % threads_ == 0 || blocks_ > 8 * threads_
                                                : pixels < conv_.GroupOutputs();
    return is_apart && (!conv_.IsByteStencil() || conv_.examples < threads_)
               ? Min(threads_, blocks_)
               : 1;
  }

  int64_t MostPixels() const {
    const int64_t all = conv_.examples * conv_.window.OutPixels() / window_.Phases();
    const int64_t most = ActiveTuning().byte_pixels * (conv_.IsByteStencil() ? 2 : 1);
    if (channel_pieces_ >= threads_) return most;
    return std::clamp<int64_t>(CeilDiv(all, threads_), 1, most);
  }

  void ListTerms() {
    const int64_t terms = terms_each_, alignments = conv_.groups > 1 && !is_stencil_ ? 4 : 1;
    std::vector<std::pair<int64_t, int64_t>> taps;  // In the sheets, and in the kernel.
    for (int64_t phase = 0; phase < window_.Phases(); ++phase) {
      const std::array<Phase, kAxes> phases = sheets_.PhasesOf(phase);
      const Position counts = {phases[0].taps.count, phases[1].taps.count, phases[2].taps.count};
      taps.clear();
      Area{counts, counts}.AllPositions([&](const Position& k, int64_t) {
        int64_t tap = 0;
        for (int i = 0; i < kAxes; ++i)
          tap =
              tap * conv_.window[i].taps + phases[i].taps.first + k[i] * window_[i].steps.tap_step;
        return taps.push_back({sheets_.OffsetOf(k), tap}), true;
      });
      lists_.push_back({int64_t(terms_.size()), int64_t(taps.size())});
      if (is_stencil_) {
        for (int64_t i = 0; i < 4 * terms; ++i)
          taps_.push_back(taps[Min(i, taps.size() - 1)].first);
        for (int64_t i = 0; i < terms; ++i) terms_.push_back({0, uint32_t(i * 4 * kLanes)});
        return;
      }
      terms_.resize(terms_.size() + alignments * terms * taps.size());
      ByteTerm* next = terms_.data() + lists_.back().first;
      for (int64_t skipped = 0; skipped < alignments; ++skipped) {
        for (int64_t term = 0, input = skipped; term < terms; ++term, ++input) {
          const int64_t cell = input / 4 * sheets_.plane_bytes() + input % 4 * 4;
          for (const auto& [offset, tap] : taps)
            *next++ = {uint32_t(offset + cell), uint32_t((tap * terms + term) * 4 * kLanes)};
        }
      }
    }
  }

  void Reset(WeightSums& sums, Range blocks) const {
    sums.values.resize(window_.Phases() * blocks.size() * kLanes);
    sums.known.assign(window_.Phases(), false), sums.first_block = blocks.begin;
  }

  // How many blocks from this one on have the same terms.
  int64_t TogetherFrom(int64_t block) const {
    if (conv_.groups == 1 || is_stencil_) return blocks_ - block;
    const int64_t outputs = conv_.GroupOutputs(), end = (block * kLanes / outputs + 1) * outputs;
    return Max((end == conv_.outputs ? blocks_ : end / kLanes) - block, 1);
  }

  // Its blocks count from the first of all outputs.
  ByteProduct ProductOf(int64_t phase, Range blocks, WeightSums& sums) const {
    ByteProduct product{};
    product.weights = reinterpret_cast<const char*>(stage_.kernel);
    product.weights_plane = (is_stencil_ ? 1 : conv_.window.Taps()) * terms_each_ * 4 * kLanes;
    product.signed_weights = conv_.kernel_type == Number::kS8;
    product.weight_sums = reinterpret_cast<uint32_t*>(Advanced(
        sums.values.data(), (phase * blocks.size() - blocks.begin) * kLanes, Number::kS32));
    product.taps = taps_.data();
    return product;
  }

  void Multiply(ByteProduct product, int64_t phase, Range blocks) const {
    const auto [first, taps] = lists_[phase];
    const Range terms = is_stencil_ ? Range{0, terms_each_} : conv_.ByteTermsOf(blocks.begin);
    product.terms = terms_.data() + first + terms.begin % 4 * taps * terms_each_;
    product.terms_count = terms.size() * (is_stencil_ ? 1 : taps);
    if (product.source) product.source += terms.begin / 4 * sheets_.plane_bytes();
    product.weights += blocks.begin * product.weights_plane;
    product.weight_sums = Advanced(product.weight_sums, blocks.begin * kLanes, Number::kS32);
    product.lanes = Min(blocks.end * kLanes, conv_.outputs) - blocks.begin * kLanes;
    (is_stencil_ ? row_.ConvolveBytes : row_.MultiplyBytes)(product);
  }

  // The chunk may reach beyond its phase. Returns whether the weights have been summed.
  bool Write(ByteChunk chunk, Range blocks, const float* x, float* y, WeightSums& sums) const {
    const std::array<Phase, kAxes> phases = sheets_.PhasesOf(chunk.phase);
    chunk.rows.end = Min(chunk.rows.end, phases[kHeight].count);
    chunk.cols.end = Min(chunk.cols.begin + sheets_.cols(), phases[kWidth].count);
    if (chunk.depth >= phases[kDepth].count || chunk.rows.size() <= 0 || chunk.cols.size() <= 0)
      return false;

    const uint8_t zero_point = stage_.zero_point
                                   ? reinterpret_cast<const uint8_t*>(
                                         stage_.zero_point)[chunk.example * stage_.zero_point_step]
                                   : 0;
    // Inputs are read as unsigned, but where the instruction needs one signed side.
    const bool reads_signed = !row_.splits_bytes && conv_.kernel_type == Number::kU8;
    const uint8_t flip = reads_signed == (conv_.input_type == Number::kS8) ? 0 : 0x80;
    char* const sheets = reinterpret_cast<char*>(ThreadScratch().inputs.Room(sheets_.bytes() / 4));
    ByteProduct product = ProductOf(chunk.phase, blocks, sums);
    product.zero_point = reads_signed ? int8_t(zero_point ^ flip) : zero_point ^ flip;
    product.sums_weights = product.zero_point != 0 && !sums.known[chunk.phase];
    product.source = sheets, product.source_row = sheets_.row_bytes();
    product.source_plane = sheets_.plane_bytes(), product.odd_bytes = sheets_.odd_bytes();

    const Position first = {chunk.depth, chunk.rows.begin, chunk.cols.begin};
    int64_t pixel = 0;
    for (int i = 0; i < kAxes; ++i)
      pixel = pixel * window_[i].steps.room + phases[i].first + first[i] * window_[i].steps.step;
    product.rows = chunk.rows.size(), product.cols = chunk.cols.size();
    product.target_step = window_[kWidth].steps.step * kLanes;
    product.target_row = window_[kHeight].steps.step * window_[kWidth].steps.room * kLanes;
    product.target_plane = conv_.OutputPlaneSize();
    if (product.source_row == product.cols * kLanes &&
        product.target_row == product.cols * product.target_step)
      product.cols *= std::exchange(product.rows, 1);
    product.way = !folded_.empty()                  ? ByteProduct::kFolded
                  : WidthOf(conv_.output_type) == 4 ? ByteProduct::kStored
                                                    : ByteProduct::kHeld;

    if (!is_stencil_) {
      const Range inputs = {conv_.ByteTermsOf(blocks.begin).begin / 4,
                            CeilDiv(conv_.ByteTermsOf(blocks.end - 1).end, 4)};
      sheets_.Copy(chunk, inputs, x, zero_point, flip,
                   sheets + inputs.begin * sheets_.plane_bytes());
    }
    for (Range some = {0, blocks.begin}; some.end < blocks.end;) {
      some = {some.end,
              Min(some.end + (is_stencil_ ? copied_blocks_ : TogetherFrom(some.end)), blocks.end)};
      if (is_stencil_) sheets_.Copy(chunk, some, x, zero_point, flip, sheets);
      const int64_t at = conv_.OutputAt(chunk.example, some.begin * kLanes) + pixel * kLanes;
      product.target = Advanced(y, at, conv_.output_type);
      product.epilogue = epilogue_.At(some.begin, at, chunk.example);
      if (!folded_.empty()) product.folded = &folded_[product.epilogue.lane / kLanes];
      Multiply(product, chunk.phase, some);
    }
    return product.sums_weights;
  }

  const Conv& conv_ = stage_.conv;
  const Microkernel& row_ = *conv_.microkernel;
  const PhasedWindow window_{conv_.window};
  const bool is_stencil_ = conv_.IsByteStencil();
  const int64_t threads_, blocks_ = Blocks(conv_.outputs), channel_pieces_ = ChannelPieces();
  const int64_t terms_each_ = conv_.ByteTerms();
  // A stencil's sheets stay in the first-level cache.
  const int64_t copied_blocks_ =
      is_stencil_ ? std::clamp<int64_t>(kBytePixels / conv_.window.InPixels(), 1, blocks_)
                  : Blocks(conv_.inputs);
  const Sheets sheets_{conv_, window_, row_.splits_bytes && !is_stencil_, copied_blocks_,
                       MostPixels()};
  std::vector<ByteTerm> terms_;
  std::vector<uint32_t> taps_;
  std::vector<TermList> lists_;
  std::vector<FoldedBlock> folded_;
  mutable WeightSums all_sums_;  // Not changed while threads run.
};

}  // namespace

void ConvolveIntegers(Workers& workers, const Stage& stage) {
  ByteWriter(stage, ThreadsFor(workers, stage.conv.DirectOperations() / 2)).WriteAll(workers);
}

std::unique_ptr<Writer> IntegerWriter(const Stage& stage) {
  auto writer = std::make_unique<ByteWriter>(stage, 1);
  writer->SumAllWeights();
  return writer;
}

}  // namespace jb::nn
