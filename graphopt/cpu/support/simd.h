// Vectors of 16 lanes. Floats, int32 and masks are one, two or four registers; other types are arrays,
// which kernels work on lane by lane.
#pragma once

#include GRAPHOPT_TARGET

#define GRAPHOPT_OUTLINED __attribute__((noinline))
#define EACH_LANE(count) for (Index lane = 0; lane < (count); ++lane)
#define LANEWISE(T, element) from_lanes<T>([&](Index lane) { return element; })

// Runs a statement for each register `p` of a vector. A loop takes far longer to compile.
#define ON_PART(number, ...) { constexpr int p = number; __VA_ARGS__; }
#if GRAPHOPT_WIDTH == 16
#define EACH_PART(...) ON_PART(0, __VA_ARGS__)
#elif GRAPHOPT_WIDTH == 8
#define EACH_PART(...) ON_PART(0, __VA_ARGS__) ON_PART(1, __VA_ARGS__)
#else
#define EACH_PART(...) \
  ON_PART(0, __VA_ARGS__) ON_PART(1, __VA_ARGS__) ON_PART(2, __VA_ARGS__) ON_PART(3, __VA_ARGS__)
#endif

namespace graphopt {

static GRAPHOPT_INLINE float widen(Half x) { return from_halves(Shorts{x.bits})[0]; }
static GRAPHOPT_INLINE Half to_half(float x) { return {to_halves(Floats{x})[0]}; }

namespace {

GRAPHOPT_INLINE Floats at_least(Floats x, float limit) { return at_least(x, splat(limit)); }
GRAPHOPT_INLINE Floats at_most(Floats x, float limit) { return at_most(x, splat(limit)); }

using Index = int64;
constexpr int kLanes = 16, kParts = kLanes / kWidth;

template <class T> struct Vec {
  T lanes[kLanes];
  Vec() = default;
  GRAPHOPT_INLINE explicit Vec(T x) {
    for (T& lane : lanes) lane = x;
  }
  GRAPHOPT_INLINE T operator[](Index lane) const { return lanes[lane]; }
};

// Copies are spelled out by register, or GCC makes them through memory.
template <class Part> struct Registers {
  Part part[kParts];
  Registers() = default;
  GRAPHOPT_INLINE Registers(const Registers& other) { *this = other; }
  GRAPHOPT_INLINE void operator=(const Registers& other) { EACH_PART(part[p] = other.part[p]) }
  GRAPHOPT_INLINE auto at(uint64 lane) const { return part[lane / kWidth][lane % kWidth]; }
};

template <> struct Vec<float> : Registers<Floats> {
  Vec() = default;
  GRAPHOPT_INLINE Vec(float x) { EACH_PART(part[p] = splat(x)) }
  GRAPHOPT_INLINE float operator[](Index lane) const { return at(lane); }
};

template <> struct Vec<int32> : Registers<Ints> {
  Vec() = default;
  GRAPHOPT_INLINE explicit Vec(int32 x) { EACH_PART(part[p] = Ints{} + x) }
  // As an array, so that the compiler can vectorise a loop over the lanes.
  GRAPHOPT_INLINE int32 operator[](Index lane) const {
    using Lane = int32 __attribute__((may_alias));
    return reinterpret_cast<const Lane*>(part)[lane];
  }
};

template <> struct Vec<bool> : Registers<Ints> {
  Vec() = default;
  GRAPHOPT_INLINE explicit Vec(bool x) { EACH_PART(part[p] = Ints{} - int32(x)) }
  GRAPHOPT_INLINE bool operator[](Index lane) const { return at(lane); }
};

template <class T> struct Narrow : Registers<Shorts> {
  Narrow() = default;
  GRAPHOPT_INLINE explicit Narrow(T x) { EACH_PART(part[p] = Shorts{} + x.bits) }
  GRAPHOPT_INLINE T operator[](Index lane) const { return {at(lane)}; }
};
template <> struct Vec<Half> : Narrow<Half> { using Narrow::Narrow; };
template <> struct Vec<BFloat16> : Narrow<BFloat16> { using Narrow::Narrow; };

using Real = Vec<float>;
using Mask = Vec<bool>;

template <class T> constexpr bool is_narrow = is_same<T, Half> || is_same<T, BFloat16>;
template <class T>
constexpr bool in_registers = is_same<T, float> || is_same<T, int32> || is_narrow<T>;

template <class Part> struct __attribute__((packed, may_alias)) Unaligned { Part part; };

template <class Part> GRAPHOPT_INLINE void load_part(Part& part, const void* data) {
  part = static_cast<const Unaligned<Part>*>(data)->part;
}

template <class Part> GRAPHOPT_INLINE void store_part(void* data, Part part) {
  static_cast<Unaligned<Part>*>(data)->part = part;
}

template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data) {
  Vec<T> result;
  if constexpr (is_same<T, bool>) {
    int32 wide[kLanes];
    EACH_LANE(kLanes) wide[lane] = -(reinterpret_cast<const uint8*>(data)[lane] != 0);
    EACH_PART(load_part(result.part[p], wide + p * kWidth))
  } else if constexpr (in_registers<T>) {
    EACH_PART(load_part(result.part[p], data + p * kWidth))
  } else {
    __builtin_memcpy(result.lanes, data, sizeof result);
  }
  return result;
}

template <class T> GRAPHOPT_INLINE void store_lanes(T* data, const Vec<T>& value) {
  if constexpr (is_same<T, bool>) {
    int32 wide[kLanes];
    EACH_PART(store_part(wide + p * kWidth, value.part[p]))
    EACH_LANE(kLanes) reinterpret_cast<uint8*>(data)[lane] = wide[lane] & 1;
  } else if constexpr (in_registers<T>) {
    EACH_PART(store_part(data + p * kWidth, value.part[p]))
  } else {
    __builtin_memcpy(data, value.lanes, sizeof value);
  }
}

template <class T, class Element> GRAPHOPT_INLINE Vec<T> from_lanes(const Element& element) {
  T lanes[kLanes];
  for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = element(lane);
  return load_lanes(lanes);
}

struct Span { Index first, last; };  // the lanes that are real; the others load as 0
struct Stride { Index step; };

GRAPHOPT_INLINE bool is_whole(Span span) { return span.first <= 0 && span.last >= kLanes; }

template <int, class>
GRAPHOPT_INLINE Span span_of(Index first, Index last) {
  return {first, last};
}
GRAPHOPT_INLINE Span only_if(bool condition, Span span) {
  return {span.first, condition ? span.last : 0};
}

template <int = kLanes> GRAPHOPT_INLINE Mask mask_of(Span span) {
  const int32 first = minimum<Index>(span.first, kLanes), last = maximum<Index>(span.last, 0);
  Mask mask;
  const auto within = [&](Ints lane) { return (lane >= first) & (lane < last); };
  EACH_PART(mask.part[p] = within(lane_numbers() + p * kWidth))
  return mask;
}

// Two overlapping moves cover any length, and touch nothing beyond it.
template <int Bytes> GRAPHOPT_INLINE void copy_up_to(char* to, const char* from, Index bytes) {
  if (bytes >= Bytes) {
    __builtin_memcpy(to, from, Bytes);
    __builtin_memcpy(to + bytes - Bytes, from + bytes - Bytes, Bytes);
  } else if constexpr (Bytes > 1) {
    copy_up_to<Bytes / 2>(to, from, bytes);
  }
}

// Out of line: a row has one ragged end, and its code should not crowd the rest.
template <class T>
__attribute__((noinline)) void copy_lanes(T* to, Index to_step, const T* from, Index from_step,
                                          Span span) {
  if (to_step == 1 && from_step == 1)
    return copy_up_to<8 * sizeof(T)>(reinterpret_cast<char*>(to + span.first),
                                     reinterpret_cast<const char*>(from + span.first),
                                     (span.last - span.first) * sizeof(T));
  for (Index i = span.first; i < span.last; ++i) to[i * to_step] = from[i * from_step];
}

template <class T> GRAPHOPT_INLINE Vec<T> load_some(const T* data, Index step, Span span) {
  T lanes[kLanes] = {};
  if (span.first < span.last) copy_lanes(lanes, 1, data, step, span);
  return load_lanes(lanes);
}

template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data, Span span) {
  if constexpr (is_same<T, float> && kHasMaskedLoad) {
    if (is_whole(span)) return load_lanes(data);
    Real result(0.0f);
    if (span.first >= span.last) return result;
    const Mask mask = mask_of(span);
    EACH_PART(result.part[p] = load_masked(data + p * kWidth, mask.part[p]))
    return result;
  } else {
    return is_whole(span) ? load_lanes(data) : load_some(data, 1, span);
  }
}

// All lanes or none. Choosing the address needs no branch in the loop.
template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data, bool guard) {
  static constexpr T zeros[kLanes] = {};
  return load_lanes(guard ? data : zeros);
}

template <class Part, class T> GRAPHOPT_BULKY Part gather(const T* data, Index step) {
  Part part = {};
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) {
    if constexpr (is_narrow<T>) part[i] = data[i * step].bits;
    else part[i] = data[i * step];
  }
  return part;
}

template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data, Stride stride) {
  if (stride.step == 1) return load_lanes(data);
  if (stride.step == 0) return Vec<T>(*data);
  if constexpr (in_registers<T>) {
    Vec<T> result;
    using Part = decltype(+result.part[0]);
    EACH_PART(result.part[p] = gather<Part>(data + p * kWidth * stride.step, stride.step))
    return result;
  } else {
    return LANEWISE(T, data[lane * stride.step]);
  }
}

template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data, Stride stride, Span span) {
  return is_whole(span) ? load_lanes(data, stride) : load_some(data, stride.step, span);
}

template <class T>
GRAPHOPT_INLINE void store_lanes(T* data, Stride stride, Span span, const Vec<T>& value) {
  T lanes[kLanes];
  store_lanes(lanes, value);
  copy_lanes(data, stride.step, lanes, 1, span);
}

template <class T> GRAPHOPT_INLINE void store_lanes(T* data, Span span, const Vec<T>& value) {
  if (is_whole(span)) store_lanes(data, value);
  else store_lanes(data, Stride{1}, span, value);
}

template <class T> GRAPHOPT_INLINE void store_lanes(T* data, bool guard, const Vec<T>& value) {
  if (guard) store_lanes(data, value);
}

GRAPHOPT_BULKY void scatter(float* data, Index step, Floats part) {
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) data[i * step] = part[i];
}

template <class T> GRAPHOPT_INLINE void store_lanes(T* data, Stride stride, const Vec<T>& value) {
  if constexpr (is_same<T, float>) {
    EACH_PART(scatter(data + p * kWidth * stride.step, stride.step, value.part[p]))
  } else {
    store_lanes(data, stride, Span{0, kLanes}, value);
  }
}

// `element` computes the register numbered `p`.
#define GRAPHOPT_BY_PART(Result, signature, element) \
  GRAPHOPT_INLINE Result signature {                 \
    Result result;                                   \
    EACH_PART(result.part[p] = element)               \
    return result;                                   \
  }

using graphopt::choose, graphopt::maximum, graphopt::minimum;

GRAPHOPT_BY_PART(Real, operator+(const Real& a, const Real& b), a.part[p] + b.part[p])
GRAPHOPT_BY_PART(Real, operator-(const Real& a, const Real& b), a.part[p] - b.part[p])
GRAPHOPT_BY_PART(Real, operator*(const Real& a, const Real& b), a.part[p] * b.part[p])
GRAPHOPT_BY_PART(Real, operator/(const Real& a, const Real& b), a.part[p] / b.part[p])
GRAPHOPT_BY_PART(Real, operator-(const Real& a), -a.part[p])
GRAPHOPT_BY_PART(Real, multiply_add(const Real& a, const Real& b, const Real& c),
                 multiply_add(a.part[p], b.part[p], c.part[p]))
GRAPHOPT_INLINE float multiply_add(float a, float b, float c) {
  return multiply_add(splat(a), splat(b), splat(c))[0];
}
GRAPHOPT_BY_PART(Mask, operator<(const Real& a, const Real& b), a.part[p] < b.part[p])
GRAPHOPT_BY_PART(Mask, operator<=(const Real& a, const Real& b), a.part[p] <= b.part[p])
GRAPHOPT_BY_PART(Mask, operator==(const Real& a, const Real& b), a.part[p] == b.part[p])
GRAPHOPT_BY_PART(Mask, operator&&(const Mask& a, const Mask& b), a.part[p] & b.part[p])
GRAPHOPT_BY_PART(Mask, operator||(const Mask& a, const Mask& b), a.part[p] | b.part[p])
GRAPHOPT_BY_PART(Mask, operator!(const Mask& a), ~a.part[p])
GRAPHOPT_BY_PART(Real, choose(const Mask& c, const Real& a, const Real& b),
                 c.part[p] < 0 ? a.part[p] : b.part[p])

GRAPHOPT_BY_PART(Real, choose(bool c, const Real& a, const Real& b), c ? a.part[p] : b.part[p])

// All ones is a NaN, so one in `b` comes through by an `or`.
GRAPHOPT_INLINE Floats with_nan_of(Floats b, Floats x) { return Floats(Ints(x) | (b != b)); }
GRAPHOPT_BY_PART(Real, maximum(const Real& a, const Real& b),
                 with_nan_of(b.part[p], at_least(a.part[p], b.part[p])))
GRAPHOPT_BY_PART(Real, minimum(const Real& a, const Real& b),
                 with_nan_of(b.part[p], at_most(a.part[p], b.part[p])))

template <int Distance> GRAPHOPT_INLINE Floats swap_within(Floats x) {
#ifdef __clang__
  Floats result = {};
  for (int i = 0; i < kWidth; ++i) result[i] = x[i ^ Distance];
  return result;
#else
  return __builtin_shuffle(x, lane_numbers() ^ Distance);
#endif
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance>
GRAPHOPT_BY_PART(Real, swap_lanes(const Real& x),
                 swap_within<Distance % kWidth>(x.part[p ^ Distance / kWidth]))

template <class To, class From, class Part> GRAPHOPT_INLINE auto convert_part(Part x) {
  if constexpr (is_same<From, bool>) {
    return Floats(x & Ints(splat(1.0f)));
  } else if constexpr (is_same<From, int32>) {
    return __builtin_convertvector(x, Floats);
  } else if constexpr (is_same<From, Half>) {
    return from_halves(x);
  } else if constexpr (is_same<From, BFloat16>) {
    return Floats(__builtin_convertvector(x, Uints) << 16);
  } else if constexpr (is_same<To, Half>) {
    return to_halves(x);
  } else {
    const Uints rounded = (Uints(x) + 0x7fff + (Uints(x) >> 16 & 1)) >> 16;
    return __builtin_convertvector(rounded | Uints(x != x), Shorts);
  }
}

template <class To, class From>
GRAPHOPT_BY_PART(Vec<To>, convert_lanes(const Vec<From>& x), (convert_part<To, From>(x.part[p])))

GRAPHOPT_INLINE bool check(bool holds, bool matters, Fault& fault) {
  if (matters && !holds) __atomic_store_n(&fault.raised, true, __ATOMIC_RELAXED);
  return holds;
}

}  // namespace
}  // namespace graphopt
