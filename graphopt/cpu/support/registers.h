// The types of one machine register. A target's header defines GRAPHOPT_WIDTH, includes this, and
// adds the few operations that vector extensions do not offer. Those are assembly, because
// <immintrin.h> takes longer to compile than a kernel does.
#pragma once

#include "scalar.h"

namespace graphopt {

static GRAPHOPT_INLINE uint32 multiply_high(uint32 a, uint32 b) { return uint64(a) * b >> 32; }

static GRAPHOPT_INLINE uint64 multiply_high(uint64 a, uint64 b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

// Each target has its own copy of all that follows; the linker must never mix them.
namespace {

constexpr int kWidth = GRAPHOPT_WIDTH;

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32 __attribute__((vector_size(4 * kWidth)));
using Uints = uint32 __attribute__((vector_size(4 * kWidth)));
using Longs = uint64 __attribute__((vector_size(4 * kWidth)));
using Shorts = uint16 __attribute__((vector_size(2 * kWidth)));

GRAPHOPT_INLINE Floats splat(float x) { return x - Floats{}; }

GRAPHOPT_INLINE bool any_bit(Ints mask) {
  uint64 bits = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kWidth / 2; ++i) bits |= Longs(mask)[i];
  return bits != 0;
}

}  // namespace
}  // namespace graphopt
