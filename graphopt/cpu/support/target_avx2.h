// AVX2, with fused multiply-add and conversions of float16.
#pragma once

#define GRAPHOPT_WIDTH 8
#define GRAPHOPT_VNNI "%{vex%} "  // the encoding that needs no AVX-512
#include "avx.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7}; }

GRAPHOPT_INLINE bool any(Ints mask) {
  int bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
  return bits != 0;
}

// Memory is not touched where the mask is clear.
GRAPHOPT_INLINE Floats load_masked(const float* data, Ints mask) {
  Floats x;
  asm volatile("vmaskmovps (%1), %2, %0" : "=x"(x) : "r"(data), "x"(mask) : "memory");
  return x;
}

}  // namespace
}  // namespace graphopt
