// Pairs of 16-bit integers, without VNNI.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

GRAPHOPT_INLINE void vpmaddwd(Ints& sums, Ints left, Ints right) {
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(sums), "=&v"(products) : "v"(left), "v"(right));
}

}  // namespace
}  // namespace graphopt
