// The emulated device's memory. Every access that a kernel makes is checked against it.
#pragma once

#include <stddef.h>

struct OrtApi;

namespace emulator {

// Filled with NaN, and far from any other allocation. `skew` bytes spoil its alignment.
char* allocate(size_t bytes, bool writable, size_t skew = 0);
void mark_written(const char* start);  // all of an allocation, which kernels may then write too
bool is_readable(const char* start, size_t bytes);  // in bounds, and written
void release_all();

constexpr int kMaxThreads = 1024, kMaxPeers = 8;  // in a block; blocks in a cluster

// Accesses are checked from `begin_launch` to `end_launch`.
void begin_launch();
void end_launch();
void begin_cluster(int peers, size_t shared_bytes);
void end_block(int peer);
void pass_barrier();
void pass_cluster_barrier();
void switch_to(int peer, int thread);

void replace_products(OrtApi& api);
void note_launch(const char* name);

// The driver's record of launches. A replay returns an error message, or null.
void forget_launches();
const char* replay_launches();

}  // namespace emulator
