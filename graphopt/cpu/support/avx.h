// What AVX2 and AVX-512 spell alike.
#pragma once

#define GRAPHOPT_BULKY GRAPHOPT_INLINE
#include "registers.h"

namespace graphopt {
namespace {

constexpr bool kHasMaskedLoad = true;

// Hides where a mask came from: GCC would turn an `and` with it into a slower blend.
GRAPHOPT_INLINE Ints opaque(Ints mask) {
  asm("" : "+v"(mask));
  return mask;
}

// clang neither moves assembly out of a branch nor folds a load into it, and needs none for these.
#if defined(__clang__) && __has_builtin(__builtin_elementwise_fma)

using HalfFloats = _Float16 __attribute__((vector_size(2 * kWidth)));

GRAPHOPT_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
GRAPHOPT_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }

GRAPHOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return __builtin_elementwise_fma(a, b, c);
}

GRAPHOPT_INLINE Floats from_halves(Shorts halves) {
  return __builtin_convertvector(HalfFloats(halves), Floats);
}

GRAPHOPT_INLINE Shorts to_halves(Floats x) {
  return Shorts(__builtin_convertvector(x, HalfFloats));
}

#else

// These two give `x` if either operand is NaN.
GRAPHOPT_INLINE Floats at_least(Floats x, Floats limit) {
  asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(limit));
  return x;
}

GRAPHOPT_INLINE Floats at_most(Floats x, Floats limit) {
  asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(limit));
  return x;
}

GRAPHOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  return a;
}

GRAPHOPT_INLINE Floats from_halves(Shorts halves) {
  Floats x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
  return x;
}

GRAPHOPT_INLINE Shorts to_halves(Floats x) {
  Shorts halves;
  asm("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
  return halves;
}

#endif

GRAPHOPT_INLINE Longs multiply_low_halves(Longs a, Longs b) {
  asm("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

GRAPHOPT_INLINE Floats square_root(Floats x) {
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  return x;
}

}  // namespace
}  // namespace graphopt
