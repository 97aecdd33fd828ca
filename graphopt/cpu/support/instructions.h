// One machine register of floats, and the few operations that vector extensions do not offer.
// They are assembly because <immintrin.h> takes longer to compile than a kernel does.
#pragma once

#include "scalar.h"

namespace graphopt {

static GRAPHOPT_INLINE uint32 multiply_high(uint32 a, uint32 b) { return uint64(a) * b >> 32; }

static GRAPHOPT_INLINE uint64 multiply_high(uint64 a, uint64 b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

// Each instruction set has its own copy of all that follows; the linker must never mix them.
namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

// With four registers to a vector, inlining the longer functions would triple the compile time.
#ifdef __AVX2__
#define GRAPHOPT_BULKY GRAPHOPT_INLINE
#else
#define GRAPHOPT_BULKY __attribute__((noinline))
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32 __attribute__((vector_size(4 * kWidth)));
using Uints = uint32 __attribute__((vector_size(4 * kWidth)));
using Shorts = uint16 __attribute__((vector_size(2 * kWidth)));

GRAPHOPT_INLINE Floats splat(float x) { return x - Floats{}; }

GRAPHOPT_INLINE Ints lane_numbers() {
#if defined(__AVX512F__)
  return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif defined(__AVX2__)
  return Ints{0, 1, 2, 3, 4, 5, 6, 7};
#else
  return Ints{0, 1, 2, 3};
#endif
}

// Hides where a mask came from: GCC would turn an `and` with it into a slower blend.
GRAPHOPT_INLINE Ints opaque(Ints mask) {
#ifdef __AVX2__
  asm("" : "+v"(mask));
#endif
  return mask;
}

GRAPHOPT_INLINE bool any(Ints mask) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  int bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
  using Pairs = uint64 __attribute__((vector_size(4 * kWidth)));
  uint64 bits = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kWidth / 2; ++i) bits |= Pairs(mask)[i];
#endif
  return bits != 0;
}

#ifdef __AVX2__

constexpr bool kHasMaskedLoad = true;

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

GRAPHOPT_INLINE Floats square_root(Floats x) {
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  return x;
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

#else

constexpr bool kHasMaskedLoad = false;

GRAPHOPT_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
GRAPHOPT_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }
GRAPHOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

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

#endif

GRAPHOPT_INLINE Floats at_least(Floats x, float limit) { return at_least(x, splat(limit)); }
GRAPHOPT_INLINE Floats at_most(Floats x, float limit) { return at_most(x, splat(limit)); }

// Memory is not touched where the mask is clear.
GRAPHOPT_INLINE Floats load_masked(const float* data, Ints mask) {
  Floats x = {};
#if defined(__AVX512F__)
  asm volatile("vpmovd2m %2, %%k1; vmovups (%1), %0%{%%k1%}%{z%}"
               : "=v"(x) : "r"(data), "v"(mask) : "k1", "memory");
#elif defined(__AVX2__)
  asm volatile("vmaskmovps (%1), %2, %0" : "=x"(x) : "r"(data), "x"(mask) : "memory");
#endif
  return x;
}

}  // namespace

static GRAPHOPT_INLINE float widen(Half x) { return from_halves(Shorts{x.bits})[0]; }
static GRAPHOPT_INLINE Half to_half(float x) { return {to_halves(Floats{x})[0]}; }

}  // namespace graphopt
