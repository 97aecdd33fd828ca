// AMX's eight tile registers, each of 16 rows of 16 words. A stride is counted in words.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

// onnxruntime may have left a configuration of its own.
GRAPHOPT_INLINE void configure_tiles() {
  struct alignas(64) {
    uint8 palette = 1, reserved[15] = {};
    uint16 row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8 rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } configuration;
  asm volatile("ldtilecfg %0" : : "m"(configuration));
}

GRAPHOPT_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile> GRAPHOPT_INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" : : "i"(Tile)); }

template <int Tile> GRAPHOPT_INLINE void load_tile(const void* data, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(data), "r"(stride * 4), "i"(Tile) : "memory");
}

template <int Tile> GRAPHOPT_INLINE void store_tile(void* data, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(data), "r"(stride * 4), "i"(Tile) : "memory");
}

// A struct whose `multiply` adds the product of two tiles to a third.
#define GRAPHOPT_TILE_PRODUCT(Name, instruction, Word)                                  \
  struct Name {                                                                         \
    template <int Sums, int Rows, int Vectors> static GRAPHOPT_INLINE void multiply() { \
      asm volatile(#instruction " %%tmm%c2, %%tmm%c1, %%tmm%c0"                         \
                   : : "i"(Sums), "i"(Rows), "i"(Vectors));                             \
    }                                                                                   \
  }

}  // namespace
}  // namespace graphopt
