// The words of 32 bits that matrix instructions multiply: how each is made, and its scalar model.
#pragma once

#include "simd.h"

namespace graphopt {
namespace {

using Words = Vec<int32>;
using Halves = uint16 __attribute__((vector_size(4 * kWidth)));

// Adding this leaves a small number rounded, in the last bits of the float.
constexpr float kRounder = 0x1.8p23f;

GRAPHOPT_INLINE Uints rounded_bits(Floats x) { return Uints(x + kRounder); }

GRAPHOPT_INLINE Ints pair_of(Floats low, Floats high) {
  return Ints((rounded_bits(low) & 0xffff) | rounded_bits(high) << 16);
}

GRAPHOPT_INLINE Ints quad_of(Floats a, Floats b, Floats c, Floats d) {
  const Uints even = Uints(pair_of(a, c)) & 0x00ff00ff, odd = Uints(pair_of(b, d)) & 0x00ff00ff;
  return Ints(even | odd << 8);
}

// The numbers under a mask, less their zero point.
GRAPHOPT_INLINE Ints field_of(Ints word, Index shift, int32 mask, Ints zero) {
  return Ints(Halves(Uints(word) >> int32(shift) & uint32(mask)) - Halves(zero));
}

// The nearest bfloat16, in the high half. Rounding must not carry a NaN over into the sign.
GRAPHOPT_INLINE Uints bfloat_bits(Floats x) {
  return (x == x ? Uints(x) + 0x8000 : Uints{} + 0x7fc00000) & 0xffff0000;
}

GRAPHOPT_INLINE Floats bfloat_rest(Floats x) { return x - Floats(bfloat_bits(x)); }

GRAPHOPT_INLINE Ints bfloat_pair(Floats low, Floats high) {
  return Ints(bfloat_bits(low) >> 16 | bfloat_bits(high));
}

GRAPHOPT_BY_PART(Words, pair_of(const Real& a, const Real& b), pair_of(a.part[p], b.part[p]))
GRAPHOPT_BY_PART(Words, quad_of(const Real& a, const Real& b, const Real& c, const Real& d),
                 quad_of(a.part[p], b.part[p], c.part[p], d.part[p]))
GRAPHOPT_BY_PART(Words, field_of(const Words& word, Index shift, int32 mask, const Words& zero),
                 field_of(word.part[p], shift, mask, zero.part[p]))
GRAPHOPT_BY_PART(Words, operator^(const Words& a, const Words& b), a.part[p] ^ b.part[p])
GRAPHOPT_BY_PART(Real, bfloat_rest(const Real& x), bfloat_rest(x.part[p]))
GRAPHOPT_BY_PART(Words, bfloat_pair(const Real& a, const Real& b), bfloat_pair(a.part[p], b.part[p]))

GRAPHOPT_INLINE int32 pair_of(float low, float high) { return pair_of(splat(low), splat(high))[0]; }
GRAPHOPT_INLINE int32 quad_of(float a, float b, float c, float d) {
  return quad_of(splat(a), splat(b), splat(c), splat(d))[0];
}
GRAPHOPT_INLINE int32 field_of(int32 word, Index shift, int32 mask, int32 zero) {
  return field_of(Ints{word}, shift, mask, Ints{zero})[0];
}
GRAPHOPT_INLINE float bfloat_rest(float x) { return bfloat_rest(splat(x))[0]; }
GRAPHOPT_INLINE int32 bfloat_pair(float low, float high) {
  return bfloat_pair(splat(low), splat(high))[0];
}

GRAPHOPT_INLINE int32 pair_product(int32 a, int32 b) {
  return integer_add(int16(a) * int16(b), (a >> 16) * (b >> 16));
}

GRAPHOPT_INLINE int32 quad_product(int32 a, int32 b) {
  int32 sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += int8(a >> shift) * int8(b >> shift);
  return sum;
}

// The instructions take a subnormal number for zero, and give zero for one.
GRAPHOPT_INLINE float flushed(float x) { return abs(x) < 0x1p-126f ? 0 : x; }

GRAPHOPT_INLINE float bfloat_product(int32 a, int32 b) {
  const auto high = [](uint32 word) { return flushed(Floats(Uints{word & 0xffff0000})[0]); };
  return flushed(high(uint32(a) << 16) * high(uint32(b) << 16)) + flushed(high(a) * high(b));
}

// What a model and a trial need of each: `left` and `right` make a word of any random bits.
struct PairWord {
  using Sum = int32;
  static Sum product(int32 a, int32 b) { return pair_product(a, b); }
  static int32 left(uint32 bits) { return bits; }
  static int32 right(uint32 bits) { return field_of(bits, 0, 0x00ff00ff, 0x00800080); }
};

struct QuadWord {
  using Sum = int32;
  static Sum product(int32 a, int32 b) { return quad_product(a, b); }
  static int32 left(uint32 bits) { return bits; }
  static int32 right(uint32 bits) { return bits & 0x7f7f7f7f; }
};

// Whole numbers, whose sums are exact in any order.
struct BFloatWord {
  using Sum = float;
  static Sum product(int32 a, int32 b) { return bfloat_product(a, b); }
  static int32 left(uint32 bits) { return bfloat_pair(float(int8(bits >> 8)), float(int8(bits >> 24))); }
  static int32 right(uint32 bits) { return left(bits); }
};

}  // namespace
}  // namespace graphopt
