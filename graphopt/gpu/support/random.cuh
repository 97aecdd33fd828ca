// Random draws for a thread's vector, and the launch that numbers a run.
#pragma once

#include "vector.cuh"

#include "philox.h"

namespace graphopt {

// Out of line, or each lane would have its own copy of the rounds.
static __device__ __noinline__ float unaligned_uniform(uint64 key, uint64 run, uint64 mask,
                                                       int64 place, int64 element) {
  return uniform(key, run, mask, place, element);
}

// Of the elements from `first` on.
template <int N>
GRAPHOPT_INLINE Vec<float, N> uniform_lanes(uint64 key, uint64 run, uint64 mask, int64 place,
                                            int64 first) {
  if constexpr (N % 4 == 0) {
    if (first % 4 == 0) {
      const uint64 counter = counter_of(place, first);
      PhiloxBlock blocks[N / 4];
      EACH_LANE(N / 4) blocks[lane] = philox(key, (counter + lane) & mask, run);
      return LANEWISE(float, N, fraction_of(blocks[lane / 4].words[lane % 4]));
    }
  }
  return LANEWISE(float, N, unaligned_uniform(key, run, mask, place, first + lane));
}

// A replayed CUDA graph runs no host code, so the device counts the runs. The other launches read
// this run's copy, which a run on another stream cannot change.
GRAPHOPT_INLINE void begin_draws(uint64* draws, uint64* runs, uint64 key, uint64 mask) {
  draws[0] = key;
  draws[1] = runs ? atomicAdd(runs, uint64(1)) : 0;
  draws[2] = mask;
}

}  // namespace graphopt
