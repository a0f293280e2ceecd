// Copies and zeros runs of bytes.
#pragma once

#include "move/kernels/arguments.h"
#include "simd/memory.h"

namespace jb::JB_ISA {

// Two loops of evenly spaced runs, which are zeros without a source.
struct Runs {
  struct Loop {
    int64_t count, dst_stride, src_stride;
  };

  char* dst;
  const char* src;
  int64_t bytes;
  Loop inner, outer;
  bool streaming;  // For long runs.
  Lead lead;
};
using RunCopier = void(const Runs& runs);
RunCopier* CopierOf(int64_t bytes);

}  // namespace jb::JB_ISA
