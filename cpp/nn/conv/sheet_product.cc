// Convolutions of bf16, and of 8-bit integers with exact sums. A task takes some blocks of the
// outputs:
//
//   for each of its chunks:
//     copy the inputs to sheets, unless the image is like one
//     y[chunk][blocks] = sheets * weights - zero point * the sums of the weights
#include <atomic>
#include <optional>

#include "nn/conv/byte_squares.h"
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"
#include "nn/conv/sheets.h"

namespace jb::nn {
namespace {

// x86's instructions take unsigned inputs, or signed ones for unsigned weights.
bool ReadsSigned(const Conv& conv) {
  const Microkernel& row = *conv.microkernel;
  return !row.splits_bytes && (conv.kernel_type == Number::kS8) == row.matches_signs;
}

// Adding 128 to the inputs and their zero point changes one kind to the other.
bool FlipsInputs(const Conv& conv) { return ReadsSigned(conv) != (conv.input_type == Number::kS8); }

// What follows a relu needs no such change, and so no sums of weights. Without VNNI it also takes
// fewer steps.
bool GainsBySmallInputs(const Conv& conv) {
  return conv.kernel_type == Number::kS8 && conv.microkernel->vector_lanes >= 8;
}

bool HasSmallInputs(const Conv& conv) { return conv.small_inputs && GainsBySmallInputs(conv); }

// What a thread knows of the sums of each phase's weights, for some blocks.
struct WeightSums {
  std::vector<uint32_t> values;
  std::vector<int64_t> known;  // How many of those blocks have theirs.
  Range blocks = {};
};

class SheetWriter final : public ImageWriter {
 public:
  SheetWriter(const Stage& stage, int64_t threads, bool in_squares)
      : ImageWriter(stage), in_squares_(in_squares), threads_(threads) {
    in_squares ? void(squares_.emplace(conv_, sheets_, examples_[0].size())) : ListTerms();
    if (ImageServesAsSheets(conv_)) ListImageTerms();
    folded_ = epilogue_.Folded(conv_, folded_room_);
  }

  void WriteAll(Workers& workers) const override {
    const int64_t cols = CeilDiv(window_[kWidth].phases[0].count, sheets_.cols());
    const int64_t depths = window_[kDepth].phases[0].count, phases = window_.Phases();
    const int64_t others = examples_.pieces() * depths * cols * phases;
    const EvenCut rows = RowsFor(others);
    const int64_t chunks = others * rows.pieces();
    const EvenCut channels = EvenCut::Into(blocks_, channel_pieces_);
    const EvenCut shares = EvenCut::Into(
        chunks, channel_pieces_ >= threads_ ? 1 : TasksFor(threads_, kProductTasksPerThread));
    ParallelFor(workers, {threads_, channels.pieces() * shares.pieces()},
                [&, sums = WeightSums()](int64_t task) mutable {
                  const Range blocks = channels[task / shares.pieces()];
                  if (sums.blocks.size() == 0 || sums.blocks.begin != blocks.begin)
                    sums = {{}, {}, blocks};
                  for (auto [index, end] = shares[task % shares.pieces()]; index < end; ++index) {
                    int64_t rest = index;
                    const auto next = [&](int64_t count) {
                      return std::exchange(rest, rest / count) % count;
                    };
                    SheetChunk chunk;
                    chunk.phase = next(phases), chunk.cols.begin = next(cols) * sheets_.cols();
                    chunk.rows = rows[next(rows.pieces())], chunk.depth = next(depths);
                    chunk.examples = examples_[rest];
                    Write(chunk, stage_.x, stage_.y, sums);
                  }
                });
  }

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    WeightSums sums = {{}, {}, {0, blocks_}};
    for (const Range some : EvenCut::AtMost(rows, sheets_.rows())) {
      for (int64_t col = 0; col < conv_.window[kWidth].out; col += sheets_.cols())
        Write({{example, example + 1}, 0, 0, some, {col, col}}, x, y, sums);
    }
  }

 private:
  // The terms of a phase, for a block whose first is 0 to 3 terms into a cell of the inputs.
  struct TermList {
    int64_t first, taps;
  };

  // Threads that share the outputs each copy all inputs, and the others each read all weights.
  int64_t ChannelPieces() const {
    if (in_squares_) return ByteSquares::ChannelPieces(conv_, threads_);
    const int64_t pixels = conv_.examples * conv_.window.OutPixels();
    const bool is_apart = conv_.IsByteStencil() ? blocks_ % threads_ == 0 || blocks_ > 8 * threads_
                                                : pixels < conv_.GroupOutputs();
    return is_apart && (!conv_.IsByteStencil() || conv_.examples < threads_)
               ? Min(threads_, blocks_)
               : 1;
  }

  // With so many chunks along the other axes. Threads that get only a few get equally many.
  EvenCut RowsFor(int64_t others) const {
    const int64_t height = window_[kHeight].phases[0].count;
    const int64_t least = CeilDiv(height, sheets_.rows()),
                  turns = CeilDiv(others * least, threads_);
    const bool shares = channel_pieces_ < threads_;
    return EvenCut::Into(height, shares ? turns * threads_ / others : least, side_);
  }

  int64_t MostPixels() const {
    const int64_t all = conv_.examples * conv_.window.OutPixels() / window_.Phases();
    const int64_t most = in_squares_
                             ? ByteSquares::MostInChunk(conv_)
                             : ActiveTuning().sheet_pixels * (conv_.IsByteStencil() ? 2 : 1);
    if (channel_pieces_ >= threads_) return most;
    return std::clamp<int64_t>(CeilDiv(all, threads_), 1, most);
  }

  void ListTerms() {
    const int64_t terms = terms_each_, alignments = conv_.groups > 1 && !is_stencil_ ? 4 : 1;
    // Weights are best read in their order. But blocks with fewer terms take the start of a list.
    const int64_t run = conv_.groups == 1 || conv_.paired ? terms : 1;
    std::vector<std::pair<int64_t, int64_t>> taps;  // In the sheets, and in the kernel.
    for (int64_t phase = 0; phase < window_.Phases(); ++phase) {
      const std::array<Phase, kAxes> phases = sheets_.PhasesOf(phase);
      const Position counts = {phases[0].taps.count, phases[1].taps.count, phases[2].taps.count};
      taps.clear(), taps.reserve(counts[0] * counts[1] * counts[2]);
      Area{counts, counts}.AllPositions([&](const Position& k, int64_t) {
        int64_t tap = 0;
        for (int i = 0; i < kAxes; ++i)
          tap =
              tap * conv_.window[i].taps + phases[i].taps.first + k[i] * window_[i].steps.tap_step;
        if (conv_.is_adjoint) tap = conv_.window.Taps() - 1 - tap;
        return taps.push_back({sheets_.OffsetOf(k), tap}), true;
      });
      lists_.push_back({int64_t(terms_.size()), int64_t(taps.size())});
      if (is_stencil_) {
        taps_.reserve(4 * terms), terms_.reserve(terms);
        for (int64_t i = 0; i < 4 * terms; ++i)
          taps_.push_back(taps[Min(i, taps.size() - 1)].first);
        for (int64_t i = 0; i < terms; ++i) terms_.push_back({0, uint32_t(i * 4 * kLanes)});
        return;
      }
      terms_.resize(terms_.size() + alignments * terms * taps.size());
      SheetTerm* next = terms_.data() + lists_.back().first;
      for (int64_t skipped = 0; skipped < alignments; ++skipped) {
        for (int64_t first = 0; first < terms; first += run) {
          for (const auto& [offset, tap] : taps) {
            for (int64_t term = first; term < Min(first + run, terms); ++term) {
              const uint64_t input = term + skipped;
              *next++ = {uint32_t(offset + input / 4 * sheets_.plane_bytes() + input % 4 * 4),
                         uint32_t((tap * terms + term) * 4 * kLanes)};
            }
          }
        }
      }
    }
  }

  void ListImageTerms() {
    const int64_t plane = conv_.InputPlaneSize();
    image_terms_.resize(terms_each_);
    for (int64_t i = 0; i < terms_each_; ++i)
      image_terms_[i] = {uint32_t(i / 4 * plane + i % 4 * 4), uint32_t(i * 4 * kLanes)};
  }

  // How many blocks from this one on have the same terms.
  int64_t TogetherFrom(int64_t block) const {
    if (is_stencil_) return copied_cells_;
    if (in_squares_) return Min(row_.tile_channels / kLanes, 2);
    if (conv_.groups == 1) return blocks_;
    const int64_t outputs = conv_.GroupOutputs(), end = (block * kLanes / outputs + 1) * outputs;
    return Max((end == conv_.outputs ? blocks_ : end / kLanes) - block, 1);
  }

  // The chunk may reach beyond its phase.
  void Write(SheetChunk chunk, const float* x, float* y, WeightSums& sums) const {
    const std::array<Phase, kAxes> phases = sheets_.PhasesOf(chunk.phase);
    chunk.rows.end = Min(chunk.rows.end, phases[kHeight].count);
    chunk.cols.end = Min(chunk.cols.begin + sheets_.cols(), phases[kWidth].count);
    if (chunk.depth >= phases[kDepth].count || chunk.rows.size() <= 0 || chunk.cols.size() <= 0)
      return;

    const Position first = {chunk.depth, chunk.rows.begin, chunk.cols.begin};
    int64_t pixel = 0;
    for (int i = 0; i < kAxes; ++i)
      pixel = pixel * room_[i] + phases[i].first + first[i] * window_[i].steps.step;
    SheetProduct product = ProductOf(chunk);
    const int64_t bytes = sheets_.odd_bytes() * (1 + row_.splits_bytes);
    char* const sheets =
        reinterpret_cast<char*>(ThreadScratch().inputs.Room(bytes / sizeof(float)));
    const Range all = sums.blocks, examples = chunk.examples;
    // Tiles read four pixels at a time. Only a chain's strips have room for that at their ends.
    const bool reads_image = !image_terms_.empty() && product.rows == 1 &&
                             (product.cols % 4 == 0 || conv_.kept_input_plane);
    if (reads_image)
      SetImage(examples.begin, Advanced(x, pixel * kLanes, conv_.input_type), product);
    for (int64_t example = examples.begin; !is_stencil_ && !reads_image && example < examples.end;
         ++example) {
      const Range inputs = {conv_.SheetTermsOf(all.begin).begin / 4,
                            CeilDiv(conv_.SheetTermsOf(all.end - 1).end, 4)};
      Copy(chunk, example, inputs, x, sheets + inputs.begin * sheets_.plane_bytes(), product);
      if (in_squares_)
        squares_->Transform(chunk, example, sheets, std::exchange(product.zero_point, 0));
    }
    for (Range blocks = {0, all.begin}; blocks.end < all.end;) {
      blocks = {blocks.end, Min(blocks.end + TogetherFrom(blocks.end), all.end)};
      if (is_stencil_) Copy(chunk, examples.begin, blocks, x, sheets, product);
      product.weights =
          reinterpret_cast<const char*>(stage_.kernel) + blocks.begin * product.weights_plane;
      product.lanes = Min(blocks.end * kLanes, conv_.outputs) - blocks.begin * kLanes;
      if (in_squares_)
        squares_->Multiply(chunk, product);
      else if (!reads_image)
        SetTerms(chunk.phase, blocks.begin, sheets, product);
      if (product.zero_point != 0) FindSums(chunk.phase, blocks, sums, product);
      for (int64_t example = examples.begin; example < examples.end; ++example) {
        const int64_t at = conv_.OutputAt(example, blocks.begin * kLanes) + pixel * kLanes;
        product.target = Advanced(y, at, conv_.output_type);
        product.epilogue = epilogue_.At(blocks.begin, at, example);
        if (folded_) product.folded = folded_ + product.epilogue.lane / kLanes;
        in_squares_ ? squares_->Write(chunk, example, product)
                    : (is_stencil_ ? row_.ConvolveBytes : row_.MultiplySheets)(product);
      }
    }
  }

  void SetTerms(int64_t phase, int64_t block, const char* sheets, SheetProduct& product) const {
    const auto [first_term, taps] = lists_[phase];
    const Range terms = is_stencil_ ? Range{0, terms_each_} : conv_.SheetTermsOf(block);
    product.terms = terms_.data() + first_term + terms.begin % 4 * taps * terms_each_;
    product.terms_count = terms.size() * (is_stencil_ ? 1 : taps);
    product.source = sheets + terms.begin / 4 * sheets_.plane_bytes();
  }

  void SetImage(int64_t example, const float* x, SheetProduct& product) const {
    product.source = reinterpret_cast<const char*>(x) + conv_.InputAt(example, 0);
    product.terms = image_terms_.data(), product.terms_count = terms_each_;
    product.small_inputs = HasSmallInputs(conv_);
    product.zero_point = ValueOf(ZeroPointOf(example));
  }

  uint8_t ZeroPointOf(int64_t example) const {
    const auto* const all = reinterpret_cast<const uint8_t*>(stage_.zero_point);
    return all ? all[example * stage_.zero_point_step] : 0;
  }
  int32_t ValueOf(uint8_t input) const { return ReadsSigned(conv_) ? int8_t(input) : input; }

  // Without what depends on the blocks.
  SheetProduct ProductOf(const SheetChunk& chunk) const {
    SheetProduct product;
    product.source_row = sheets_.row_bytes(), product.source_plane = sheets_.plane_bytes();
    product.odd_bytes = sheets_.odd_bytes(), product.taps = taps_.data(),
    product.taps_count = conv_.window.Taps();
    product.weights_plane = (is_stencil_ ? 1 : conv_.window.Taps()) * terms_each_ * 4 * kLanes;
    product.has_whole_cells = conv_.groups == 1
                                  ? terms_each_ % 4 == 0
                                  : conv_.window.Taps() == 1 && conv_.GroupInputs() % kLanes == 0;
    product.tap_terms = sheets_.HasRowsOfTaps() ? terms_each_ : 0;
    product.signed_weights = conv_.kernel_type == Number::kS8;
    product.rows = chunk.rows.size(), product.cols = chunk.cols.size();
    product.target_step = window_[kWidth].steps.step * kLanes;
    product.target_row = window_[kHeight].steps.step * room_[kWidth] * kLanes;
    product.target_plane = conv_.OutputPlaneSize();
    if (!in_squares_ && product.source_row == product.cols * kLanes &&
        product.target_row == product.cols * product.target_step)
      product.cols *= std::exchange(product.rows, 1);
    product.way = folded_
                      ? (epilogue_.HasResidual() ? SheetProduct::kRounded : SheetProduct::kFolded)
                  : stores_ ? SheetProduct::kStored
                  : halves_ ? SheetProduct::kHalved
                            : SheetProduct::kHeld;
    return product;
  }

  void Copy(const SheetChunk& chunk, int64_t example, Range cells, const float* x, char* sheets,
            SheetProduct& product) const {
    product.zero_point = 0;
    if (conv_.paired) return void(sheets_.Copy(chunk, example, cells, x, {}, sheets));
    SheetCoding coding = {ZeroPointOf(example), 0, false};
    product.small_inputs = coding.zero_point == 0 && !has_large_.load(std::memory_order_relaxed);
    if (product.small_inputs && sheets_.Copy(chunk, example, cells, x, coding, sheets))
      product.small_inputs = false, has_large_.store(true, std::memory_order_relaxed);
    if (product.small_inputs) return;
    coding.flip = FlipsInputs(conv_) ? 0x80 : 0;
    coding.splits = row_.splits_bytes && !is_stencil_ && !in_squares_;
    sheets_.Copy(chunk, example, cells, x, coding, sheets);
    product.zero_point = ValueOf(coding.zero_point ^ coding.flip);
  }

  void FindSums(int64_t phase, Range blocks, WeightSums& sums, SheetProduct& product) const {
    sums.values.resize(window_.Phases() * sums.blocks.size() * kLanes),
        sums.known.resize(window_.Phases());
    const int64_t first = blocks.begin - sums.blocks.begin;
    product.weight_sums = &sums.values[(phase * sums.blocks.size() + first) * kLanes];
    product.sums_weights = sums.known[phase] <= first;
    if (sums.known[phase] == first) sums.known[phase] += blocks.size();
  }

  const Conv& conv_ = stage_.conv;
  const Microkernel& row_ = *conv_.microkernel;
  const bool in_squares_;
  const int64_t side_ = in_squares_ ? kByteSquareSide : 1;
  const PhasedWindow window_{conv_.window};
  const Position room_ = conv_.window.Out().room;
  const bool is_stencil_ = conv_.IsByteStencil();
  const int64_t threads_, blocks_ = Blocks(conv_.outputs), channel_pieces_ = ChannelPieces();
  const EvenCut examples_ = EvenCut::AtMost(
      conv_.examples,
      in_squares_ ? ByteSquares::ExamplesInChunk(conv_, threads_, channel_pieces_) : 1);
  const int64_t terms_each_ = conv_.SheetTerms();
  // A stencil's sheets stay in the first-level cache.
  const int64_t copied_cells_ =
      is_stencil_ ? std::clamp<int64_t>(kStencilSheetPixels / conv_.window.InPixels(), 1, blocks_)
                  : CeilDiv(conv_.inputs, 4 * conv_.TermInputs());
  const Sheets sheets_{conv_, window_, copied_cells_, MostPixels(), side_};
  // The result may take the place of an image, so nothing is stored before that has been read.
  const bool stores_ = WidthOf(conv_.output_type) == 4 && !epilogue_.RestReads(stage_.y);
  const bool halves_ = conv_.output_type == Number::kBf16 && !epilogue_.HasRest() &&
                       row_.vector_lanes == kLanes && (ActiveFeatures() & kAvx512Bf16);
  std::optional<ByteSquares> squares_;
  std::vector<SheetTerm> terms_, image_terms_;
  std::vector<uint32_t> taps_;
  std::vector<TermList> lists_;
  AlignedFloats folded_room_;
  const FoldedBlock* folded_ = nullptr;
  // Whether inputs over 127 are to be expected.
  mutable std::atomic<bool> has_large_{in_squares_ || !GainsBySmallInputs(conv_)};
};

}  // namespace

bool ImageServesAsSheets(const Conv& conv) {
  const Window& window = conv.window;
  const int64_t plane = conv.InputPlaneSize();
  const bool crowds_cache = plane % kSetBytes == 0 && Blocks(conv.inputs) > kWays;
  return conv.IsInteger() && conv.groups == 1 && !conv.dense_input && !crowds_cache &&
         std::all_of(window.axes.begin(), window.axes.end(), IsIdentity) &&
         window.AllOnes(&WindowAxis::spread) && Blocks(conv.inputs) * plane <= UINT32_MAX &&
         (HasSmallInputs(conv) || !(FlipsInputs(conv) || conv.microkernel->splits_bytes));
}

void ConvolveSheets(Workers& workers, const Stage& stage) {
  const int64_t threads = ThreadsFor(workers, stage.conv.DirectOperations() / 2);
  SheetWriter(stage, threads, ByteSquares::Suit(stage.conv, threads)).WriteAll(workers);
}

std::unique_ptr<Writer> SheetRowsWriter(const Stage& stage) {
  return std::make_unique<SheetWriter>(stage, 1, false);
}

}  // namespace jb::nn
