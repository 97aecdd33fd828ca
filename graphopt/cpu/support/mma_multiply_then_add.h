// Floats, on a CPU without a fused multiply-add.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void multiply_then_add(Floats& sums, Floats left, Floats right) {
  sums += left * right;
}

}  // namespace
}  // namespace graphopt
