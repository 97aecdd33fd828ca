// Pairs of bfloat16, in AVX-512.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void vdpbf16ps(Floats& sums, Ints left, Ints right) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
}

}  // namespace
}  // namespace graphopt
