#include "layout/buffer.h"

#include <algorithm>
#include <ostream>

#include "base/error.h"

namespace jb {

bool operator==(Ints a, Ints b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

std::ostream& operator<<(std::ostream& out, Ints values) {
  constexpr int64_t kShown = 100;
  out << '(';
  for (int64_t i = 0; i < std::min(values.size, kShown); ++i) out << (i ? ", " : "") << values[i];
  return out << (values.size > kShown ? ", ...)" : ")");
}

int64_t CountElements(const Buffer& buffer) {
  const int64_t width = buffer.width;
  Require(width == 1 || width == 2 || width == 4 || width == 8 || width == 16, "elements of ",
          width, " bytes are not supported; the widths are 1, 2, 4, 8 and 16");
  // Empty axes count as 1 here, so that an empty buffer's strides cannot overflow either.
  int64_t bytes = width;
  bool empty = false;
  for (int64_t extent : buffer.shape) {
    Require(extent >= 0, "the buffer shape ", buffer.shape, " has a negative extent");
    empty |= extent == 0;
    Require(!__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes) &&
                bytes < kMaxBufferBytes,
            "a buffer of shape ", buffer.shape, " exceeds the limit of 2^62 bytes");
  }
  return empty ? 0 : bytes >> __builtin_ctzll(width);
}

}  // namespace jb
