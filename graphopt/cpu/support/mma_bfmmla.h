// Pairs of bfloat16, with ARM's matrix products.
#pragma once

#include "mmla.h"

namespace graphopt {
namespace {

struct BFloatSquares {
  static GRAPHOPT_INLINE void multiply(Floats& sums, Ints rows, Ints columns) {
    asm(".arch_extension bf16\n bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
  }
};
using bfmmla = Mmla<BFloatSquares>;

}  // namespace
}  // namespace graphopt
