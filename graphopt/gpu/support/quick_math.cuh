// Functions for results that are rounded to 16 bits. The coefficients are minimax fits;
// docs/optimisations.md gives the errors that result.
#pragma once

#include "vector.cuh"

namespace graphopt {

constexpr float kLog2E = 1.442695f;
constexpr float kNearZero = 0.0625f;  // below it, 1 - exp(..) would cancel and a series serves

GRAPHOPT_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

GRAPHOPT_INLINE float horner(float, float last) { return last; }

template <class... Rest> GRAPHOPT_INLINE float horner(float x, float first, Rest... rest) {
  return multiply_add(horner(x, rest...), x, first);
}

// Its error grows with |x|, and it is 0 below 2^-126.
GRAPHOPT_INLINE float quick_exp(float x) { return quick_exp2(x * kLog2E); }

GRAPHOPT_INLINE float quick_tanh(float x) {
  const float rest = quick_reciprocal(quick_exp2(abs(x) * (2 * kLog2E)) + 1);
  const float far = copysignf(multiply_add(rest, -2, 1), x);
  return choose(abs(x) < kNearZero, x * horner(x * x, 1, -1.0f / 3), far);
}

GRAPHOPT_INLINE float quick_erf(float x) {
  const float a = minimum(abs(x), 4.0f);
  const float rest = quick_exp2(a * horner(a, -1.6279285f, -0.9180658f, -0.15016219f, 0.031604618f,
                                           -0.0040920083f, 0.00023004744f));
  return choose(a < kNearZero, x * horner(x * x, 1.1283791f, -0.3757f), copysignf(1 - rest, x));
}

// With x = n pi + r, a sine is that of r, with the sign of n's parity. A cosine is half a turn on.
template <bool Cosine> GRAPHOPT_INLINE float sine_of_moderate(float x) {
  constexpr float kRounder = 0x1.8p23f, kInversePi = 0.31830987f;
  const float shifted = Cosine ? multiply_add(x, kInversePi, 0.5f) + kRounder
                               : multiply_add(x, kInversePi, kRounder);
  const float turns = Cosine ? (shifted - kRounder) - 0.5f : shifted - kRounder;
  float r = multiply_add(turns, -0x1.921fb4p+1f, x);  // no piece of pi is negative, so -0 stays
  r = multiply_add(turns, -0x1.4442dp-23f, r);
  r = multiply_add(turns, -0x1.846988p-47f, r);
  const float sine = r * horner(r * r, 1, -0.16665824f, 0.008313817f, -0.0001852695f);
  return bit_cast<float>(bit_cast<uint32>(sine) ^ bit_cast<uint32>(shifted) << 31);
}

template <bool Cosine> __device__ __noinline__ float sine_of_any(float x) {
  return Cosine ? cos(x) : sin(x);
}

// One branch for all the lanes, so that the usual way is straight.
template <bool Cosine, int N> GRAPHOPT_INLINE Vec<float, N> sine(Vec<float, N> x) {
  constexpr float kModerate = 0x1p17f;
  Vec<float, N> result = LANEWISE(float, N, sine_of_moderate<Cosine>(x[lane]));
  float largest = 0;
  EACH_LANE(N) largest = fmaxf(largest, abs(x[lane]));
  if (largest > kModerate)
    EACH_LANE(N) if (abs(x[lane]) > kModerate) result.lanes[lane] = sine_of_any<Cosine>(x[lane]);
  return result;
}

template <int N> GRAPHOPT_INLINE Vec<float, N> quick_sin(Vec<float, N> x) { return sine<false>(x); }
template <int N> GRAPHOPT_INLINE Vec<float, N> quick_cos(Vec<float, N> x) { return sine<true>(x); }

}  // namespace graphopt
