// Bytes, with VNNI. The instruction's unsigned operand is the right one.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void vpdpbusd(Ints& sums, Ints left, Ints right) {
  asm volatile(GRAPHOPT_VNNI "vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(left), "v"(right));
}

}  // namespace
}  // namespace graphopt
