// What the CPU in hand can run, as the system tells it.
#pragma once
#ifdef __aarch64__

#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace graphopt::cpu {

// Old headers have no names for Linux's two words of capabilities, or for their bits.
enum Capabilities { kFirst = 16, kSecond = 26 };

inline bool reports(Capabilities word, int bit, const char* apple_name) {
#ifdef __APPLE__
  int answer = 0;
  size_t size = sizeof answer;
  return !sysctlbyname(apple_name, &answer, &size, nullptr, 0) && answer;
#else
  return getauxval(word) >> bit & 1;
#endif
}

inline bool has_asimddp() { return reports(kFirst, 20, "hw.optional.arm.FEAT_DotProd"); }
inline bool has_bf16() { return reports(kSecond, 14, "hw.optional.arm.FEAT_BF16"); }
inline bool has_i8mm() { return reports(kSecond, 13, "hw.optional.arm.FEAT_I8MM"); }
inline bool has_sme() { return reports(kSecond, 23, "hw.optional.arm.FEAT_SME"); }

}  // namespace graphopt::cpu
#endif
