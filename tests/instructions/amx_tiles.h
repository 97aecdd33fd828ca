// AMX's tiles in memory, after the pseudocode in Intel's manual.
#pragma once

#include "counter.h"

namespace graphopt {
namespace {

thread_local int32 tiles[8][16][16];
thread_local bool is_configured;

inline void configure_tiles() { is_configured = true; }
inline void release_tiles() { is_configured = false; }

template <int Tile> auto tile() {
  if (!is_configured) __builtin_trap();
  return tiles[Tile];
}

template <int Tile> void zero_tile() { __builtin_memset(tile<Tile>(), 0, sizeof tiles[0]); }

template <int Tile> void load_tile(const void* data, Index stride) {
  for (int row = 0; row < 16; ++row)
    __builtin_memcpy(tile<Tile>()[row], static_cast<const int32*>(data) + row * stride, 64);
}

template <int Tile> void store_tile(void* data, Index stride) {
  for (int row = 0; row < 16; ++row)
    __builtin_memcpy(static_cast<int32*>(data) + row * stride, tile<Tile>()[row], 64);
}

template <class Word> struct TileProduct {
  template <int Sums, int Rows, int Vectors> static __attribute__((noinline)) void multiply() {
    count_call();
    const auto sums = tile<Sums>(), rows = tile<Rows>(), vectors = tile<Vectors>();
    for (int m = 0; m < 16; ++m)
      for (int n = 0; n < 16; ++n) {
        typename Word::Sum sum;
        __builtin_memcpy(&sum, &sums[m][n], 4);
        for (int k = 0; k < 16; ++k) sum += Word::product(rows[m][k], vectors[k][n]);
        __builtin_memcpy(&sums[m][n], &sum, 4);
      }
  }
};

#define GRAPHOPT_TILE_PRODUCT(Name, instruction, Word) using Name = TileProduct<Word>

}  // namespace
}  // namespace graphopt
