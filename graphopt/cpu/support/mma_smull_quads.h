// Bytes, on an ARM core without dot products.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void smull_quads(Ints& sums, Ints left, Ints right) {
  Ints low, high;
  asm("smull %1.8h, %3.8b, %4.8b\n smull2 %2.8h, %3.16b, %4.16b\n"
      "addp %1.8h, %1.8h, %2.8h\n sadalp %0.4s, %1.8h"
      : "+w"(sums), "=&w"(low), "=&w"(high) : "w"(left), "w"(right));
}

}  // namespace
}  // namespace graphopt
