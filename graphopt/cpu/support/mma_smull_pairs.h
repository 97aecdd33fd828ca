// Pairs of 16-bit integers, in NEON.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void smull_pairs(Ints& sums, Ints left, Ints right) {
  Ints low, high;
  asm("smull %0.4s, %2.4h, %3.4h\n smull2 %1.4s, %2.8h, %3.8h\n addp %0.4s, %0.4s, %1.4s"
      : "=&w"(low), "=&w"(high) : "w"(left), "w"(right));
  sums += low;
}

}  // namespace
}  // namespace graphopt
