// Winograd's F(4x4, 3x3) for integers. Pairs of int16 hold the points of both sides, and four times
// a sum fits int32. So the sums stay exact.
#pragma once

#include "nn/conv/sheets.h"

namespace jb::nn {

class ByteSquares {
 public:
  static bool Suit(const Conv& conv, int64_t threads = 1);
  // Threads that share the outputs each transform all inputs, and the others each all weights.
  static int64_t ChannelPieces(const Conv& conv, int64_t threads);
  // The pixels of a chunk.
  static int64_t MostInChunk(const Conv& conv);
  // Small images share the weights' transforms. So many of the threads share the outputs.
  static int64_t ExamplesInChunk(const Conv& conv, int64_t threads, int64_t sharing);

  // The sheets' bytes are unsigned, and not split. What a square reads of them beyond a chunk
  // reaches no output that is written.
  ByteSquares(const Conv& conv, const Sheets& sheets, int64_t examples);

  // Makes the points of each of the chunk's examples in turn, in this thread's scratch.
  void Transform(const SheetChunk& chunk, int64_t example, const char* sheets,
                 int zero_point) const;
  // Makes the points of a panel of the outputs from those.
  void Multiply(const SheetChunk& chunk, const SheetProduct& product) const;
  void Write(const SheetChunk& chunk, int64_t example, SheetProduct& product) const;

 private:
  const Conv& conv_;
  const Sheets& sheets_;
  const int64_t depth_, cells_, terms_each_;
  const int64_t plane_, point_bytes_;  // Of the inputs' points.
  std::vector<SheetTerm> terms_;
};

}  // namespace jb::nn
