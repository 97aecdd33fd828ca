// Floats, in AVX2 and AVX-512.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

// Volatile, or clang starts on the next step's loads and spills a tile that fills the registers.
GRAPHOPT_INLINE void vfmadd(Floats& sums, Floats left, Floats right) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
}

}  // namespace
}  // namespace graphopt
