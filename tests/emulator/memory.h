// The emulated device's memory. Every access that a kernel makes is checked against it.
#pragma once

#include <stddef.h>

namespace emulator {

// Filled with NaN, and far from any other allocation. `skew` bytes spoil its alignment.
char* allocate(size_t bytes, bool writable, size_t skew = 0);
void release_all();

// Accesses are checked from `begin_launch` to `end_launch`.
void begin_launch();
void end_launch();
void begin_block(size_t shared_bytes);
void pass_barrier();
void switch_to(int thread);

}  // namespace emulator
