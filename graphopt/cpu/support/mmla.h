// ARM's products of 2 x 2 matrices. Each operand is two steps of two rows, or of two columns.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

template <class Product> struct Mmla {
  static constexpr int kRows = 4;

  template <class Sum> void operator()(Vec<Sum>* sums, const BlockOperands& block) const {
    using Register = decltype(sums->part[0] + 0);
    Register squares[kRows / 2][2 * kParts] = {};
    const int32* rows[kRows];
    for (int row = 0; row < kRows; ++row) rows[row] = block.row(minimum<Index>(row, block.rows - 1));
    for (Index step = 0; step < block.steps; step += 2) {
      const Ints upper = two_rows(rows, step), lower = two_rows(rows + 2, step);
      const Words now = load_lanes(block.vector(0, step)), next = load_lanes(block.vector(0, step + 1));
      EACH_PART(
          const Ints near = __builtin_shufflevector(now.part[p], next.part[p], 0, 4, 1, 5);
          const Ints far = __builtin_shufflevector(now.part[p], next.part[p], 2, 6, 3, 7);
          Product::multiply(squares[0][2 * p], upper, near);
          Product::multiply(squares[0][2 * p + 1], upper, far);
          Product::multiply(squares[1][2 * p], lower, near);
          Product::multiply(squares[1][2 * p + 1], lower, far))
    }
#pragma GCC unroll 2
    for (int pair = 0; pair < kRows / 2; ++pair) {
      EACH_PART(
          const Register near = squares[pair][2 * p], far = squares[pair][2 * p + 1];
          sums[2 * pair].part[p] = __builtin_shufflevector(near, far, 0, 1, 4, 5);
          sums[2 * pair + 1].part[p] = __builtin_shufflevector(near, far, 2, 3, 6, 7))
    }
  }

  static GRAPHOPT_INLINE Ints two_rows(const int32* const* rows, Index step) {
    uint64 first, second;
    __builtin_memcpy(&first, rows[0] + step, sizeof first);
    __builtin_memcpy(&second, rows[1] + step, sizeof second);
    return Ints(Longs{first, second});
  }
};

}  // namespace
}  // namespace graphopt
