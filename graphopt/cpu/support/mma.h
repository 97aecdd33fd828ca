// How a tile uses a matrix instruction. Each has a header of its own, mma_NAME.h.
#pragma once

#include "words.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE Ints splat(int32 word) { return Ints{} + word; }

// One that works on registers adds the products of their lanes to the sums. A register that
// lies beyond the first `Lanes` is left out.
template <auto Instruction, int Lanes = kLanes, class Sum, class T>
GRAPHOPT_INLINE void mma(Vec<Sum>& sums, T number, const Vec<T>& vector) {
  const auto spread = splat(number);
  EACH_PART(if (p * kWidth < Lanes) Instruction(sums.part[p], spread, vector.part[p]))
}

template <auto Instruction, int Lanes = kLanes>
GRAPHOPT_INLINE void mma(Real& sums, const Real& numbers, const Real& vector) {
  EACH_PART(if (p * kWidth < Lanes) Instruction(sums.part[p], vector.part[p], numbers.part[p]))
}

// One that works on a block reads its words from memory, and sets the sums of its first `rows`.
struct BlockOperands {
  const int32* left;
  Index row_stride, rows;
  const int32* right;
  Index vector_stride, step_stride, steps;

  GRAPHOPT_INLINE const int32* row(Index number) const { return left + number * row_stride; }
  GRAPHOPT_INLINE const int32* vector(Index number, Index step) const {
    return right + number * vector_stride + step * step_stride;
  }
};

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
