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

// These two are off by a few units in the last place, and exp by more as |x| grows.
GRAPHOPT_INLINE float quick_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GRAPHOPT_INLINE float quick_exp(float x) { return __expf(x); }

extern __shared__ __align__(16) uint8 block_memory[];

template <class T> GRAPHOPT_INLINE T* shared_memory(int start) {
  return reinterpret_cast<T*>(block_memory + start);
}

}  // namespace graphopt
