// Philox4x32-10, of Salmon, Moraes, Dror and Shaw: "Parallel random numbers: as easy as 1, 2, 3".
// A block of four words serves four neighbouring elements. Its counter is the operator's place and
// the block's number in the low half, and the run's number in the high half.
#pragma once

#include "scalar.h"

namespace graphopt {

constexpr int kPhiloxRounds = 10, kPlaceShift = 48;
constexpr uint32 kPhiloxMultiplier0 = 0xd2511f53, kPhiloxMultiplier1 = 0xcd9e8d57;
constexpr uint32 kPhiloxKeyStep0 = 0x9e3779b9, kPhiloxKeyStep1 = 0xbb67ae85;

struct PhiloxBlock {
  uint32 words[4];
};

GRAPHOPT_INLINE PhiloxBlock philox(uint64 key, uint64 low, uint64 high) {
  uint32 a = low, b = low >> 32, c = high, d = high >> 32, key0 = key, key1 = key >> 32;
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64 first = uint64(a) * kPhiloxMultiplier0, second = uint64(c) * kPhiloxMultiplier1;
    a = uint32(second >> 32) ^ b ^ key0;
    b = uint32(second);
    c = uint32(first >> 32) ^ d ^ key1;
    d = uint32(first);
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return {{a, b, c, d}};
}

// The low half of an element's counter, before the mask. A lane that is not real may be negative.
GRAPHOPT_INLINE uint64 counter_of(int64 place, int64 element) {
  return (uint64(place) << kPlaceShift) + uint64(element >> 2);
}

// In [0, 1), from as many bits as a float holds.
GRAPHOPT_INLINE float fraction_of(uint32 word) { return float(int32(word >> 8)) * 0x1p-24f; }

// The mask is all ones, unless a check has asked for draws that repeat.
GRAPHOPT_INLINE float uniform(uint64 key, uint64 run, uint64 mask, int64 place, int64 element) {
  const PhiloxBlock block = philox(key, counter_of(place, element) & mask, run);
  const uint32 even = element & 2 ? block.words[2] : block.words[0];
  const uint32 odd = element & 2 ? block.words[3] : block.words[1];
  return fraction_of(element & 1 ? odd : even);
}

}  // namespace graphopt
