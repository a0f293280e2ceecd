// The plan of a copy that is so small that a list of its runs is quicker than any box.
#pragma once

#include <cstdint>
#include <vector>

#include "layout/tensor.h"

namespace jb {

// Does what Copy does, for all views with the sizes and strides of those that it was made for.
class RunList {
 public:
  RunList(const View& source, const View& target);

  int64_t size() const { return runs_.size(); }
  void Run(const char* source, char* target) const;

 private:
  // Zeros come from the offset -1.
  struct Piece {
    int64_t from, to, bytes;
  };

  void Add(const View& source, const View& target, int axis, Piece piece);

  std::vector<Piece> runs_;
};

}  // namespace jb
