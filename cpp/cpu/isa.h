// The instruction sets that kernels are compiled for, and the choice among them.
#pragma once

#include <cstdint>
#include <string_view>

namespace jb {

enum class Isa { kBaseline, kAvx2, kAvx512 };
#if defined(__x86_64__)
inline constexpr Isa kCompiledIsas[] = {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512};
#else
inline constexpr Isa kCompiledIsas[] = {Isa::kBaseline};
#endif

// The best set that this CPU runs.
Isa SupportedIsa();
Isa ActiveIsa();
// Uses the best supported set that does not exceed `cap`.
void CapIsa(Isa cap);

const char* IsaName(Isa isa);
Isa ParseIsa(std::string_view name);

// Makes this thread's streaming stores visible to others.
void FenceStreamingStores();

// XLA's threads treat subnormal floats as zeros. While this lives, this thread does not.
class KeepSubnormals {
 public:
  KeepSubnormals();
  KeepSubnormals(const KeepSubnormals&) = delete;
  ~KeepSubnormals();

 private:
  uint64_t before_;
};

}  // namespace jb
