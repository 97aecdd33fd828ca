// Elementary functions on vectors. The coefficients are minimax fits of the relative error;
// docs/optimisations.md gives the errors that result.
#pragma once

#include "simd.h"

namespace graphopt {
namespace {
namespace simd {

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the last bits

GRAPHOPT_INLINE Floats horner(Floats, float last) { return splat(last); }

template <class... Rest> GRAPHOPT_INLINE Floats horner(Floats x, float first, Rest... rest) {
  return multiply_add(horner(x, rest...), x, splat(first));
}

GRAPHOPT_INLINE Floats abs(Floats x) { return Floats(Uints(x) & 0x7fffffff); }
GRAPHOPT_INLINE Floats sqrt(Floats x) { return square_root(x); }

GRAPHOPT_INLINE Floats signed_as(Floats x, Floats magnitude) {
  return Floats(Uints(magnitude) | (Uints(x) & 0x80000000));
}

GRAPHOPT_INLINE Floats round_even(Floats x) {
  return abs(x) < 0x1p23f ? signed_as(x, abs(x) + 0x1p23f - 0x1p23f) : x;
}

GRAPHOPT_INLINE Floats floor(Floats x) {
  const Floats nearest = round_even(x);
  return nearest > x ? nearest - 1.0f : nearest;
}

GRAPHOPT_INLINE Floats ceil(Floats x) { return -floor(-x); }

// exp(x) = 2^n * (1 + rest). The power is in two factors, so that each is a normal number.
struct Exponential {
  Floats rest, low, high;
};

GRAPHOPT_INLINE Exponential reduce_exponential(Floats x) {
  constexpr float kBiased = kRounder + 2 * 127;
  const Floats shifted = multiply_add(x, splat(1.442695f), splat(kBiased)), n = shifted - kBiased;
  const Floats r =
      multiply_add(n, splat(-0x1.0bfbe8p-15f), multiply_add(n, splat(-0x1.62ep-1f), x));
  const Floats tail = horner(r, 0.49999997f, 0.16666543f, 0.0416672f, 0.008366519f, 0.0013882521f);
  const Uints low = Uints(shifted) >> 1 << 23, high = (Uints(shifted) << 23) - low;
  return {multiply_add(r * r, tail, r), Floats(low), Floats(high)};
}

GRAPHOPT_BULKY Floats exp(Floats x) {
  // Masked scores are set aside, since multiplying into an underflow is very slow on some CPUs.
  const Ints counts = opaque(~(x < -104.0f));
  Exponential e = reduce_exponential(Floats(Ints(at_most(x, 89.0f)) & counts));
  return Floats(Ints(multiply_add(e.rest, e.low, e.low) * e.high) & counts);
}

// Its error grows with |x|. It is 0 below 2^-126, and infinite a little early.
GRAPHOPT_BULKY Floats quick_exp(Floats x) {
  constexpr float kBiased = kRounder + 127;
  x = at_most(at_least(x, -88.0f), 89.0f);
  const Floats shifted = multiply_add(x, splat(1.442695f), splat(kBiased));
  const Floats r = multiply_add(shifted - kBiased, splat(-0.6931472f), x);
  return horner(r, 1.0f, 0.9999997f, 0.4999915f, 0.16667637f, 0.041897964f, 0.008290308f) *
         Floats(Uints(shifted) << 23);
}

GRAPHOPT_BULKY Floats expm1(Floats x) {
  Exponential e = reduce_exponential(at_most(at_least(x, -20.0f), 89.0f));
  const Floats power = e.low * e.high, large = multiply_add(e.rest, e.low, e.low) * e.high;
  return x == 0.0f ? x : x > 20.0f ? large : multiply_add(e.rest, power, power - 1.0f);
}

GRAPHOPT_BULKY Floats log(Floats x) {
  const Ints tiny = x < 0x1p-126f;
  const Uints moved = Uints(tiny ? x * 0x1p23f : x) - 0x3f3504f3;  // the bits of sqrt(1/2)
  const Floats n = __builtin_convertvector((Ints(moved) >> 23) - (tiny & 23), Floats);
  const Floats f = Floats((moved & 0x7fffff) + 0x3f3504f3) - 1.0f;
  const Floats tail = horner(f, -0.49999988f, 0.33333325f, -0.25001583f, 0.20001978f, -0.16609073f,
                             0.14181761f, -0.13243008f, 0.12904824f, -0.076221995f);
  const Floats small = multiply_add(n, splat(0x1.0bfbe8p-15f), f * f * tail) + f;
  const Floats result = multiply_add(n, splat(0x1.62ep-1f), small), top = splat(infinity<float>());
  return x > 0.0f ? (x < top ? result : top) : x == 0.0f ? -top : splat(not_a_number<float>());
}

// The second term puts back what rounding 1 + x lost.
GRAPHOPT_BULKY Floats log1p(Floats x) {
  const Floats u = x + 1.0f, correction = (x - (u - 1.0f)) / u;
  return u == 1.0f ? x : log(u) + ((u > 0.0f) & (u < 0x1p24f) ? correction : Floats{});
}

GRAPHOPT_BULKY Floats tanh(Floats x) {
  const Floats a = at_most(abs(x), 9.02f), t = a * a;
  const Floats above = horner(t, 1.0f, 0.13379723f, 0.0034940394f, 2.0583557e-05f, 1.3319166e-08f);
  const Floats below = horner(t, 1.0f, 0.46713036f, 0.025871092f, 0.00032831007f, 7.76206e-07f);
  return signed_as(x, a >= 9.02f ? splat(1.0f) : at_most(a * above / below, 1.0f));
}

GRAPHOPT_BULKY Floats erf(Floats x) {
  const Floats a = at_most(abs(x), 3.92f), t = a * a;
  const Floats above = horner(t, 1.1283791f, 0.19040644f, 0.05274873f, 0.0037656177f, 0.000284883f,
                              2.0500909e-06f);
  const Floats below = horner(t, 1.0f, 0.5020761f, 0.11410911f, 0.0149692185f, 0.0011625361f,
                              3.8091766e-05f);
  return signed_as(x, a >= 3.92f ? splat(1.0f) : at_most(a * above / below, 1.0f));
}

template <bool Cosine> __attribute__((noinline)) Floats sine_by_libm(Floats x) {
  for (int i = 0; i < kWidth; ++i) x[i] = Cosine ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
  return x;
}

// With x = n pi/2 + r, the result is a sine or cosine of r, by the quadrant. Pi is in pieces of
// 11 bits, so that their multiples are exact while |x| < 8192; libm takes the rest.
template <bool Cosine> GRAPHOPT_INLINE Floats sine(Floats x) {
  const Floats shifted = multiply_add(x, splat(0.63661975f), splat(kRounder)),
               n = shifted - kRounder;
  Floats r = multiply_add(n, splat(-0x1.92p+0f), x);
  r = multiply_add(n, splat(-0x1.fb4p-12f), r);
  r = multiply_add(n, splat(-0x1.444p-24f), r);
  r = multiply_add(n, splat(-0x1.68c234p-39f), r);
  const Floats t = r * r;
  const Floats odd = multiply_add(r * t, horner(t, -0.16666654f, 0.008332133f, -0.00019511458f), r);
  const Floats even = horner(t, 1.0f, -0.5f, 0.04166662f, -0.0013886628f, 2.43786e-05f);
  const Uints quadrant = Uints(shifted) + Cosine;
  const Floats result = Floats(Uints(Ints(quadrant << 31) < 0 ? even : odd) ^ quadrant >> 1 << 31);
  const Ints far = abs(x) >= 8192.0f;
  return __builtin_expect(any(far), 0) ? (far ? sine_by_libm<Cosine>(x) : result) : result;
}

GRAPHOPT_BULKY Floats sin(Floats x) { return x == 0.0f ? x : sine<false>(x); }
GRAPHOPT_BULKY Floats cos(Floats x) { return sine<true>(x); }

}  // namespace simd

#define GRAPHOPT_ON_VECTORS(name) \
  using graphopt::name;           \
  GRAPHOPT_BY_PART(Real, name(const Real& x), simd::name(x.part[p]))
GRAPHOPT_ON_VECTORS(abs)
GRAPHOPT_ON_VECTORS(ceil)
GRAPHOPT_ON_VECTORS(cos)
GRAPHOPT_ON_VECTORS(erf)
GRAPHOPT_ON_VECTORS(exp)
GRAPHOPT_ON_VECTORS(expm1)
GRAPHOPT_ON_VECTORS(floor)
GRAPHOPT_ON_VECTORS(log)
GRAPHOPT_ON_VECTORS(log1p)
GRAPHOPT_ON_VECTORS(round_even)
GRAPHOPT_ON_VECTORS(sin)
GRAPHOPT_ON_VECTORS(sqrt)
GRAPHOPT_ON_VECTORS(tanh)
#undef GRAPHOPT_ON_VECTORS

GRAPHOPT_BY_PART(Real, quick_exp(const Real& x), simd::quick_exp(x.part[p]))
GRAPHOPT_INLINE float quick_exp(float x) { return simd::quick_exp(splat(x))[0]; }
GRAPHOPT_INLINE Real quick_div(const Real& a, const Real& b) { return a / b; }
template <class T> GRAPHOPT_INLINE T quick_reciprocal(const T& x) { return T(1.0f) / x; }

}  // namespace
}  // namespace graphopt
