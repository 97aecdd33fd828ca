// Intel's tiles. Four hold a block's sums, two its rows and two its vectors.
#pragma once

#include <amx_tiles.h>

namespace graphopt {
namespace {

template <class Product> class Amx {
 public:
  Amx() { configure_tiles(); }
  ~Amx() { release_tiles(); }

  template <class Sum> void operator()(Vec<Sum>* sums, const BlockOperands& block) const {
    zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
    const Index lower = block.rows - kSide;
    for (Index step = 0; step < block.steps; step += kSide) {
      const Rows upper_rows = whole(block.row(0) + step, block.row_stride, block.rows);
      load_tile<4>(upper_rows.data, upper_rows.stride);
      load_tile<6>(block.vector(0, step), block.step_stride);
      Product::template multiply<0, 4, 6>();
      load_tile<7>(block.vector(1, step), block.step_stride);
      Product::template multiply<1, 4, 7>();
      if (lower <= 0) continue;
      const Rows lower_rows = whole(block.row(kSide) + step, block.row_stride, lower);
      load_tile<5>(lower_rows.data, lower_rows.stride);
      Product::template multiply<2, 5, 6>();
      Product::template multiply<3, 5, 7>();
    }
    store_tile<0>(sums, 2 * kLanes);
    store_tile<1>(sums + 1, 2 * kLanes);
    store_tile<2>(sums + 2 * kSide, 2 * kLanes);
    store_tile<3>(sums + 2 * kSide + 1, 2 * kLanes);
  }

 private:
  static constexpr int kSide = 16;
  struct Rows {
    const int32* data;
    Index stride;
  };

  // A tile always loads 16 rows, so the last few of a matrix are copied first.
  GRAPHOPT_INLINE Rows whole(const int32* data, Index stride, Index count) const {
    if (count >= kSide) return {data, stride};
    for (Index row = 0; row < count; ++row) store_lanes(spare_[row], load_lanes(data + row * stride));
    return {spare_[0], kSide};
  }

  alignas(64) mutable int32 spare_[kSide][kSide] = {};
};

}  // namespace
}  // namespace graphopt
