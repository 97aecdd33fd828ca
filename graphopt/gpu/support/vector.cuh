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

template <int N> GRAPHOPT_INLINE Vec<Half, N> to_halves(Vec<float, N> x) {
  return bit_cast<Vec<Half, N>>(LANEWISE(uint32, N / 2, to_halves(x[2 * lane], x[2 * lane + 1])));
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

// The lanes that are real, a bit for each.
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

template <int N, class T> GRAPHOPT_INLINE Packed<T, N> load_each(const T* data, Span span) {
  return bit_cast<Packed<T, N>>(LANEWISE(T, N, load_if(span.holds(lane), data, lane)));
}

template <int N, class T> GRAPHOPT_INLINE Vec<T, N> load_lanes(const T* data, Span span) {
  Packed<T, N> packed = {};
  if (is_whole<N>(data, span)) packed = load_packed<T, N>(data);
  else if (span.bits) packed = load_each<N>(data, span);
  return bit_cast<Vec<T, N>>(packed);
}

template <int N, class T> GRAPHOPT_INLINE void store_lanes(T* data, Span span, Vec<T, N> value) {
  if (is_whole<N>(data, span)) store_lanes<N>(data, true, value);
  else if (span.bits) EACH_LANE(N) if (span.holds(lane)) data[lane] = value[lane];
}

// These two read an aligned tensor of `size` elements. They take whole vectors wherever those lie
// within it, so that the lanes which are not real hold a neighbour's elements.

// For an offset that is a multiple of N.
template <int N, class T>
GRAPHOPT_INLINE Vec<T, N> load_ragged(const T* data, int32 offset, int32 size, Span span) {
  Packed<T, N> packed = {};
  if (span.bits && offset <= size - N) packed = load_packed<T, N>(data + offset);
  else if (span.bits) packed = load_each<N>(data + offset, span);
  return bit_cast<Vec<T, N>>(packed);
}

// The bytes of two vectors, from byte number `skipped` on. Registers cannot be indexed at run time,
// so it goes a bit of that number at a time.
template <class P> GRAPHOPT_INLINE P straddling(P low, P high, uint32 skipped) {
  constexpr int kWords = sizeof(P) / 4;
  struct Pair { P low, high; };
  auto words = bit_cast<Vec<uint32, 2 * kWords>>(Pair{low, high});
#pragma unroll
  for (int step = kWords / 2; step; step /= 2)
    EACH_LANE(kWords + step) words.lanes[lane] = choose(skipped & 4 * step, words[lane + step], words[lane]);
  return bit_cast<P>(
      LANEWISE(uint32, kWords, __funnelshift_r(words[lane], words[lane + 1], 8 * skipped)));
}

// For any offset.
template <int N, class T>
GRAPHOPT_INLINE Vec<T, N> load_skewed(const T* data, int32 offset, int32 size, Span span) {
  const int32 skew = offset & (N - 1), start = offset - skew;
  Packed<T, N> packed = {};
  if (span.bits && start >= 0 && start <= size - 2 * N) {
    packed = load_packed<T, N>(data + start);
    if (skew) packed = straddling(packed, load_packed<T, N>(data + start + N), skew * sizeof(T));
  } else if (span.bits) {
    packed = load_each<N>(data + offset, span);
  }
  return bit_cast<Vec<T, N>>(packed);
}

// The value of the thread whose number differs from this one's by the bit `distance`.
template <class T> GRAPHOPT_INLINE T shuffle(T value, int distance) {
  if constexpr (sizeof(T) < 4) return T(__shfl_xor_sync(0xffffffff, int(value), distance));
  else return __shfl_xor_sync(0xffffffff, value, distance);
}

// Of all the lanes of all the threads in a warp. Each of them gets it.
template <int N> GRAPHOPT_INLINE Vec<float, N> warp_sum(Vec<float, N> x) {
  float total = x[0];
  EACH_LANE(N - 1) total += x[lane + 1];
#pragma unroll
  for (int distance = 16; distance; distance /= 2) total += shuffle(total, distance);
  return Vec<float, N>(total);
}

}  // namespace graphopt
