// Bytes, without VNNI. Those on the right are below 128, so no 16-bit sum saturates.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void vpmaddubsw(Ints& sums, Ints left, Ints right) {
  const Ints ones = Ints{} + 0x10001;
  Ints products;
  asm volatile("vpmaddubsw %2, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
               : "+v"(sums), "=&v"(products) : "v"(left), "v"(right), "v"(ones));
}

}  // namespace
}  // namespace graphopt
