// Kernels are compiled with -fsanitize=thread, but linked to the hooks at the end of this file.
#include "memory.h"

#include <stdint.h>
#include <sys/mman.h>

#include <vector>

#include "cuda.h"

namespace emulator {
namespace {

// An int32 offset of 8-byte elements cannot leave the reservation, and so cannot go unseen.
constexpr size_t kMargin = size_t(1) << 35, kRedZone = 1 << 20;
constexpr int kSeveral = -2;

// Who touched a byte since the last barrier; for global memory, since the launch.
struct Touch {
  uint32_t epoch = 0;
  int writer = -1, reader = -1;
  bool ever_written = false;
};

struct Allocation {
  char* start;
  size_t bytes;
  bool writable;
  std::vector<Touch> touches;
};

char* const heap = static_cast<char*>(mmap(nullptr, 3 * kMargin, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t used;
std::vector<Allocation> allocations;
Allocation shared = {heap + kMargin - 2 * kRedZone, 0, true, {}};
bool checking;
uint32_t launch_epoch, barrier_epoch;
int block_base, thread;

void touch(Allocation& where, size_t offset, size_t bytes, bool writes) {
  const bool is_shared = &where == &shared;
  if (!where.writable) {
    if (writes) fail("a write to an input");
    return;
  }
  const uint32_t epoch = is_shared ? barrier_epoch : launch_epoch;
  const int me = block_base + thread;
  for (size_t at = offset; at < offset + bytes; ++at) {
    Touch& touch = where.touches[at];
    if (touch.epoch != epoch) touch = {epoch, -1, -1, touch.ever_written};
    const bool after_write = touch.writer != -1 && touch.writer != me;
    if (after_write || (writes && touch.reader != -1 && touch.reader != me))
      fail(is_shared ? "a race in shared memory" : "a race in global memory");
    if (!writes && !touch.ever_written)
      fail(is_shared ? "a race, or a read of shared memory that nothing wrote"
                     : "a read of global memory that nothing wrote");
    if (writes) touch.writer = me, touch.ever_written = true;
    else touch.reader = touch.reader == -1 || touch.reader == me ? me : kSeveral;
  }
}

void access(const void* address, size_t bytes, bool writes, size_t alignment) {
  const char* at = static_cast<const char*>(address);
  if (!checking || at < heap || at >= heap + 3 * kMargin) return;  // a thread's own variables
  if (reinterpret_cast<uintptr_t>(at) % alignment) fail("a misaligned access");
  const auto holds = [&](const Allocation& a) {
    return a.start <= at && at + bytes <= a.start + a.bytes;
  };
  if (holds(shared)) return touch(shared, at - shared.start, bytes, writes);
  for (Allocation& allocation : allocations)
    if (holds(allocation)) return touch(allocation, at - allocation.start, bytes, writes);
  fail(writes ? "a write out of bounds" : "a read out of bounds");
}

}  // namespace

char* allocate(size_t bytes, bool writable, size_t skew) {
  char* start = heap + kMargin + used + skew;
  used += (bytes + skew + 255) / 256 * 256 + kRedZone;
  memset(start, 0xff, bytes);
  allocations.push_back({start, bytes, writable, std::vector<Touch>(writable ? bytes : 0)});
  return start;
}

void release_all() {
  allocations.clear();
  used = 0;
}

char* block_memory() { return shared.start; }

void begin_launch() {
  ++launch_epoch;
  block_base = 0;
  checking = true;
}

void end_launch() { checking = false; }

void begin_block(size_t shared_bytes) {
  shared.bytes = shared_bytes;
  shared.touches.assign(shared_bytes, {});
  block_base += 1024;
  ++barrier_epoch;
}

void pass_barrier() { ++barrier_epoch; }
void switch_to(int next) { thread = next; }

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
