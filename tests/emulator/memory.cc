// Kernels are compiled with -fsanitize=thread, but linked to the hooks at the end of this file.
#include "memory.h"

#include <stdint.h>
#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "cuda.h"

namespace emulator {
namespace {

// An int32 offset of 8-byte elements cannot leave the reservation, and so cannot go unseen.
constexpr size_t kMargin = size_t(1) << 35, kRedZone = 1 << 20;
constexpr int kSeveral = -2;

// Who touched a byte in this epoch: the time since those who may race for it last met.
struct Touch {
  uint32_t epoch = 0;
  int writer = -1, reader = -1;

  bool races(uint32_t now, int me, bool writes) {
    if (epoch != now) *this = {now};
    if ((writer != -1 && writer != me) || (writes && reader != -1 && reader != me)) return true;
    if (writes) writer = me;
    else reader = reader == -1 || reader == me ? me : kSeveral;
    return false;
  }
};

struct Byte {
  Touch by_thread;
  bool ever_written = false;
};

struct Allocation {
  char* start;
  size_t size;
  std::vector<Byte> bytes;  // empty for an input
  std::vector<Touch> by_block;  // for shared memory, which a cluster's other blocks can read

  bool holds(const char* at, size_t count) const { return start <= at && at + count <= start + size; }
};

// Shared, so that reserving it does not count against a limit on the process's data.
char* const heap = static_cast<char*>(mmap(nullptr, 3 * kMargin, PROT_READ | PROT_WRITE,
                                           MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t used;
std::vector<Allocation> allocations;
Allocation shared[kMaxPeers];
bool checking;
uint32_t launch_epoch, barrier_epoch, cluster_epoch;
int first_thread, peer, thread;  // the first of the cluster's, among all of the launch's

void touch_global(Allocation& where, size_t offset, bool writes) {
  if (where.bytes.empty()) {
    if (writes) fail("a write to an input");
    return;
  }
  Byte& byte = where.bytes[offset];
  if (byte.by_thread.races(launch_epoch, first_thread + peer * kMaxThreads + thread, writes))
    fail("a race in global memory");
  if (!(byte.ever_written |= writes)) fail("a read of global memory that nothing wrote");
}

void touch_shared(int owner, size_t offset, bool writes) {
  Byte& byte = shared[owner].bytes[offset];
  if (owner == peer && byte.by_thread.races(barrier_epoch, thread, writes))
    fail("a race in shared memory");
  if (shared[owner].by_block[offset].races(cluster_epoch, peer, writes))
    fail("a race between the blocks of a cluster");
  if (!(byte.ever_written |= writes)) fail("a race, or a read of shared memory that nothing wrote");
}

void access(const void* address, size_t count, bool writes, size_t alignment) {
  const char* at = static_cast<const char*>(address);
  if (!checking || at < heap || at >= heap + 3 * kMargin) return;  // a thread's own variables
  if (reinterpret_cast<uintptr_t>(at) % alignment) fail("a misaligned access");
  for (int owner = 0; owner < kMaxPeers; ++owner) {
    if (!shared[owner].holds(at, count)) continue;
    for (size_t i = 0; i < count; ++i) touch_shared(owner, at + i - shared[owner].start, writes);
    return;
  }
  for (Allocation& allocation : allocations) {
    if (!allocation.holds(at, count)) continue;
    for (size_t i = 0; i < count; ++i) touch_global(allocation, at + i - allocation.start, writes);
    return;
  }
  fail(writes ? "a write out of bounds" : "a read out of bounds");
}

Allocation& allocation_at(const char* start) {
  return *std::find_if(allocations.begin(), allocations.end(),
                       [&](const Allocation& each) { return each.start == start; });
}

}  // namespace

char* allocate(size_t bytes, bool writable, size_t skew) {
  char* start = heap + kMargin + used + skew;
  used += (bytes + skew + 255) / 256 * 256 + kRedZone;
  memset(start, 0xff, bytes);
  allocations.push_back({start, bytes, std::vector<Byte>(writable ? bytes : 0)});
  return start;
}

void mark_written(const char* start) {
  Allocation& allocation = allocation_at(start);
  allocation.bytes.assign(allocation.size, {{}, true});
}

bool is_readable(const char* start, size_t bytes) {
  for (const Allocation& each : allocations) {
    if (each.start != start || each.size < bytes) continue;
    const auto end = each.bytes.begin() + std::min(bytes, each.bytes.size());
    return std::all_of(each.bytes.begin(), end, [](Byte byte) { return byte.ever_written; });
  }
  return !bytes;
}

void release_all() {
  allocations.clear();
  used = 0;
}

char* block_memory(int peer) { return heap + kMargin - 2 * kRedZone * (peer + 1); }

void begin_launch() {
  ++launch_epoch;
  first_thread = 0;
  checking = true;
}

void end_launch() { checking = false; }

void begin_cluster(int peers, size_t shared_bytes) {
  for (int peer = 0; peer < kMaxPeers; ++peer) {
    const size_t size = peer < peers ? shared_bytes : 0;
    shared[peer] = {block_memory(peer), size, std::vector<Byte>(size), std::vector<Touch>(size)};
  }
  first_thread += kMaxPeers * kMaxThreads;
  pass_cluster_barrier();
}

void end_block(int peer) { shared[peer].size = 0; }
void pass_barrier() { ++barrier_epoch; }
void pass_cluster_barrier() { ++barrier_epoch, ++cluster_epoch; }
void switch_to(int next_peer, int next_thread) { peer = next_peer, thread = next_thread; }

}  // namespace emulator

#define HOOKS(bytes)                                                                         \
  void __tsan_read##bytes(void* at) { emulator::access(at, bytes, false, bytes); }           \
  void __tsan_write##bytes(void* at) { emulator::access(at, bytes, true, bytes); }           \
  void __tsan_unaligned_read##bytes(void* at) { emulator::access(at, bytes, false, bytes); } \
  void __tsan_unaligned_write##bytes(void* at) { emulator::access(at, bytes, true, bytes); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { emulator::access(at, bytes, false, 1); }
void __tsan_write_range(void* at, size_t bytes) { emulator::access(at, bytes, true, 1); }
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_init() {}
}
