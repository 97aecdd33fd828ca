// The matrix instructions, a vector at a time.
#pragma once

#include "pairs.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void mma_floats(Real& sums, float number, const Real& vector) {
  const Floats spread = splat(number);
  EACH_PART(add_product(sums.part[p], spread, vector.part[p]))
}

GRAPHOPT_INLINE void mma_floats(Real& sums, const Real& numbers, const Real& vector) {
  EACH_PART(add_product(sums.part[p], vector.part[p], numbers.part[p]))
}

// A template, since not every target has the instruction.
template <class T> GRAPHOPT_INLINE void mma_pairs(Vec<T>& sums, T pair, const Vec<T>& vector) {
  const Ints spread = Ints{} + pair;
  EACH_PART(add_pair_products(sums.part[p], spread, vector.part[p]))
}

// Only a tile makes use of the condition.
GRAPHOPT_INLINE float zero_unless(float term, bool) { return term; }

// Only a schedule that skips rows makes use of this one.
GRAPHOPT_INLINE float unread_unless(float value, bool) { return value; }

template <int Count, class T>
GRAPHOPT_INLINE void join(Vec<T>* totals, const Vec<T>* sums, bool is_first) {
  if (is_first) {
#pragma GCC unroll 32
    for (int i = 0; i < Count; ++i) { EACH_PART(totals[i].part[p] = sums[i].part[p]) }
  } else {
#pragma GCC unroll 32
    for (int i = 0; i < Count; ++i) { EACH_PART(totals[i].part[p] += sums[i].part[p]) }
  }
}

// Into the second-level cache. The address need not be that of anything.
template <class T> GRAPHOPT_INLINE void prefetch(const T* data, Index offset) {
  const uint64 address = reinterpret_cast<uint64>(data) + offset * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace
}  // namespace graphopt
