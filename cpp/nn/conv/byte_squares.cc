#include "nn/conv/byte_squares.h"

#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

// An odd number of lines keeps the points out of each other's sets in the cache.
int64_t Spaced(int64_t bytes) { return (CeilDiv(bytes, kLineBytes) | 1) * kLineBytes; }

char* RoomOf(AlignedFloats& scratch, int64_t bytes) {
  return reinterpret_cast<char*>(scratch.Room(bytes / sizeof(float)));
}

}  // namespace

bool ByteSquares::Suit(const Conv& conv) {
  if (!conv.microkernel->splits_bytes || conv.groups > 1 || conv.dense_input ||
      !conv.window.AllOnes(&WindowAxis::spread))
    return false;
  int64_t squares = 1;
  for (const WindowAxis& axis : {conv.window[kHeight], conv.window[kWidth]}) {
    if (axis.taps != kWinogradTaps || axis.stride != 1 || axis.dilation != 1) return false;
    squares *= CeilDiv(axis.out, kWinogradSide);
  }
  const int64_t inputs = conv.window[kDepth].taps * conv.inputs;
  const int64_t largest = 255 * (conv.kernel_type == Number::kS8 ? 128 : 255);
  return Min(inputs, 2 * conv.outputs) >= ActiveTuning().least_square_inputs &&
         2 * squares >= ActiveTuning().least_square_inputs && 4 * 9 * inputs * largest <= INT32_MAX;
}

Conv ByteSquares::AsRead(Conv conv) {
  for (const int i : {kHeight, kWidth}) {
    WindowAxis& axis = conv.window.axes[i];
    axis.out = CeilDiv(axis.out, kWinogradSide), axis.taps = kWinogradReach,
    axis.stride = kWinogradSide;
  }
  return conv;
}

// Their points stay in the second-level cache.
int64_t ByteSquares::MostInChunk(const Conv& conv) {
  const int64_t each = kSheetPoints * conv.window[kDepth].taps * conv.inputs * sizeof(int16_t);
  return Min(Max(2 * ActiveTuning().sheet_bytes / each, kSheetColumns),
             CeilDiv(ActiveTuning().sheet_pixels, 4));
}

ByteSquares::ByteSquares(const Conv& conv, const Sheets& sheets)
    : conv_(conv),
      sheets_(sheets),
      depth_(conv.window[kDepth].taps),
      cells_(Blocks(conv.inputs)),
      terms_each_(conv.SheetTerms()),
      plane_(Spaced(sheets.rows() * sheets.cols() * kLanes + kLineBytes)),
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
  SheetSquares squares = {sheets,
                          {},
                          sheets_.row_bytes(),
                          sheets_.plane_bytes(),
                          sheets_.odd_bytes(),
                          chunk.rows.size(),
                          chunk.cols.size(),
                          cells_,
                          int16_t(zero_point),
                          RoomOf(ThreadScratch().wide, kSheetPoints * point_bytes_),
                          plane_,
                          point_bytes_};
  for (int64_t depth = 0; depth < depth_; ++depth, squares.target += cells_ * 2 * plane_) {
    for (int i = 0; i < kSheetPoints; ++i)
      squares.taps[i] = sheets_.OffsetOf({depth, i / kWinogradReach, i % kWinogradReach});
    conv_.kernels->TransformSheets(squares);
  }
}

void ByteSquares::Write(const SheetChunk& chunk, SheetProduct& product) const {
  Scratch& scratch = ThreadScratch();
  const int64_t blocks = Blocks(product.lanes), count = chunk.rows.size() * chunk.cols.size();
  SheetProduct each = {};
  each.terms = terms_.data(), each.terms_count = terms_.size();
  each.weights_plane = each.terms_count * kLineBytes;
  // A tile's last unit may read the sums of a square beyond.
  each.target_plane = (count + 1) * kLanes, each.target_step = kLanes;
  each.way = SheetProduct::kStored, each.epilogue.type = Number::kS32;
  each.lanes = blocks * kLanes, each.rows = 1, each.cols = count;

  const int64_t weight_bytes = Spaced(blocks * each.weights_plane);
  const int64_t sum_bytes = Spaced(blocks * each.target_plane * sizeof(int32_t));
  char* const weights = RoomOf(scratch.weights, kSheetPoints * weight_bytes);
  char* const sums = RoomOf(scratch.sums, kSheetPoints * sum_bytes);
  conv_.kernels->TransformBytes({product.weights, blocks * depth_, terms_each_,
                                 product.signed_weights, weights, weight_bytes});
  const char* const points = RoomOf(scratch.wide, 0);
  for (int point = 0; point < kSheetPoints; ++point) {
    each.source = points + point * point_bytes_, each.weights = weights + point * weight_bytes;
    each.target = reinterpret_cast<float*>(sums + point * sum_bytes);
    conv_.kernels->MultiplyInt16Sheets(each);
  }
  product.source = sums, product.source_row = chunk.cols.size() * kLineBytes;
  product.source_plane = each.target_plane * sizeof(int32_t);
  conv_.kernels->UntransformSums(product, sum_bytes);
}

}  // namespace jb::nn
