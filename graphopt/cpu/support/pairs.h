// Pairs of 16-bit integers, each in an int32: the operands of quantised products.
#pragma once

#include "simd.h"

namespace graphopt {
namespace {

using Pairs = Vec<int32>;
using Halves = uint16 __attribute__((vector_size(4 * kWidth)));

// Adding this leaves a small number rounded, in the last bits of the float.
constexpr float kRounder = 0x1.8p23f;

GRAPHOPT_INLINE Ints pair_of(Floats low, Floats high) {
  return Ints((Uints(low + kRounder) & 0xffff) | Uints(high + kRounder) << 16);
}

GRAPHOPT_INLINE Ints pair_in(Ints word, Index shift, int32 mask, Ints zero) {
  return Ints(Halves(Uints(word) >> int32(shift) & uint32(mask)) - Halves(zero));
}

GRAPHOPT_BY_PART(Pairs, pair_of(const Real& a, const Real& b), pair_of(a.part[p], b.part[p]))
GRAPHOPT_BY_PART(Pairs, pair_in(const Pairs& word, Index shift, int32 mask, const Pairs& zero),
                 pair_in(word.part[p], shift, mask, zero.part[p]))
GRAPHOPT_BY_PART(Pairs, operator^(const Pairs& a, const Pairs& b), a.part[p] ^ b.part[p])

GRAPHOPT_INLINE int32 pair_of(float low, float high) { return pair_of(splat(low), splat(high))[0]; }

GRAPHOPT_INLINE int32 pair_in(int32 word, Index shift, int32 mask, int32 zero) {
  return pair_in(Ints{word}, shift, mask, Ints{zero})[0];
}

GRAPHOPT_INLINE int32 pair_product(int32 a, int32 b) {
  return integer_add(int16(a) * int16(b), (a >> 16) * (b >> 16));
}

}  // namespace
}  // namespace graphopt
