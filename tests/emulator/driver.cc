// A libcuda.so.1 that runs each cluster's threads as fibers, which meet at barriers and shuffles.
#include <elf.h>
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include <map>
#include <string>
#include <vector>

#include "cuda.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxFibers = kMaxPeers * kMaxThreads, kStackBytes = 1 << 17;
constexpr int kSharedByDefault = 48 << 10;
constexpr int kOrin = 87, kFirstWithClusters = 90;

struct Kernel {
  const char* name;
  Entry entry;
  unsigned max_threads, max_shared;
  std::vector<size_t> parameter_bytes;
};

enum State { kReady, kAtShuffle, kAtBarrier, kAtClusterBarrier, kDone };

struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  uint3 index;
  unsigned long long offered, received;
  int distance;
};

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  uint3 grid, block;
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// A launch as a CUDA graph keeps it: with a copy of each argument.
struct Recorded {
  LaunchConfig config;
  LaunchAttribute attribute;
  const Kernel* kernel;
  std::vector<std::string> arguments;
};

std::vector<Recorded> recorded;
std::map<std::string, Kernel> kernels;
std::string failure, launched, image;
int architecture, image_architecture, shared_limit, release;
Fiber all_fibers[kMaxFibers];
Fiber* fibers;  // of the block in hand
Fiber* current;
jmp_buf scheduler, abandon;
uint3 block;
const Kernel* running;
void** arguments;

void yield(State state) {
  current->state = state;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    running->entry(arguments);
    yield(kDone);
  }
}

// A fiber is made with ucontext, once, and switched with _longjmp, which makes no system call.
void resume(int thread) {
  static char* const stacks = static_cast<char*>(malloc(size_t(kMaxFibers) * kStackBytes));
  current = &fibers[thread];
  switch_to(block.y, thread);
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->resume, 1);
  current->started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + (current - all_fibers) * kStackBytes, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Runs a warp until all of it is done or at a barrier. Other warps are as far behind as can be.
void run_warp(int first, int count) {
  for (;;) {
    int shuffling = 0;
    for (int thread = first; thread < first + count; ++thread) {
      if (fibers[thread].state == kReady) resume(thread);
      shuffling += fibers[thread].state == kAtShuffle;
    }
    if (!shuffling) return;
    if (shuffling != kWarp) fail("a shuffle that part of the warp does not reach");
    for (int lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = fibers[first + lane];
      if (fiber.distance >= kWarp) fail("a shuffle beyond the warp");
      fiber.received = fibers[first + (lane ^ fiber.distance)].offered;
      fiber.state = kReady;
    }
  }
}

// Runs a block until it is done or at a cluster's barrier, and says which.
State run_block(int threads) {
  fibers = all_fibers + block.y * kMaxThreads;
  do {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = kReady;
    for (int first = 0; first < threads; first += kWarp)
      run_warp(first, std::min(kWarp, threads - first));
    for (int thread = 0; thread < threads; ++thread)
      if (fibers[thread].state != fibers[0].state)
        fail("a barrier that part of the block does not reach");
    pass_barrier();
  } while (fibers[0].state == kAtBarrier);
  if (fibers[0].state == kDone) end_block(block.y);
  return fibers[0].state;
}

void run_cluster(unsigned peers, int threads) {
  for (unsigned waiting = peers; waiting; pass_cluster_barrier()) {
    waiting = 0;
    for (block.y = 0; block.y < peers; ++block.y) waiting += run_block(threads) != kDone;
    if (waiting && waiting != peers) fail("a barrier that part of the cluster does not reach");
  }
}

}  // namespace

void add_kernel(const char* name, Entry entry, int max_threads,
                std::initializer_list<size_t> parameter_bytes) {
  kernels[name] = {name, entry, unsigned(max_threads), kSharedByDefault, parameter_bytes};
}

uint3 thread_index() { return current->index; }
uint3 block_index() { return block; }
void barrier() { yield(kAtBarrier); }

void cluster_barrier() {
  if (image_architecture < kFirstWithClusters) fail("a cluster's barrier in code for an older GPU");
  yield(kAtClusterBarrier);
}

unsigned long long exchange(unsigned long long bits, int distance) {
  current->offered = bits;
  current->distance = distance;
  yield(kAtShuffle);
  return current->received;
}

void fail(const char* what) {
  failure = std::string(what) + " in " + running->name;
  _longjmp(abandon, 1);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// The names of the kernels launched since it was last called.
const char* take_launches() {
  static std::string taken;
  taken = launched;
  launched.clear();
  return taken.c_str();
}

void choose_gpu(int number, int shared_kib, int driver_release) {
  release = driver_release;
  image.clear();
  architecture = number;
  shared_limit = shared_kib << 10;
}

const char* last_image() { return image.c_str(); }

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char** text) { return *text = failure.c_str(), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal != 0; }
int cuDriverGetVersion(int* version) { return *version = release, 0; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> attributes = {
      {16, 100}, {75, architecture / 10}, {76, architecture % 10}, {97, shared_limit},
      {120, architecture >= kFirstWithClusters}};
  return *value = attributes.at(attribute), 0;
}

int cuLibraryLoadData(void** library, const char* code, void*, void*, unsigned, void*, void*,
                      unsigned) {
  *library = nullptr;
  const bool is_cubin = !memcmp(code, ELFMAG, SELFMAG);
  int target;
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(code);
  if (is_cubin) target = header->e_flags >> (header->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
  else if (const char* line = strstr(code, ".target sm_")) target = atoi(strchr(line, '_') + 1);
  else return failure = "the image is neither a cubin nor PTX", 1;
  image_architecture = target;
  image = "sm_" + std::to_string(target) + (is_cubin ? ".cubin" : ".ptx");
  failure = image + " does not run on this GPU";
  const bool kin = target / 10 == architecture / 10 && (target == kOrin) == (architecture == kOrin);
  return target > architecture || (is_cubin && !kin);
}

int cuLibraryGetKernel(Kernel** kernel, void*, const char* name) {
  failure = std::string("no kernel is named ") + name;
  return kernels.count(name) ? (*kernel = &kernels[name], 0) : 1;
}

int cuKernelSetAttribute(int attribute, int value, Kernel* kernel, int) {
  failure = "an invalid kernel attribute";
  return attribute == 8 && value <= shared_limit ? (kernel->max_shared = value, 0) : 1;
}

int cuMemcpyDtoDAsync_v2(char* target, const char* source, size_t bytes, void*) {
  memcpy(target, source, bytes);
  mark_written(target);
  return 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, void** parameters, void**) {
  const auto [x, y, z] = config->block;
  const unsigned clusters = config->grid.x, peers = config->grid.y;
  running = kernel;
  arguments = parameters;
  note_launch(kernel->name);
  Recorded& record = recorded.emplace_back(Recorded{*config, *config->attributes, kernel});
  for (size_t i = 0; i < kernel->parameter_bytes.size(); ++i)
    record.arguments.emplace_back(static_cast<char*>(parameters[i]), kernel->parameter_bytes[i]);
  if (_setjmp(abandon)) {
    for (Fiber& fiber : all_fibers) fiber.started = false;
    end_launch();
    return 1;
  }
  const unsigned threads = x * y * z;
  if (!clusters || !threads || threads > kernel->max_threads || z > 64)
    fail("an invalid block shape");
  if (config->shared_bytes > kernel->max_shared) fail("too much shared memory");
  const unsigned* shape = config->attribute_count ? config->attributes->value : nullptr;
  const bool is_cluster = shape && config->attributes->id == 4 && architecture >= kFirstWithClusters &&
                          shape[0] == 1 && shape[1] == peers && shape[2] == 1;
  if (peers > kMaxPeers || (shape ? !is_cluster : peers != 1)) fail("an invalid cluster");
  for (unsigned peer = 0; peer < peers; ++peer)
    for (unsigned t = 0; t < threads; ++t)
      all_fibers[peer * kMaxThreads + t].index = {t % x, t / x % y, t / x / y};
  begin_launch();
  for (block.x = clusters; block.x-- > 0;) {  // backwards: blocks run in no promised order
    begin_cluster(peers, config->shared_bytes);
    run_cluster(peers, threads);
  }
  end_launch();
  return 0;
}
}

void emulator::note_launch(const char* name) { launched += std::string(name) + " "; }
void emulator::forget_launches() { recorded.clear(); }

const char* emulator::replay_launches() {
  std::vector<Recorded> graph;
  graph.swap(recorded);  // the launches record themselves again
  for (Recorded& launch : graph) {
    std::vector<void*> parameters;
    for (std::string& bytes : launch.arguments) parameters.push_back(bytes.data());
    launch.config.attributes = &launch.attribute;
    if (cuLaunchKernelEx(&launch.config, launch.kernel, parameters.data(), nullptr))
      return failure.c_str();
  }
  return nullptr;
}
