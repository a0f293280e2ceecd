// The call that gives run-time sizes to any other.
#pragma once

#include "ffi/call.h"

namespace jb {

void HandleSized(Call& call);

}  // namespace jb
