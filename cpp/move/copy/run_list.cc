#include "move/copy/run_list.h"

#include <algorithm>
#include <cstring>

namespace jb {

RunList::RunList(const View& source, const View& target) {
  Add(source, target, 0, {0, 0, target.width});
  std::sort(runs_.begin(), runs_.end(), [](const Piece& a, const Piece& b) { return a.to < b.to; });
  std::vector<Piece> joined;
  for (const Piece& piece : runs_) {
    Piece* const last = joined.empty() ? nullptr : &joined.back();
    if (last && piece.to == last->to + last->bytes &&
        piece.from == (last->from < 0 ? -1 : last->from + last->bytes)) {
      last->bytes += piece.bytes;
    } else {
      joined.push_back(piece);
    }
  }
  runs_.swap(joined);
}

void RunList::Add(const View& source, const View& target, int axis, Piece piece) {
  if (axis == target.axes.size()) return runs_.push_back(piece);
  for (int64_t i = 0; i < target.axes[axis].capacity; ++i) {
    const bool is_present = piece.from >= 0 && i < source.axes[axis].size;
    Add(source, target, axis + 1,
        {is_present ? piece.from + OffsetAlong(source, axis, i) : -1,
         piece.to + OffsetAlong(target, axis, i), piece.bytes});
  }
}

void RunList::Run(const char* source, char* target) const {
  for (const auto [from, to, bytes] : runs_)
    from < 0 ? std::memset(target + to, 0, bytes) : std::memcpy(target + to, source + from, bytes);
}

}  // namespace jb
