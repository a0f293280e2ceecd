// A helper that has finished waits a moment for the next call's work. Waking a thread takes longer
// than many layers of a small network do, and each share then also stays with its core's cache.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>

namespace jb {

// Gives `work` to the thread that lingers as this helper, and returns whether there is one.
bool HandOver(size_t helper, std::function<void()>& work);

// Waits so long for such work. The result is empty if none came, or if other work has lately
// wanted this core.
std::function<void()> Linger(size_t helper, std::chrono::microseconds patience);

}  // namespace jb
