// Philox on registers. Each holds whole blocks, so its lanes are neighbouring elements' draws.
#pragma once

#include "philox.h"
#include "simd.h"

namespace graphopt {
namespace {
namespace simd {

GRAPHOPT_INLINE Longs in_each_block(uint64 low, uint64 high) {
  const Longs is_high = Longs((lane_numbers() & 2) != 0);
  return (low & ~is_high) | (high & is_high);
}

GRAPHOPT_INLINE Uints reverse_blocks(Uints x) {
#ifdef __clang__
  return Uints(swap_within<3>(Floats(x)));
#else
  return __builtin_shuffle(x, lane_numbers() ^ 3);
#endif
}

GRAPHOPT_BULKY Floats philox_fractions(uint64 key, Longs counters) {
  const Longs multipliers = in_each_block(kPhiloxMultiplier0, kPhiloxMultiplier1);
  const Uints steps = Uints(in_each_block(kPhiloxKeyStep0, kPhiloxKeyStep1));
  Uints keys = Uints(in_each_block(uint32(key), key >> 32)), words = Uints(counters);
#pragma GCC unroll 10
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const Uints products = Uints(multiply_low_halves(Longs(words), multipliers));
    words = reverse_blocks(products) ^ Uints(Longs(words) >> 32) ^ keys;
    keys += steps;
  }
  return __builtin_convertvector(Ints(words >> 8), Floats) * 0x1p-24f;
}

// The draws of the blocks that follow one another from the counter `first`.
GRAPHOPT_INLINE Floats consecutive_blocks(uint64 key, uint64 run, uint64 mask, uint64 first) {
  const Longs numbers = Longs(lane_numbers() >> 2) & in_each_block(~0u, 0);
  const Longs counters = (numbers + first) & in_each_block(mask, 0);
  return philox_fractions(key, counters | in_each_block(0, run));
}

}  // namespace simd

// Of the elements from `first` on.
template <int>
GRAPHOPT_INLINE Real uniform_lanes(uint64 key, uint64 run, uint64 mask, Index place, Index first) {
  const uint64 counter = counter_of(place, first);
  Real aligned;
  EACH_PART(aligned.part[p] = simd::consecutive_blocks(key, run, mask, counter + p * kWidth / 4))
  if (first % 4 == 0) return aligned;
  float draws[kLanes + kWidth];
  store_lanes(draws, aligned);
  store_part(draws + kLanes, simd::consecutive_blocks(key, run, mask, counter + kLanes / 4));
  return load_lanes(draws + (first & 3));
}

// Of any elements, as behind a Transpose. Each takes a block of its own.
__attribute__((noinline, unused)) Real uniform_scattered(uint64 key, uint64 run, uint64 mask,
                                                         Index place, const Vec<Index>& elements) {
  constexpr int kBlocks = kWidth / 4;
  float draws[4 * kLanes];
#pragma GCC unroll 4
  for (int lane = 0; lane < kLanes; lane += kBlocks) {
    Longs counters = simd::in_each_block(0, run);
#pragma GCC unroll 4
    for (int block = 0; block < kBlocks; ++block)
      counters[2 * block] = counter_of(place, elements[lane + block]) & mask;
    store_part(draws + 4 * lane, simd::philox_fractions(key, counters));
  }
  return LANEWISE(float, draws[4 * lane + (elements[lane] & 3)]);
}

}  // namespace
}  // namespace graphopt
