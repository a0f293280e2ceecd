// Stands for the compiler's header, and reports every feature.
#pragma once

#define bit_F16C (1 << 29)
#define __builtin_cpu_supports(name) true
#define __get_cpuid(leaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
#define __get_cpuid_count(leaf, part, ...) __get_cpuid(leaf, __VA_ARGS__)
