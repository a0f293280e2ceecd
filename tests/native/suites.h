// Each suite runs in a process of its own, so it may leave the tuning as it likes.
#pragma once

namespace jb::testing {

// Returns true, so that a constant's initializer can call it.
bool AddSuite(const char* name, void (*run)());

}  // namespace jb::testing
