// CUDA's built-in variables and functions, for device code that is compiled as plain C++.
#pragma once

#include <math.h>
#include <string.h>

#include <initializer_list>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct uint3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

namespace emulator {

using Entry = void (*)(void** arguments);

void add_kernel(const char* name, Entry entry, int max_threads,
                std::initializer_list<size_t> parameter_bytes);
uint3 thread_index();
uint3 block_index();
void barrier();
void cluster_barrier();
unsigned long long exchange(unsigned long long bits, int distance);
char* block_memory(int peer);
[[noreturn]] void fail(const char* what);

template <class... Parameters> void unpack(void (*kernel)(Parameters...), void** arguments) {
  struct InOrder {  // braces evaluate from left to right; a plain call need not
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*arguments++)...};
}

template <class... Parameters>
bool add(const char* name, void (*)(Parameters...), Entry entry, int max_threads) {
  add_kernel(name, entry, max_threads, {sizeof(Parameters)...});
  return true;
}

}  // namespace emulator

#define EMULATE(name, max_threads)                 \
  static const bool name##_added = emulator::add( \
      #name, graphopt::name, [](void** a) { emulator::unpack(graphopt::name, a); }, max_threads)

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define __syncthreads emulator::barrier

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned count) {
  return ((unsigned long long)high << 32 | low) >> count % 32;
}

inline unsigned long long atomicAdd(unsigned long long* total, unsigned long long term) {
  return (*total += term) - term;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
