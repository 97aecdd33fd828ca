// One run of a custom op, as a generated launcher sees it.
#pragma once

#include "scalar.h"

struct OrtKernelContext;
struct OrtStatus;
struct OrtValue;

namespace graphopt {

struct Kernel;

constexpr int kMaxRank = 12;

struct Memory {
  void* data;
  int64 bytes;
};

struct Input : Memory {
  int64 dims[kMaxRank];
};

// What the device allows: the bytes of shared memory in a block, and the blocks in a cluster.
struct Limits {
  int64 shared, cluster;
};

// After the first failure, every member does nothing and `failed` says so.
class Call {
 public:
  Call(const Kernel& kernel, OrtKernelContext* context) : kernel_(kernel), context_(context) {}
  OrtStatus* finish();

  bool failed() const { return status_ != nullptr; }
  bool require(bool condition, const char* complaint);

  Input input(int index, int rank);
  Memory output(int index, const int64* dims, int rank);
  void* scratch(int64 bytes);

  // An input's elements: a copy of them if the caller has bound an output to their memory, as
  // streaming models do with their state.
  const void* apart(Memory input, const Memory* outputs, int count);

  // Runs `body(begin, end, fault)` over all the tasks. `work` is about one per element.
  template <class Body> GRAPHOPT_INLINE void run(int64 tasks, int64 work, const Body& body) {
    require(attempt(tasks, work, body),
            "an index is out of range, or an integer is divided by zero");
  }

  // The same, but a check that fails in the body is no error: it returns false.
  template <class Body> GRAPHOPT_INLINE bool attempt(int64 tasks, int64 work, const Body& body) {
    const auto range = [](const void* closure, int64 begin, int64 end, Fault& fault) {
      (*static_cast<const Body*>(closure))(begin, end, fault);
    };
    return run_ranges(tasks, work, range, &body);
  }

  struct Geometry {
    int64 clusters, peers, x, y, z, shared_bytes;
  };

  template <class... Arguments>
  GRAPHOPT_INLINE void launch(int function, const Geometry& geometry, Arguments... arguments) {
    void* pointers[] = {&arguments...};
    launch_packed(function, geometry, pointers);
  }

  struct Matrices {
    const void* data;
    int64 count, rows, columns;
  };

  void multiply(const Matrices& left, const Matrices& right, bool transposed,
                const Matrices& result);

  // What this run's random operators read: the key, the run's number and the counter's mask.
  const uint64* draws_on_host();
  const uint64* draws_on_device(int function);  // which calls begin_draws

  Limits limits() const;
  bool aligned() const { return address_bits_ % 16 == 0; }  // is every tensor on the device so far

 private:
  using Range = void (*)(const void*, int64, int64, Fault&);
  bool run_ranges(int64 tasks, int64 work, Range range, const void* closure);
  void launch_packed(int function, const Geometry& geometry, void** arguments);
  OrtStatus* allocate_on_stream(int64 bytes, void** data);
  void* copied(Memory source);
  bool get_stream(void** stream);
  bool read_shape(OrtValue* value, int rank, int64* dims);
  bool succeeded(OrtStatus* status);

  static constexpr int kMaxScratch = 512;
  const Kernel& kernel_;
  OrtKernelContext* context_;
  OrtStatus* status_ = nullptr;
  uint64 address_bits_ = 0;
  uint64 draws_[3];
  int scratch_count_ = 0;
  void* scratch_[kMaxScratch];
  const void* originals_[kMaxScratch];  // of the scratch buffers that are copies of inputs
};

// numerator * 2^64 / size, for a numerator below the size. The compiler's own division of 128 bits
// is in a runtime library that is not linked.
inline uint64 binary_fraction(uint64 numerator, uint64 size) {
  const int room = __builtin_clzll(size);
  uint64 digits = 0;
  for (int left = 64; left > 0; left -= room) {
    const int step = minimum(room, left);
    numerator <<= step;
    digits = digits << step | numerator / size;
    numerator %= size;
  }
  return digits;
}

template <class Index> GRAPHOPT_INLINE Divisor<Index> divisor(int64 size) {
  if (size < 2) return {1, 1, 0};  // nothing is ever divided by 0 but padding
  const int shift = 64 - __builtin_clzll(size - 1);
  const uint64 excess = (uint64(1) << shift) - size;
  if constexpr (sizeof(Index) == 4) return {Index(size), uint32((excess << 32) / size + 1), shift};
  else return {size, binary_fraction(excess, size) + 1, shift};
}

}  // namespace graphopt
