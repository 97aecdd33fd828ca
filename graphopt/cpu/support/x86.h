// What the CPU in hand can run. Each test is named for the compiler's flag.
// They ask the CPU itself, since __builtin_cpu_supports needs a compiler's runtime library.
#pragma once
#ifdef __x86_64__

#include <cpuid.h>
#ifdef __linux__
#include <unistd.h>
#endif

namespace graphopt::cpu {

enum Register { eax, ebx, ecx, edx };
constexpr unsigned kYmm = 0x06, kZmm = 0xe6, kTiles = 0x60000;  // what the system must save of them

inline bool reports(unsigned leaf, unsigned subleaf, Register in, int bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, words + eax, words + ebx, words + ecx, words + edx) &&
         (words[in] >> bit & 1);
}

inline bool saves(unsigned state) {
  if (!reports(1, 0, ecx, 27)) return false;  // the system has not enabled xgetbv
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & state) == state;
}

#define GRAPHOPT_FEATURE(name, state, ...) \
  inline bool has_##name() { return reports(__VA_ARGS__) && saves(state); }
GRAPHOPT_FEATURE(avx, kYmm, 1, 0, ecx, 28)
GRAPHOPT_FEATURE(avx2, kYmm, 7, 0, ebx, 5)
GRAPHOPT_FEATURE(avx512bf16, kZmm, 7, 1, eax, 5)
GRAPHOPT_FEATURE(avx512bw, kZmm, 7, 0, ebx, 30)
GRAPHOPT_FEATURE(avx512dq, kZmm, 7, 0, ebx, 17)
GRAPHOPT_FEATURE(avx512f, kZmm, 7, 0, ebx, 16)
GRAPHOPT_FEATURE(avx512vl, kZmm, 7, 0, ebx, 31)
GRAPHOPT_FEATURE(avx512vnni, kZmm, 7, 0, ecx, 11)
GRAPHOPT_FEATURE(avxvnni, kYmm, 7, 1, eax, 4)
GRAPHOPT_FEATURE(f16c, kYmm, 1, 0, ecx, 29)
GRAPHOPT_FEATURE(fma, kYmm, 1, 0, ecx, 12)
#undef GRAPHOPT_FEATURE

// Linux lends the tiles only to a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA).
inline bool may_use_tiles() {
#ifdef __linux__
  constexpr long kArchPrctl = 158, kRequestPermission = 0x1023, kTileData = 18;
  return saves(kTiles) && !syscall(kArchPrctl, kRequestPermission, kTileData);
#else
  return false;
#endif
}

inline bool has_amxbf16() { return reports(7, 0, edx, 22) && may_use_tiles(); }
inline bool has_amxint8() { return reports(7, 0, edx, 25) && may_use_tiles(); }

}  // namespace graphopt::cpu
#endif
