// Scalar arithmetic with ONNX's semantics, shared by CPU kernels, CUDA kernels and launchers.
// It includes nothing, since NVRTC has no standard library. Nothing here traps on any operand.
#pragma once

#ifdef GRAPHOPT_DEVICE
#define GRAPHOPT_INLINE __device__ __forceinline__
#define GRAPHOPT_LIBM(name) ::name
#else
#define GRAPHOPT_INLINE inline __attribute__((always_inline))
#define GRAPHOPT_LIBM(name) __builtin_##name
#endif

namespace graphopt {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

struct Half { uint16 bits; };
struct BFloat16 { uint16 bits; };

// A CPU kernel's way to report a value that onnxruntime's own operator would have refused.
struct Fault {
  bool raised, out_of_memory;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_real = is_same<T, float> || is_same<T, double>;
template <class T> struct Exactly { using Type = T; };

// Unsigned, and wide enough that arithmetic on it never promotes to int.
template <int Bytes> struct WordOf { using Type = uint32; };
template <> struct WordOf<8> { using Type = uint64; };
template <class T> using Word = typename WordOf<sizeof(T)>::Type;

template <class To, class From> GRAPHOPT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  GRAPHOPT_LIBM(memcpy)(&to, &from, sizeof to);
  return to;
}

template <class T> GRAPHOPT_INLINE T infinity() { return T(bit_cast<float>(0x7f800000u)); }
template <class T> GRAPHOPT_INLINE T not_a_number() { return T(bit_cast<float>(0x7fc00000u)); }

// Each device has its own instructions for these.
static GRAPHOPT_INLINE float widen(Half);
static GRAPHOPT_INLINE Half to_half(float);
static GRAPHOPT_INLINE uint32 multiply_high(uint32, uint32);
static GRAPHOPT_INLINE uint64 multiply_high(uint64, uint64);

GRAPHOPT_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32(x.bits) << 16); }

GRAPHOPT_INLINE BFloat16 to_bfloat16(float x) {
  const uint32 bits = bit_cast<uint32>(x);
  return {uint16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <class To, class From> GRAPHOPT_INLINE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_same<From, Half> || is_same<From, BFloat16>) return convert<To>(widen(x));
  else if constexpr (is_same<To, Half>) return to_half(float(x));
  else if constexpr (is_same<To, BFloat16>) return to_bfloat16(float(x));
  else if constexpr (is_real<From> && sizeof(To) < 4) return To(int32(x));
  else if constexpr (is_real<From> && is_same<To, uint32>) return To(int64(x));
  else return To(x);
}

template <class T> GRAPHOPT_INLINE T choose(bool condition, T a, T b) { return condition ? a : b; }
template <class T> GRAPHOPT_INLINE T maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T> GRAPHOPT_INLINE T minimum(T a, T b) { return b < a || b != b ? b : a; }

template <class T, class Index> GRAPHOPT_INLINE T load_if(bool guard, const T* data, Index offset) {
  return guard ? data[offset] : T{};
}

#define GRAPHOPT_MATH(name, libm)                                         \
  GRAPHOPT_INLINE float name(float x) { return GRAPHOPT_LIBM(libm##f)(x); } \
  GRAPHOPT_INLINE double name(double x) { return GRAPHOPT_LIBM(libm)(x); }
GRAPHOPT_MATH(abs, fabs)
GRAPHOPT_MATH(acos, acos)
GRAPHOPT_MATH(acosh, acosh)
GRAPHOPT_MATH(asin, asin)
GRAPHOPT_MATH(asinh, asinh)
GRAPHOPT_MATH(atan, atan)
GRAPHOPT_MATH(atanh, atanh)
GRAPHOPT_MATH(ceil, ceil)
GRAPHOPT_MATH(cos, cos)
GRAPHOPT_MATH(cosh, cosh)
GRAPHOPT_MATH(erf, erf)
GRAPHOPT_MATH(exp, exp)
GRAPHOPT_MATH(expm1, expm1)
GRAPHOPT_MATH(floor, floor)
GRAPHOPT_MATH(log, log)
GRAPHOPT_MATH(log1p, log1p)
GRAPHOPT_MATH(round_even, rint)
GRAPHOPT_MATH(sin, sin)
GRAPHOPT_MATH(sinh, sinh)
GRAPHOPT_MATH(sqrt, sqrt)
GRAPHOPT_MATH(tan, tan)
GRAPHOPT_MATH(tanh, tanh)
#undef GRAPHOPT_MATH

GRAPHOPT_INLINE float pow(float x, float y) { return GRAPHOPT_LIBM(powf)(x, y); }
GRAPHOPT_INLINE double pow(double x, double y) { return GRAPHOPT_LIBM(pow)(x, y); }

// Integers wrap around.
template <class T> GRAPHOPT_INLINE bool is_negative(T x) { return !(x > 0) && x != 0; }
template <class T> GRAPHOPT_INLINE T integer_add(T a, T b) { return T(Word<T>(a) + Word<T>(b)); }
template <class T> GRAPHOPT_INLINE T integer_sub(T a, T b) { return T(Word<T>(a) - Word<T>(b)); }
template <class T> GRAPHOPT_INLINE T integer_mul(T a, T b) { return T(Word<T>(a) * Word<T>(b)); }
template <class T> GRAPHOPT_INLINE T integer_neg(T a) { return integer_sub(T(0), a); }
template <class T> GRAPHOPT_INLINE T abs(T a) { return is_negative(a) ? integer_neg(a) : a; }
template <class T> GRAPHOPT_INLINE T bit_and(T a, T b) { return a & b; }
template <class T> GRAPHOPT_INLINE T bit_or(T a, T b) { return a | b; }
template <class T> GRAPHOPT_INLINE T bit_xor(T a, T b) { return a ^ b; }
template <class T> GRAPHOPT_INLINE T bit_not(T a) { return ~a; }

template <class T> GRAPHOPT_INLINE T shift_left(T a, T n) {
  return Word<T>(n) < 8 * sizeof(T) ? T(Word<T>(a) << n) : T(0);
}

template <class T> GRAPHOPT_INLINE T shift_right(T a, T n) {
  return Word<T>(n) < 8 * sizeof(T) ? T(a >> n) : T(is_negative(a) ? -1 : 0);
}

template <class T> GRAPHOPT_INLINE T integer_div(T a, T b) {
  return b == 0 ? T(0) : is_negative(b) && b == T(-1) ? integer_neg(a) : T(a / b);
}

template <class T> GRAPHOPT_INLINE T truncated_mod(T a, T b) {
  if constexpr (is_same<T, float>) return GRAPHOPT_LIBM(fmodf)(a, b);
  else if constexpr (is_same<T, double>) return GRAPHOPT_LIBM(fmod)(a, b);
  else return integer_sub(a, integer_mul(integer_div(a, b), b));
}

template <class T> GRAPHOPT_INLINE T floored_mod(T a, T b) {
  const T rest = truncated_mod(a, b);
  if (rest == 0) return is_negative(b) ? -T(0) : T(0);
  return is_negative(rest) != is_negative(b) ? T(rest + b) : rest;
}

template <class T> GRAPHOPT_INLINE T floored_div(T a, T b) {
  return integer_div<T>(a - floored_mod(a, b), b);
}

template <class T> GRAPHOPT_INLINE T integer_power(T base, int64 exponent) {
  if (exponent < 0) return abs(base) != 1 ? T(0) : exponent & 1 ? base : T(1);
  T result = 1;
  for (; exponent; exponent >>= 1, base = integer_mul(base, base))
    if (exponent & 1) result = integer_mul(result, base);
  return result;
}

// Sizes and positions.
GRAPHOPT_INLINE int64 broadcast_size(int64 a, int64 b) { return a == 1 ? b : a; }
template <class Index> GRAPHOPT_INLINE Index pow2(Index exponent) { return Index(1) << exponent; }

template <class Index> GRAPHOPT_INLINE Index ceil_log2(Index size) {
  Index exponent = 0;
  for (Index rest = size - 1; rest > 0; rest >>= 1) ++exponent;
  return exponent;
}

template <class Index> GRAPHOPT_INLINE Index wrap_index(int64 index, int64 size) {
  return Index(index >= size || index < -size ? 0 : index < 0 ? index + size : index);
}

// Division by a size that is known before the launch: a multiplication and a shift, after
// Granlund and Montgomery. The numerator is not negative.
template <class Index> struct Divisor {
  Index value;
  Word<Index> multiplier;
  int32 shift;
};

template <class Index>
GRAPHOPT_INLINE Index quotient(typename Exactly<Index>::Type n, Divisor<Index> by) {
  return Index((multiply_high(Word<Index>(n), by.multiplier) + Word<Index>(n)) >> by.shift);
}

template <class Index>
GRAPHOPT_INLINE Index remainder_of(typename Exactly<Index>::Type n, Divisor<Index> by) {
  return n - quotient<Index>(n, by) * by.value;
}

// Unsigned, which is cheaper for the constant divisors that these mostly get.
template <class Index> GRAPHOPT_INLINE Index quotient(Index n, Index by) {
  return Index(integer_div(Word<Index>(n), Word<Index>(by)));
}

template <class Index> GRAPHOPT_INLINE Index remainder_of(Index n, Index by) {
  return n - quotient<Index>(n, by) * by;
}

}  // namespace graphopt
