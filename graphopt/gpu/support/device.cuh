// A thread's vectors, and their way to and from memory in accesses of up to 16 bytes.
#pragma once

#define GRAPHOPT_DEVICE
#include "scalar.h"

#include <ptx.cuh>

#define EACH_LANE(count) _Pragma("unroll") for (int lane = 0; lane < (count); ++lane)
#define LANEWISE(T, count, element) from_lanes<T, count>([&](int lane) { return element; })

namespace graphopt {

static GRAPHOPT_INLINE uint32 multiply_high(uint32 a, uint32 b) { return __umulhi(a, b); }
static GRAPHOPT_INLINE uint64 multiply_high(uint64 a, uint64 b) { return __umul64hi(a, b); }

template <class T, int N> struct Vec {
  T lanes[N];
  Vec() = default;
  GRAPHOPT_INLINE explicit Vec(T x) { EACH_LANE(N) lanes[lane] = x; }
  GRAPHOPT_INLINE T operator[](int lane) const { return lanes[lane]; }
};

template <class T, int N, class Element>
GRAPHOPT_INLINE Vec<T, N> from_lanes(const Element& element) {
  Vec<T, N> result;
  EACH_LANE(N) result.lanes[lane] = element(lane);
  return result;
}

template <int Bytes> struct AccessOf { using Type = uint4; };
template <> struct AccessOf<8> { using Type = uint2; };
template <> struct AccessOf<4> { using Type = uint32; };
template <> struct AccessOf<2> { using Type = uint16; };
template <> struct AccessOf<1> { using Type = uint8; };

// A vector as it travels. Its lanes are taken apart only after any branch, so that a thread can
// have several loads in flight.
template <class T, int N> struct Packed {
  using Access = typename AccessOf<sizeof(T) * N>::Type;
  static constexpr int kCount = sizeof(T) * N / sizeof(Access);
  Access accesses[kCount];
};

template <class T, int N> GRAPHOPT_INLINE Packed<T, N> load_packed(const T* data) {
  using P = Packed<T, N>;
  P packed;
  EACH_LANE(P::kCount)
  packed.accesses[lane] = reinterpret_cast<const typename P::Access*>(data)[lane];
  return packed;
}

// These two count on an aligned address.
template <int N, class T> GRAPHOPT_INLINE Vec<T, N> load_lanes(const T* data, bool guard) {
  Packed<T, N> packed = {};
  if (guard) packed = load_packed<T, N>(data);
  return bit_cast<Vec<T, N>>(packed);
}

template <int N, class T> GRAPHOPT_INLINE void store_lanes(T* data, bool guard, Vec<T, N> value) {
  using P = Packed<T, N>;
  const P packed = bit_cast<P>(value);
  if (guard)
    EACH_LANE(P::kCount) reinterpret_cast<typename P::Access*>(data)[lane] = packed.accesses[lane];
}

// The lanes that are real, a bit for each. The others load as 0.
struct Span {
  uint32 bits;
  GRAPHOPT_INLINE bool holds(int lane) const { return bits >> lane & 1; }
};

template <int N, class Index> GRAPHOPT_INLINE Span span_of(Index first, Index last) {
  return {first < last ? (1u << int(last)) - (1u << int(first)) : 0};
}

GRAPHOPT_INLINE Span only_if(bool condition, Span span) { return {condition ? span.bits : 0}; }

template <int N> GRAPHOPT_INLINE Vec<bool, N> mask_of(Span span) {
  return LANEWISE(bool, N, span.holds(lane));
}

template <int N, class T> GRAPHOPT_INLINE bool is_whole(const T* data, Span span) {
  const bool aligned = reinterpret_cast<uint64>(data) % sizeof(typename Packed<T, N>::Access) == 0;
  return aligned && span.bits == (1u << N) - 1;
}

template <int N, class T> GRAPHOPT_INLINE Vec<T, N> load_lanes(const T* data, Span span) {
  Packed<T, N> packed = {};
  if (is_whole<N>(data, span)) packed = load_packed<T, N>(data);
  else if (span.bits)
    packed = bit_cast<Packed<T, N>>(LANEWISE(T, N, load_if(span.holds(lane), data, lane)));
  return bit_cast<Vec<T, N>>(packed);
}

template <int N, class T> GRAPHOPT_INLINE void store_lanes(T* data, Span span, Vec<T, N> value) {
  if (is_whole<N>(data, span)) store_lanes<N>(data, true, value);
  else if (span.bits) EACH_LANE(N) if (span.holds(lane)) data[lane] = value[lane];
}

// The value of the thread whose number differs from this one's by the bit `distance`.
template <class T> GRAPHOPT_INLINE T shuffle(T value, int distance) {
  if constexpr (sizeof(T) < 4) return T(__shfl_xor_sync(0xffffffff, int(value), distance));
  else return __shfl_xor_sync(0xffffffff, value, distance);
}

}  // namespace graphopt
