// Any CPU, by the compiler's vector extensions alone.
#pragma once

#define GRAPHOPT_WIDTH 4
// With four registers to a vector, inlining the longer functions would triple the compile time.
#define GRAPHOPT_BULKY __attribute__((noinline))
#include "registers.h"

namespace graphopt {
namespace {

constexpr bool kHasMaskedLoad = false;
Floats load_masked(const float* data, Ints mask);

GRAPHOPT_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3}; }
GRAPHOPT_INLINE Ints opaque(Ints mask) { return mask; }
GRAPHOPT_INLINE bool any(Ints mask) { return any_bit(mask); }
GRAPHOPT_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
GRAPHOPT_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }
GRAPHOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

GRAPHOPT_INLINE Longs multiply_low_halves(Longs a, Longs b) {
#ifdef __x86_64__
  asm("pmuludq %1, %0" : "+x"(a) : "x"(b));  // GCC would make three multiplications of it
  return a;
#else
  return (a & 0xffffffff) * (b & 0xffffffff);
#endif
}

GRAPHOPT_INLINE Floats square_root(Floats x) {
  for (int i = 0; i < kWidth; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

GRAPHOPT_BULKY Floats from_halves(Shorts halves) {
  const Uints bits = __builtin_convertvector(halves, Uints), magnitude = bits & 0x7fff;
  const Uints normal = (magnitude << 13) + (112 << 23);
  const Uints subnormal = Uints(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Uints wide = magnitude < 0x400    ? subnormal
                     : magnitude < 0x7c00 ? normal
                                          : normal | 255 << 23;
  return Floats(wide | (bits & 0x8000) << 16);
}

GRAPHOPT_BULKY Shorts to_halves(Floats x) {
  const Uints bits = Uints(x) & 0x7fffffff;
  const Uints normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Uints subnormal = Uints(Floats(bits) + 0.5f) - 0x3f000000;  // the sum's last bit is 2^-24
  const Uints special = bits > 0x7f800000 ? Uints{} + 0x7e00 : Uints{} + 0x7c00;
  const Uints narrow = bits < 113 << 23 ? subnormal : bits < 143 << 23 ? normal : special;
  return __builtin_convertvector(narrow | (Uints(x) >> 16 & 0x8000), Shorts);
}

}  // namespace
}  // namespace graphopt
