// Floats, in NEON.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void fmla(Floats& sums, Floats left, Floats right) {
  sums = multiply_add(left, right, sums);
}

}  // namespace
}  // namespace graphopt
