#include "cpu/isa.h"

#include <atomic>
#include <iterator>

#include "base/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace jb {
namespace {

Features DetectFeatures() {
  Features found = 0;
  [[maybe_unused]] const auto add = [&](Feature feature, bool has) {
    found |= has ? Features{feature} : 0;
  };
#if defined(__x86_64__)
  // Older compilers cannot ask for F16C and AVX-VNNI by name. Asking for AVX also asks the system.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx")) return 0;
  unsigned a, b, c, d;
  add(kF16c, __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C));
  add(kAvxVnni, __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1));
  add(kAvx2, __builtin_cpu_supports("avx2"));
  add(kFma, __builtin_cpu_supports("fma"));
  add(kAvx512, __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
  add(kAvx512Vbmi, __builtin_cpu_supports("avx512vbmi"));
  add(kAvx512Vnni, __builtin_cpu_supports("avx512vnni"));
  add(kAvx512Bf16, __builtin_cpu_supports("avx512bf16"));
#elif defined(__aarch64__) && defined(__linux__)
  // HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older headers lack.
  add(kArmDotProduct, getauxval(AT_HWCAP) >> 20 & 1);
  add(kArmI8mm, getauxval(AT_HWCAP2) >> 13 & 1);
  add(kArmBf16, getauxval(AT_HWCAP2) >> 14 & 1);
#elif defined(__aarch64__) && defined(__APPLE__)
  // On Apple's cores, bfdot is slower than f32, and smmla no faster than sdot.
  int value = 0;
  size_t size = sizeof value;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &value, &size, nullptr, 0);
  add(kArmDotProduct, value != 0);
#endif
  return found;
}

std::atomic<Features> allowed_features{~Features{0}};

}  // namespace

Features SupportedFeatures() {
  static const Features supported = DetectFeatures();
  return supported;
}

Features ActiveFeatures() {
  return SupportedFeatures() & allowed_features.load(std::memory_order_relaxed);
}

void AllowFeatures(Features features) { allowed_features = features; }

Feature ParseFeature(std::string_view name) {
  for (size_t bit = 0; bit < std::size(kFeatureNames); ++bit) {
    if (name == kFeatureNames[bit]) return Feature(1 << bit);
  }
  Refuse("no feature is called '", name, "'");
}

Features FeaturesUpTo(std::string_view isa) {
  if (isa == "baseline") return 0;
  if (isa == "avx2") return ~(kAvx512 | kAvx512Vbmi | kAvx512Vnni | kAvx512Bf16);
  Require(isa == "avx512", "JAX_BLOCKED_ISA is '", isa, "'; use baseline, avx2 or avx512");
  return ~Features{0};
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
