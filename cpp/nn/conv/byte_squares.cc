#include "nn/conv/byte_squares.h"

#include <cmath>

#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

constexpr int kBytePoints = kByteSquareReach * kByteSquareReach;

int64_t SquaresOf(int64_t pixels) { return CeilDiv(pixels, kByteSquareSide); }

int64_t SquaresOf(const SheetChunk& chunk) {
  return SquaresOf(chunk.rows.size()) * SquaresOf(chunk.cols.size());
}

int64_t SquaresOf(const Window& window) {
  return SquaresOf(window[kHeight].out) * SquaresOf(window[kWidth].out);
}

// Their points stay near the second-level cache, unless so few would not pay for the weights'.
int64_t SquaresInChunk(const Conv& conv) {
  const int64_t each = kBytePoints * conv.window[kDepth].taps * conv.inputs * sizeof(int16_t);
  const Tuning& tuning = ActiveTuning();
  return Min(Max(kPointsPerSheetByte * tuning.sheet_bytes / each, kLeastByteSquares),
             CeilDiv(tuning.sheet_pixels, kSheetPixelsPerSquare));
}

// An odd number of lines keeps the points out of each other's sets in the cache.
int64_t Spaced(int64_t bytes) { return (CeilDiv(bytes, kLineBytes) | 1) * kLineBytes; }

char* RoomOf(AlignedFloats& scratch, int64_t bytes) {
  return reinterpret_cast<char*>(scratch.Room(bytes / sizeof(float)));
}

// A panel's points in this thread's scratch, with room for a row of squares' pixels after them.
struct Sums {
  Sums(const SheetChunk& chunk, int64_t blocks)
      : row_bytes(SquaresOf(chunk.cols.size()) * kLineBytes),
        plane_bytes(chunk.examples.size() * SquaresOf(chunk) * kLineBytes),
        point_bytes(Spaced(blocks * plane_bytes)),
        points(RoomOf(ThreadScratch().sums,
                      kBytePoints * point_bytes + kByteSquareSide * kByteSquareSide * row_bytes)) {}

  int64_t row_bytes, plane_bytes, point_bytes;
  char* points;
};

// For each input and block of outputs of one image, where so many threads share those blocks.
// Without VNNI, a term takes two instructions.
double OperationsOfSquares(const Conv& conv, int64_t threads, int64_t sharing) {
  const Window& window = conv.window;
  const double squares = SquaresOf(window);
  const double images = 1. * conv.examples * window[kDepth].out;
  const double blocks = CeilDiv(Blocks(conv.outputs), sharing);
  const double inputs = window[kDepth].taps * conv.inputs;
  const double chunks = std::ceil(std::max(squares / SquaresInChunk(conv),
                                           sharing < threads ? threads / images : 0)) /
                        ByteSquares::ExamplesInChunk(conv, threads, sharing);
  const double term = (conv.microkernel->splits_bytes ? 2
                       : blocks > 1                   ? 1
                                                      : kLoneBlockToll) +
                      inputs * squares / chunks / kSpilledByteInputs;
  return squares * (term * kBytePoints / 2 + kByteSumOperations / inputs +
                    kByteInputOperations / blocks) +
         chunks * kByteWeightOperations;
}

}  // namespace

int64_t ByteSquares::ChannelPieces(const Conv& conv, int64_t threads) {
  const int64_t most = Min(threads, Blocks(conv.outputs));
  return OperationsOfSquares(conv, threads, most) < OperationsOfSquares(conv, threads, 1) ? most
                                                                                          : 1;
}

bool ByteSquares::Suit(const Conv& conv, int64_t threads) {
  if (!conv.microkernel->MultiplyInt16 || conv.kernel_type != Number::kS8 || conv.groups > 1 ||
      conv.dense_input || !conv.window.AllOnes(&WindowAxis::spread))
    return false;
  double direct = conv.microkernel->splits_bytes ? 3 : 1;  // The instructions of a term.
  for (const WindowAxis& axis : {conv.window[kHeight], conv.window[kWidth]}) {
    if (axis.taps != kWinogradTaps || axis.stride != 1 || axis.dilation != 1) return false;
    direct *= kWinogradTaps * axis.out;
  }
  const int64_t inputs = conv.window[kDepth].taps * conv.inputs;
  if (inputs == 0 || 4 * 9 * inputs * 255 * 128 > INT32_MAX) return false;
  return OperationsOfSquares(conv, threads, ChannelPieces(conv, threads)) *
             ActiveTuning().winograd_percent <
         100 * direct / conv.TermInputs();
}

int64_t ByteSquares::MostInChunk(const Conv& conv) {
  return kByteSquareSide * kByteSquareSide * SquaresInChunk(conv);
}

int64_t ByteSquares::ExamplesInChunk(const Conv& conv, int64_t threads, int64_t sharing) {
  const int64_t apart = sharing < threads ? threads : 1;
  const int64_t most = SquaresInChunk(conv) / Max(SquaresOf(conv.window), 1);
  return EvenCut::AtMost(Max(conv.examples / apart, 1), most)[0].size();
}

ByteSquares::ByteSquares(const Conv& conv, const Sheets& sheets, int64_t examples)
    : conv_(conv),
      sheets_(sheets),
      depth_(conv.window[kDepth].taps),
      cells_(Blocks(conv.inputs)),
      terms_each_(conv.SheetTerms()),
      // An example's last vector of points may run on into the next one's room, or a line beyond.
      plane_(Spaced(examples * SquaresOf(sheets.rows()) * SquaresOf(sheets.cols()) * kLanes +
                    (examples > 1) * kLineBytes)),
      point_bytes_(Spaced(depth_ * cells_ * 2 * plane_)) {
  terms_.reserve(depth_ * terms_each_ * 2);
  for (int64_t depth = 0; depth < depth_; ++depth) {
    for (int64_t i = 0; i < 2 * terms_each_; ++i) {
      const int64_t plane = (depth * cells_ + i / 8) * 2 + i % 2;
      terms_.push_back(
          {uint32_t(plane * plane_ + i / 2 % 4 * 4), uint32_t(terms_.size() * kLineBytes)});
    }
  }
}

void ByteSquares::Transform(const SheetChunk& chunk, int64_t example, const char* sheets,
                            int zero_point) const {
  char* const points = RoomOf(ThreadScratch().wide, kBytePoints * point_bytes_) +
                       (example - chunk.examples.begin) * SquaresOf(chunk) * kLanes;
  for (int64_t depth = 0; depth < depth_; ++depth) {
    conv_.kernels->TransformSheets({sheets + sheets_.OffsetOf({depth, 0, 0}), sheets_.row_bytes(),
                                    sheets_.plane_bytes(), SquaresOf(chunk.rows.size()),
                                    SquaresOf(chunk.cols.size()), cells_, int16_t(zero_point),
                                    points + depth * cells_ * 2 * plane_, plane_, point_bytes_});
  }
}

void ByteSquares::Multiply(const SheetChunk& chunk, const SheetProduct& product) const {
  Scratch& scratch = ThreadScratch();
  const int64_t blocks = Blocks(product.lanes), count = chunk.examples.size() * SquaresOf(chunk);
  SheetProduct each = {};
  each.terms = terms_.data(), each.terms_count = terms_.size();
  each.weights_plane = each.terms_count * kLineBytes;
  each.target_plane = count * kLanes, each.target_step = kLanes;
  each.way = SheetProduct::kCached, each.epilogue.type = Number::kS32;
  each.lanes = blocks * kLanes, each.rows = 1, each.cols = count;

  const int64_t weight_bytes = Spaced(blocks * each.weights_plane);
  char* const weights = RoomOf(scratch.weights, kByteSquareReach * weight_bytes);
  const Sums sums(chunk, blocks);
  const char* const points = RoomOf(scratch.wide, 0);
  for (int point = 0; point < kBytePoints; ++point) {
    const int row = point / kByteSquareReach, col = point % kByteSquareReach;
    if (col == 0) {
      conv_.kernels->TransformBytes(
          {product.weights, blocks * depth_, terms_each_, row, weights, weight_bytes});
    }
    each.source = points + point * point_bytes_, each.weights = weights + col * weight_bytes;
    each.target = reinterpret_cast<float*>(sums.points + point * sums.point_bytes);
    // All points together may outgrow the second-level cache.
    const intptr_t next =
        reinterpret_cast<intptr_t>(points) + (point + 1) % kBytePoints * point_bytes_;
    each.upcoming = {next, next + point_bytes_};
    conv_.microkernel->MultiplyInt16(each);
  }
}

void ByteSquares::Write(const SheetChunk& chunk, int64_t example, SheetProduct& product) const {
  const Sums sums(chunk, Blocks(product.lanes));
  product.source = sums.points + (example - chunk.examples.begin) * SquaresOf(chunk) * kLineBytes;
  product.source_row = sums.row_bytes, product.source_plane = sums.plane_bytes;
  conv_.kernels->UntransformSums(product, sums.point_bytes,
                                 sums.points + kBytePoints * sums.point_bytes);
}

}  // namespace jb::nn
