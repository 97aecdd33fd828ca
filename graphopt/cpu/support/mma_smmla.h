// Bytes, with ARM's matrix products.
#pragma once

#include "mmla.h"

namespace graphopt {
namespace {

struct ByteSquares {
  static GRAPHOPT_INLINE void multiply(Ints& sums, Ints rows, Ints columns) {
    asm(".arch_extension i8mm\n smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
  }
};
using smmla = Mmla<ByteSquares>;

}  // namespace
}  // namespace graphopt
