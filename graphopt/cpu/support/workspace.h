// Memory for the arrays that are too large for a thread's stack.
#pragma once

#include "system.h"

namespace graphopt {
namespace {

// Null if there is not enough, which fails the run.
GRAPHOPT_INLINE char* workspace_of(int64 bytes, Fault& fault) {
  void* memory = system::thread_memory(bytes);
  if (!memory) __atomic_store_n(&fault.out_of_memory, true, __ATOMIC_RELAXED);
  return static_cast<char*>(memory);
}

template <class T> GRAPHOPT_INLINE T* array_at(char* workspace, int64 start) {
  return reinterpret_cast<T*>(workspace + start);
}

}  // namespace
}  // namespace graphopt
