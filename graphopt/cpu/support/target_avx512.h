// AVX-512, as every server since Skylake has it.
#pragma once

#define GRAPHOPT_WIDTH 16
#define GRAPHOPT_VNNI ""
#include "avx.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE Ints lane_numbers() {
  return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

GRAPHOPT_INLINE bool any(Ints mask) { return any_bit(mask); }

// Memory is not touched where the mask is clear.
GRAPHOPT_INLINE Floats load_masked(const float* data, Ints mask) {
  Floats x;
  asm volatile("vpmovd2m %2, %%k1; vmovups (%1), %0%{%%k1%}%{z%}"
               : "=v"(x) : "r"(data), "v"(mask) : "k1", "memory");
  return x;
}

}  // namespace
}  // namespace graphopt
