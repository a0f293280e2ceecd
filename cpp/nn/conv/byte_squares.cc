#include "nn/conv/byte_squares.h"

#include <cmath>

#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

constexpr int kBytePoints = kByteSquareReach * kByteSquareReach;

int64_t SquaresOf(int64_t pixels) { return CeilDiv(pixels, kByteSquareSide); }

// Their points stay in the second-level cache, unless so few would not pay for the weights'.
int64_t SquaresInChunk(const Conv& conv) {
  const int64_t each = kBytePoints * conv.window[kDepth].taps * conv.inputs * sizeof(int16_t);
  const Tuning& tuning = ActiveTuning();
  return Min(Max(3 * tuning.sheet_bytes / each, kLeastByteSquares),
             CeilDiv(tuning.sheet_pixels, 6));
}

// An odd number of lines keeps the points out of each other's sets in the cache.
int64_t Spaced(int64_t bytes) { return (CeilDiv(bytes, kLineBytes) | 1) * kLineBytes; }

char* RoomOf(AlignedFloats& scratch, int64_t bytes) {
  return reinterpret_cast<char*>(scratch.Room(bytes / sizeof(float)));
}

}  // namespace

bool ByteSquares::Suit(const Conv& conv) {
  if (!conv.microkernel->MultiplyInt16 || conv.kernel_type != Number::kS8 || conv.groups > 1 ||
      conv.dense_input || !conv.window.AllOnes(&WindowAxis::spread))
    return false;
  double squares = 1, pixels = 1;
  for (const WindowAxis& axis : {conv.window[kHeight], conv.window[kWidth]}) {
    if (axis.taps != kWinogradTaps || axis.stride != 1 || axis.dilation != 1) return false;
    squares *= SquaresOf(axis.out), pixels *= axis.out;
  }
  const int64_t inputs = conv.window[kDepth].taps * conv.inputs;
  if (inputs == 0 || 4 * 9 * inputs * 255 * 128 > INT32_MAX) return false;
  // For each input and block of outputs. Without VNNI, a term takes two instructions or three.
  const bool splits = conv.microkernel->splits_bytes;
  const double each = (splits ? 2 : 1) * kBytePoints / 2 + kByteSumOperations / inputs +
                      kByteInputOperations / Blocks(conv.outputs);
  const double chunks = std::ceil(squares / SquaresInChunk(conv));
  return (squares * each + chunks * kByteWeightOperations) * ActiveTuning().winograd_percent <
         100 * (splits ? 3 : 1) * pixels * 9 / 4;
}

int64_t ByteSquares::MostInChunk(const Conv& conv) {
  return kByteSquareSide * kByteSquareSide * SquaresInChunk(conv);
}

ByteSquares::ByteSquares(const Conv& conv, const Sheets& sheets)
    : conv_(conv),
      sheets_(sheets),
      depth_(conv.window[kDepth].taps),
      cells_(Blocks(conv.inputs)),
      terms_each_(conv.SheetTerms()),
      plane_(Spaced(SquaresOf(sheets.rows()) * SquaresOf(sheets.cols()) * kLanes)),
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

void ByteSquares::Transform(const SheetChunk& chunk, const char* sheets, int zero_point) const {
  char* const points = RoomOf(ThreadScratch().wide, kBytePoints * point_bytes_);
  for (int64_t depth = 0; depth < depth_; ++depth) {
    conv_.kernels->TransformSheets({sheets + sheets_.OffsetOf({depth, 0, 0}), sheets_.row_bytes(),
                                    sheets_.plane_bytes(), SquaresOf(chunk.rows.size()),
                                    SquaresOf(chunk.cols.size()), cells_, int16_t(zero_point),
                                    points + depth * cells_ * 2 * plane_, plane_, point_bytes_});
  }
}

void ByteSquares::Write(const SheetChunk& chunk, SheetProduct& product) const {
  Scratch& scratch = ThreadScratch();
  const int64_t blocks = Blocks(product.lanes), cols = SquaresOf(chunk.cols.size()),
                count = SquaresOf(chunk.rows.size()) * cols;
  SheetProduct each = {};
  each.terms = terms_.data(), each.terms_count = terms_.size();
  each.weights_plane = each.terms_count * kLineBytes;
  each.target_plane = count * kLanes, each.target_step = kLanes;
  each.way = SheetProduct::kStored, each.epilogue.type = Number::kS32;
  each.lanes = blocks * kLanes, each.rows = 1, each.cols = count;

  const int64_t weight_bytes = Spaced(blocks * each.weights_plane);
  const int64_t sum_bytes = Spaced(blocks * each.target_plane * sizeof(int32_t));
  char* const weights = RoomOf(scratch.weights, kByteSquareReach * weight_bytes);
  char* const sums =
      RoomOf(scratch.sums,
             kBytePoints * sum_bytes + kByteSquareSide * kByteSquareSide * cols * kLineBytes);
  const char* const points = RoomOf(scratch.wide, 0);
  for (int point = 0; point < kBytePoints; ++point) {
    const int row = point / kByteSquareReach, col = point % kByteSquareReach;
    if (col == 0) {
      conv_.kernels->TransformBytes(
          {product.weights, blocks * depth_, terms_each_, row, weights, weight_bytes});
    }
    each.source = points + point * point_bytes_, each.weights = weights + col * weight_bytes;
    each.target = reinterpret_cast<float*>(sums + point * sum_bytes);
    conv_.microkernel->MultiplyInt16(each);
  }
  product.source = sums, product.source_row = cols * kLineBytes;
  product.source_plane = each.target_plane * sizeof(int32_t);
  conv_.kernels->UntransformSums(product, sum_bytes, sums + kBytePoints * sum_bytes);
}

}  // namespace jb::nn
