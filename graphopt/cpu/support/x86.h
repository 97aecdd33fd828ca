// What the CPU in hand can run. Each test is named for the compiler's flag.
#pragma once
#ifdef __x86_64__

#include <cpuid.h>

namespace graphopt::x86 {

#define GRAPHOPT_FEATURE(name) \
  inline bool has_##name() { return __builtin_cpu_init(), __builtin_cpu_supports(#name); }
GRAPHOPT_FEATURE(avx)
GRAPHOPT_FEATURE(avx2)
GRAPHOPT_FEATURE(avx512bw)
GRAPHOPT_FEATURE(avx512dq)
GRAPHOPT_FEATURE(avx512f)
GRAPHOPT_FEATURE(avx512vl)
GRAPHOPT_FEATURE(fma)
#undef GRAPHOPT_FEATURE

// Not every compiler's __builtin_cpu_supports knows this one.
inline bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

}  // namespace graphopt::x86
#endif
