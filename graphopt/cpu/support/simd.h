// Vectors of 16 lanes. Floats and masks are one, two or four registers; other types are arrays,
// which kernels work on lane by lane.
#pragma once

#include "call.h"
#include "instructions.h"

#define EACH_LANE(count) for (Index lane = 0; lane < (count); ++lane)
#define LANEWISE(T, element) from_lanes<T>([&](Index lane) { return element; })
#define EACH_PART _Pragma("GCC unroll 4") for (int p = 0; p < kParts; ++p)

namespace graphopt {
namespace {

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

template <> struct Vec<float> {
  Floats part[kParts];
  Vec() = default;
  GRAPHOPT_INLINE Vec(float x) { EACH_PART part[p] = splat(x); }
  GRAPHOPT_INLINE float operator[](uint64 lane) const { return part[lane / kWidth][lane % kWidth]; }
};

template <> struct Vec<bool> {
  Ints part[kParts];
  Vec() = default;
  GRAPHOPT_INLINE explicit Vec(bool x) { EACH_PART part[p] = Ints{} - int32(x); }
  GRAPHOPT_INLINE bool operator[](uint64 lane) const { return part[lane / kWidth][lane % kWidth]; }
};

using Real = Vec<float>;
using Mask = Vec<bool>;

template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data) {
  Vec<T> result;
  if constexpr (is_same<T, bool>) {
    int32 wide[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) wide[lane] = -(reinterpret_cast<const uint8*>(data)[lane] != 0);
    __builtin_memcpy(&result, wide, sizeof result);
  } else if constexpr (is_same<T, float>) {
    EACH_PART __builtin_memcpy(&result.part[p], data + p * kWidth, sizeof(Floats));
  } else {
    __builtin_memcpy(result.lanes, data, sizeof result);
  }
  return result;
}

template <class T> GRAPHOPT_INLINE void store_lanes(T* data, const Vec<T>& value) {
  if constexpr (is_same<T, bool>) {
    int32 wide[kLanes];
    __builtin_memcpy(wide, &value, sizeof wide);
    for (int lane = 0; lane < kLanes; ++lane) reinterpret_cast<uint8*>(data)[lane] = wide[lane] & 1;
  } else if constexpr (is_same<T, float>) {
    EACH_PART {
      const Floats part = value.part[p];
      __builtin_memcpy(data + p * kWidth, &part, sizeof part);
    }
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

template <int, class> GRAPHOPT_INLINE Span span_of(Index first, Index last) { return {first, last}; }
GRAPHOPT_INLINE Span only_if(bool condition, Span span) { return {span.first, condition ? span.last : 0}; }

template <int = kLanes> GRAPHOPT_INLINE Mask mask_of(Span span) {
  const int32 first = minimum<Index>(span.first, kLanes), last = maximum<Index>(span.last, 0);
  Mask mask;
  EACH_PART {
    const Ints lane = lane_numbers() + p * kWidth;
    mask.part[p] = (lane >= first) & (lane < last);
  }
  return mask;
}

// Out of line: a row has one ragged end, and its code should not crowd the rest.
template <class T>
__attribute__((noinline)) void copy_lanes(T* to, Index to_step, const T* from, Index from_step,
                                          Span span) {
  for (Index lane = span.first; lane < span.last; ++lane) to[lane * to_step] = from[lane * from_step];
}

template <class T> GRAPHOPT_INLINE Vec<T> load_some(const T* data, Index step, Span span) {
  T lanes[kLanes] = {};
  if (span.first < span.last) copy_lanes(lanes, 1, data, step, span);
  return load_lanes(lanes);
}

template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data, Span span) {
  if (is_whole(span)) return load_lanes(data);
  if constexpr (is_same<T, float>) {
    Real result(0.0f);
    if (span.first >= span.last) return result;
    const Mask mask = mask_of(span);
    EACH_PART result.part[p] = load_masked(data + p * kWidth, mask.part[p]);
    return result;
  } else {
    return load_some(data, 1, span);
  }
}

template <class T> GRAPHOPT_INLINE Vec<T> load_lanes(const T* data, Stride stride) {
  if (stride.step == 1) return load_lanes(data);
  if (stride.step == 0) return Vec<T>(*data);
  if constexpr (is_same<T, float>) {
    Real result(0.0f);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) result.part[i / kWidth][i % kWidth] = data[i * stride.step];
    return result;
  } else {
    T lanes[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) lanes[i] = data[i * stride.step];
    return load_lanes(lanes);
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

template <class T> GRAPHOPT_INLINE void store_lanes(T* data, Stride stride, const Vec<T>& value) {
  store_lanes(data, stride, Span{0, kLanes}, value);
}

using graphopt::choose, graphopt::maximum, graphopt::minimum;

// `element` computes the register numbered `p`.
#define GRAPHOPT_BY_PART(Result, signature, element) \
  GRAPHOPT_INLINE Result signature {                 \
    Result result;                                   \
    EACH_PART result.part[p] = element;              \
    return result;                                   \
  }

GRAPHOPT_BY_PART(Real, operator+(const Real& a, const Real& b), a.part[p] + b.part[p])
GRAPHOPT_BY_PART(Real, operator-(const Real& a, const Real& b), a.part[p] - b.part[p])
GRAPHOPT_BY_PART(Real, operator*(const Real& a, const Real& b), a.part[p] * b.part[p])
GRAPHOPT_BY_PART(Real, operator/(const Real& a, const Real& b), a.part[p] / b.part[p])
GRAPHOPT_BY_PART(Real, operator-(const Real& a), -a.part[p])
GRAPHOPT_BY_PART(Mask, operator<(const Real& a, const Real& b), a.part[p] < b.part[p])
GRAPHOPT_BY_PART(Mask, operator<=(const Real& a, const Real& b), a.part[p] <= b.part[p])
GRAPHOPT_BY_PART(Mask, operator==(const Real& a, const Real& b), a.part[p] == b.part[p])
GRAPHOPT_BY_PART(Mask, operator&&(const Mask& a, const Mask& b), a.part[p] & b.part[p])
GRAPHOPT_BY_PART(Mask, operator||(const Mask& a, const Mask& b), a.part[p] | b.part[p])
GRAPHOPT_BY_PART(Mask, operator!(const Mask& a), ~a.part[p])
GRAPHOPT_BY_PART(Real, choose(const Mask& c, const Real& a, const Real& b),
                 c.part[p] < 0 ? a.part[p] : b.part[p])

// All ones is a NaN, so a NaN in `b` comes through by an `or`, and one in `a` by the comparison.
GRAPHOPT_INLINE Floats with_nan_of(Floats b, Floats x) { return Floats(Ints(x) | (b != b)); }
GRAPHOPT_BY_PART(Real, maximum(const Real& a, const Real& b),
                 with_nan_of(b.part[p], b.part[p] > a.part[p] ? b.part[p] : a.part[p]))
GRAPHOPT_BY_PART(Real, minimum(const Real& a, const Real& b),
                 with_nan_of(b.part[p], b.part[p] < a.part[p] ? b.part[p] : a.part[p]))

// Lane i takes the value of lane i ^ Distance.
template <int Distance> GRAPHOPT_INLINE Real swap_lanes(const Real& x) {
  Real result(0.0f);
  EACH_PART {
    const Floats source = x.part[p ^ Distance / kWidth];
#ifdef __clang__
    for (int i = 0; i < kWidth; ++i) result.part[p][i] = source[i ^ Distance % kWidth];
#else
    result.part[p] = __builtin_shuffle(source, lane_numbers() ^ Distance % kWidth);
#endif
  }
  return result;
}

template <class To, class From> GRAPHOPT_INLINE Vec<To> convert_lanes(const Vec<From>& x) {
  Vec<To> result;
  EACH_PART {
    Shorts narrow;
    if constexpr (is_same<From, bool>) {
      result.part[p] = Floats(x.part[p] & Ints(splat(1.0f)));
    } else if constexpr (is_same<To, float>) {
      __builtin_memcpy(&narrow, x.lanes + p * kWidth, sizeof narrow);
      if constexpr (is_same<From, Half>) result.part[p] = from_halves(narrow);
      else result.part[p] = Floats(__builtin_convertvector(narrow, Uints) << 16);
    } else {
      const Uints bits = Uints(x.part[p]), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      if constexpr (is_same<To, Half>) narrow = to_halves(x.part[p]);
      else narrow = __builtin_convertvector(rounded | Uints(x.part[p] != x.part[p]), Shorts);
      __builtin_memcpy(result.lanes + p * kWidth, &narrow, sizeof narrow);
    }
  }
  return result;
}

GRAPHOPT_INLINE bool check(bool holds, bool matters, Fault& fault) {
  if (matters && !holds) __atomic_store_n(&fault.raised, true, __ATOMIC_RELAXED);
  return holds;
}

}  // namespace
}  // namespace graphopt
