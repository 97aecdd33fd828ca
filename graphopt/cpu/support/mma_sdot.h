// Bytes, with ARM's dot products.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void sdot(Ints& sums, Ints left, Ints right) {
  asm(".arch_extension dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(left), "w"(right));
}

}  // namespace
}  // namespace graphopt
