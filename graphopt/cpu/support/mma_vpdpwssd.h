// Pairs of 16-bit integers, with VNNI.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void vpdpwssd(Ints& sums, Ints left, Ints right) {
  asm volatile(GRAPHOPT_VNNI "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
}

}  // namespace
}  // namespace graphopt
