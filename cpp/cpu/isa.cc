#include "cpu/isa.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"

namespace jb {
namespace {

std::atomic<Isa>& Active() {
  static std::atomic<Isa> active{SupportedIsa()};
  return active;
}

}  // namespace

Isa SupportedIsa() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

Isa ActiveIsa() { return Active().load(std::memory_order_relaxed); }

void CapIsa(Isa cap) { Active() = std::min(cap, SupportedIsa()); }

const char* IsaName(Isa isa) {
  static const char* const kNames[] = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

Isa ParseIsa(std::string_view name) {
  for (Isa isa : {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512}) {
    if (name == IsaName(isa)) return isa;
  }
  Refuse("JAX_BLOCKED_ISA is '", name, "'; use baseline, avx2 or avx512");
}

void FenceStreamingStores() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

}  // namespace jb
