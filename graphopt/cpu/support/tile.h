// Transposing a tile that lies in the first-level cache.
#pragma once

#include "simd.h"

namespace graphopt {
namespace {

using Quad = int32 __attribute__((vector_size(16)));

// Lanes 0 to 3 are those of `a`, and 4 to 7 those of `b`.
template <int... Lanes> GRAPHOPT_INLINE Quad pick(Quad a, Quad b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes...);
#else
  return __builtin_shuffle(a, b, Quad{Lanes...});
#endif
}

template <class T> GRAPHOPT_INLINE void turn_block(const T* from, int down, T* to, int across) {
  Quad a, b, c, d;
  load_part(a, from), load_part(b, from + down);
  load_part(c, from + 2 * down), load_part(d, from + 3 * down);
  const Quad ab_low = pick<0, 4, 1, 5>(a, b), ab_high = pick<2, 6, 3, 7>(a, b);
  const Quad cd_low = pick<0, 4, 1, 5>(c, d), cd_high = pick<2, 6, 3, 7>(c, d);
  store_part(to, pick<0, 1, 4, 5>(ab_low, cd_low));
  store_part(to + across, pick<2, 3, 6, 7>(ab_low, cd_low));
  store_part(to + 2 * across, pick<0, 1, 4, 5>(ab_high, cd_high));
  store_part(to + 3 * across, pick<2, 3, 6, 7>(ab_high, cd_high));
}

// Transposes the first rows and columns. Kernels read whole vectors of the result, so the last
// one of each line is cleared first.
template <int Rows, int Columns, class T>
__attribute__((noinline)) void turn(const T* from, T* to, Index rows, Index columns) {
  for (Index column = 0; rows % kLanes && column < columns; ++column)
    store_lanes(to + column * Rows + rows / kLanes * kLanes, Vec<T>(T{}));
  Index row = 0;
  for (; sizeof(T) == 4 && row + 4 <= rows; row += 4)
    for (Index column = 0; column < columns; column += 4)
      turn_block(from + row * Columns + column, Columns, to + column * Rows + row, Rows);
  for (; row < rows; ++row)
    for (Index column = 0; column < columns; ++column)
      to[column * Rows + row] = from[row * Columns + column];
}

}  // namespace
}  // namespace graphopt
