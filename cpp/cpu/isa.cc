#include "cpu/isa.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace jb {
namespace {

std::atomic<Isa>& Active() {
  static std::atomic<Isa> active{SupportedIsa()};
  return active;
}

}  // namespace

Isa SupportedIsa() {
#if defined(__x86_64__)
  unsigned a, b, features, d;  // Clang 14 cannot ask for F16C by name.
  __cpuid(1, a, b, features, d);
  if (!__builtin_cpu_supports("avx2") || !(features & bit_FMA) || !(features & bit_F16C)) {
    return Isa::kBaseline;
  }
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
  _mm_sfence();
#endif
}

#if defined(__x86_64__)
KeepSubnormals::KeepSubnormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ & ~0x8040); }
KeepSubnormals::~KeepSubnormals() { _mm_setcsr(before_); }
#elif defined(__aarch64__)
KeepSubnormals::KeepSubnormals() {
  asm volatile("mrs %0, fpcr" : "=r"(before_));
  asm volatile("msr fpcr, %0" : : "r"(before_ & ~(uint64_t{1} << 24)) : "memory");
}
KeepSubnormals::~KeepSubnormals() { asm volatile("msr fpcr, %0" : : "r"(before_) : "memory"); }
#else
KeepSubnormals::KeepSubnormals() : before_(0) {}
KeepSubnormals::~KeepSubnormals() = default;
#endif

}  // namespace jb
