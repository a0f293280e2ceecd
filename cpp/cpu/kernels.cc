#include "cpu/kernels.h"

#include "cpu/isa.h"

#define JB_DECLARATION(result, name, ...) result name(__VA_ARGS__);
#define JB_ADDRESS(result, name, ...) name,
#define JB_TABLE_OF(isa)                                 \
  namespace isa {                                        \
  JB_KERNELS(JB_DECLARATION)                             \
  constexpr Kernels kKernels = {JB_KERNELS(JB_ADDRESS)}; \
  }

namespace jb {

JB_TABLE_OF(baseline)
#if defined(__x86_64__)
JB_TABLE_OF(avx2)
JB_TABLE_OF(avx512)
#endif

const Kernels& ActiveKernels() {
  switch (ActiveIsa()) {
#if defined(__x86_64__)
    case Isa::kAvx512:
      return avx512::kKernels;
    case Isa::kAvx2:
      return avx2::kKernels;
#endif
    default:
      return baseline::kKernels;
  }
}

}  // namespace jb
