// Arm's instructions that are written out, on whole vectors of any type. Either only some CPUs have
// them, or compilers would use them badly. A scalar factor is a lane of its register, so its load
// takes no vector unit, where a broadcast would.
#pragma once

#if !defined(__clang__) && (defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_SVE))
// With GCC, a directive holds for the rest of the file, so it must take nothing from such a target.
#define JB_ALLOW ".arch_extension dotprod\n.arch_extension bf16\n.arch_extension i8mm\n"
#else
// Clang 14 heeds it only if it names an extension.
#define JB_ALLOW ".arch armv8.6-a+crc\n"
#endif

#define JB_INSTRUCTION(name, text, qualifier)                              \
  template <int kLane = 0, class V, class Factor>                          \
  [[gnu::always_inline]] inline V name(V sum, V a, Factor b) {             \
    asm qualifier(JB_ALLOW text : "+w"(sum) : "w"(a), "w"(b), "i"(kLane)); \
    return sum;                                                            \
  }

#if defined(__aarch64__)
namespace jb::JB_ISA::arm {

// Being volatile, those by lane keep Clang from loading so far ahead that it spills the sums.
JB_INSTRUCTION(AddFloatsByLane, "fmla %0.4s, %1.4s, %2.s[%c3]", volatile)
JB_INSTRUCTION(AddBf16PairsByLane, "bfdot %0.4s, %1.8h, %2.2h[%c3]", volatile)
JB_INSTRUCTION(AddSignedQuads, "sdot %0.4s, %1.16b, %2.16b", )
JB_INSTRUCTION(AddUnsignedQuads, "udot %0.4s, %1.16b, %2.16b", )
JB_INSTRUCTION(AddSignedQuadsByLane, "sdot %0.4s, %1.16b, %2.4b[%c3]", volatile)
JB_INSTRUCTION(AddUnsignedQuadsByLane, "udot %0.4s, %1.16b, %2.4b[%c3]", volatile)
// Each half of `a` times each half of `b`.
JB_INSTRUCTION(AddSignedOctets, "smmla %0.4s, %1.16b, %2.16b", )

}  // namespace jb::JB_ISA::arm
#endif

#undef JB_ALLOW
#undef JB_INSTRUCTION
