// All that the kernels ask of the GPU itself, beyond CUDA's built-in variables and functions.
#pragma once

namespace graphopt {

static GRAPHOPT_INLINE float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

static GRAPHOPT_INLINE Half to_half(float x) {
  Half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}

GRAPHOPT_INLINE uint32 to_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_half(low).bits | uint32(to_half(high).bits) << 16;
#endif
}

#if __CUDA_ARCH__ >= 800
GRAPHOPT_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GRAPHOPT_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// These three are off by up to two units in the last place. The last two take 0 for a subnormal.
GRAPHOPT_INLINE float quick_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GRAPHOPT_INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

GRAPHOPT_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

extern __shared__ __align__(16) uint8 block_memory[];

template <class T> GRAPHOPT_INLINE T* shared_memory(int start) {
  return reinterpret_cast<T*>(block_memory + start);
}

// Code for a GPU before sm_90 is launched without clusters, and so never reaches these two.
GRAPHOPT_INLINE void cluster_barrier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __trap();
#endif
}

// What the cluster's block number `peer` has at this place in its own shared memory.
template <class T> GRAPHOPT_INLINE T load_from_peer(const T* buffer, int offset, int peer) {
  const T* place = buffer + offset;
#if __CUDA_ARCH__ >= 900
  asm volatile("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(peer));
#endif
  return *place;
}

}  // namespace graphopt
