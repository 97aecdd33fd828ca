// Stands in for graphopt/gpu/support/ptx.cuh, the only device code that is not plain C++.
#pragma once

namespace graphopt {

static inline float widen(Half x) { return float(bit_cast<_Float16>(x)); }
static inline Half to_half(float x) { return bit_cast<Half>(_Float16(x)); }
inline uint32 to_halves(float low, float high) { return to_half(low).bits | to_half(high).bits << 16; }

// max.NaN and min.NaN put -0 below +0.
inline float maximum(float a, float b) { return a == b && signbit(a) ? b : maximum<float>(a, b); }
inline float minimum(float a, float b) { return a == b && signbit(b) ? b : minimum<float>(a, b); }

inline float quick_div(float a, float b) { return a * (1 / b); }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }

template <class T> T* shared_memory(int start) {
  return reinterpret_cast<T*>(emulator::block_memory(blockIdx.y) + start);
}

inline void cluster_barrier() { emulator::cluster_barrier(); }

template <class T> T load_from_peer(const T* buffer, int offset, int peer) {
  const auto start = reinterpret_cast<const char*>(buffer) - emulator::block_memory(blockIdx.y);
  return reinterpret_cast<const T*>(emulator::block_memory(peer) + start)[offset];
}

}  // namespace graphopt
