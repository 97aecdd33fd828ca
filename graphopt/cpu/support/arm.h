// What the CPU in hand can run, as the system tells it.
#pragma once
#ifdef __aarch64__

#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace graphopt::arm {

// The matrix unit, which onnxruntime's products use where there is one.
inline bool has_sme() {
#ifdef __APPLE__
  int answer = 0;
  size_t size = sizeof answer;
  return !sysctlbyname("hw.optional.arm.FEAT_SME", &answer, &size, nullptr, 0) && answer;
#else
  constexpr int kSecondCapabilities = 26, kSmeBit = 23;  // old headers have no names for them
  return getauxval(kSecondCapabilities) >> kSmeBit & 1;
#endif
}

}  // namespace graphopt::arm
#endif
