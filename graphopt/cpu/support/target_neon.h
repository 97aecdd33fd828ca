// NEON, as every 64-bit ARM core has it: with fused multiply-add and conversions of float16.
#pragma once

#define GRAPHOPT_WIDTH 4
// Inlined, the four registers of a vector go through the longer functions side by side.
#define GRAPHOPT_BULKY GRAPHOPT_INLINE
#include "registers.h"

namespace graphopt {
namespace {

constexpr bool kHasMaskedLoad = false;
Floats load_masked(const float* data, Ints mask);

GRAPHOPT_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3}; }
GRAPHOPT_INLINE Ints opaque(Ints mask) { return mask; }
GRAPHOPT_INLINE bool any(Ints mask) { return any_bit(mask); }

// Not fmax and fmin, which would order the two zeros and so differ from x86.
GRAPHOPT_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
GRAPHOPT_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }

// With its own fma, clang can multiply by one lane of a register, and need not spread it first.
GRAPHOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#else
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#endif
}

GRAPHOPT_INLINE Longs multiply_low_halves(Longs a, Longs b) {
  return (a & 0xffffffff) * (b & 0xffffffff);
}

GRAPHOPT_INLINE Floats square_root(Floats x) {
  asm("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
  return x;
}

GRAPHOPT_INLINE Floats from_halves(Shorts halves) {
  Floats x;
  asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(halves));
  return x;
}

GRAPHOPT_INLINE Shorts to_halves(Floats x) {
  Shorts halves;
  asm("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(x));
  return halves;
}

}  // namespace
}  // namespace graphopt
