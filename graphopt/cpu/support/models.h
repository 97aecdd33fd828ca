// Scalar models of the matrix instructions, and the trial of an instruction against its model.
#pragma once

#include "mma.h"

namespace graphopt {
namespace {

template <class Word> using SumRegister = decltype(Vec<typename Word::Sum>().part[0] + 0);

template <class Word> void register_model(SumRegister<Word>& sums, Ints left, Ints right) {
  for (int lane = 0; lane < kWidth; ++lane) sums[lane] += Word::product(left[lane], right[lane]);
}

template <class Word, int Rows, int Vectors> struct block_model {
  void operator()(Vec<typename Word::Sum>* sums, const BlockOperands& block) const {
    for (int row = 0; row < block.rows; ++row)
      for (int vector = 0; vector < Vectors; ++vector)
        sums[row * Vectors + vector] = from_lanes<typename Word::Sum>([&](Index lane) {
          typename Word::Sum sum = 0;
          for (Index step = 0; step < block.steps; ++step)
            sum += Word::product(block.row(row)[step], block.vector(vector, step)[lane]);
          return sum;
        });
  }
};

// A register's instruction as a block of one row and one vector.
template <class Word, auto Instruction> struct as_block {
  void operator()(Vec<typename Word::Sum>* sums, const BlockOperands& block) const {
    *sums = Vec<typename Word::Sum>(0);
    for (Index step = 0; step < block.steps; ++step)
      mma<Instruction>(*sums, block.left[step], load_lanes(block.vector(0, step)));
  }
};

template <class Word, class Block, int Rows, int Vectors> bool agrees_with_model() {
  constexpr int kSteps = 32, kWords = 1024;  // rows and vectors overlap, to keep the stack small
  int32 left[kWords], right[kWords];
  uint32 bits = 1;
  for (int i = 0; i < kWords; ++i) {
    left[i] = Word::left(bits = bits * 1664525 + 1013904223);
    right[i] = Word::right(bits = bits * 1664525 + 1013904223);
  }
  Vec<typename Word::Sum> found[Rows * Vectors], wanted[Rows * Vectors];
  for (int rows = Rows; rows > 0; rows /= 3) {
    const BlockOperands block = {left, 19, rows, right, 7, 24, kSteps};
    Block{}(found, block);
    block_model<Word, Rows, Vectors>{}(wanted, block);
    for (int i = 0; i < rows * Vectors; ++i)
      EACH_LANE(kLanes) if (found[i][lane] != wanted[i][lane]) return false;
  }
  return true;
}

// The trial runs once. It is kept out of the launcher's own frame.
template <class Word, class Block, int Rows, int Vectors> __attribute__((noinline)) bool is_sound() {
  enum { kUntried, kSound, kUnsound };
  static int verdict;
  int found = __atomic_load_n(&verdict, __ATOMIC_RELAXED);
  if (found == kUntried) {
    found = agrees_with_model<Word, Block, Rows, Vectors>() ? kSound : kUnsound;
    __atomic_store_n(&verdict, found, __ATOMIC_RELAXED);
  }
  return found == kSound;
}

}  // namespace
}  // namespace graphopt
