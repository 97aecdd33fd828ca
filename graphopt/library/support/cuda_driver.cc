#include "cuda_driver.h"

#include <stdlib.h>

#include "system.h"

namespace graphopt {
namespace {

constexpr int kComputeMajor = 75, kComputeMinor = 76, kSharedPerBlockOptIn = 97;  // of a device
constexpr int kMultiprocessors = 16, kHasClusters = 120;                          // of a device
constexpr int kClusterShape = 4;                                                  // of a launch
constexpr int kMaxDynamicShared = 8;                                              // of a kernel
constexpr int kMostGpus = 64;
constexpr int kOrin = 87;  // a Tegra, which shares its major version with desktop GPUs

// A cluster of eight is portable, except to a slice of a GPU that has too few multiprocessors.
constexpr int kFirstWithClusters = 90, kPortableCluster = 8, kRoomForClusters = 16;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  int (*cuInit)(unsigned);
  int (*cuGetErrorString)(int, const char**);
  int (*cuDeviceGet)(int*, int);
  int (*cuDeviceGetAttribute)(int*, int, int);
  int (*cuLibraryLoadData)(void**, const void*, void*, void*, unsigned, void*, void*, unsigned);
  int (*cuLibraryGetKernel)(void**, void*, const char*);
  int (*cuKernelSetAttribute)(int, int, void*, int);
  int (*cuMemcpyDtoDAsync_v2)(void*, const void*, size_t, void*);
  int (*cuLaunchKernelEx)(const LaunchConfig*, void*, void**, void**);
  int release;  // of CUDA: 12080 for 12.8
} driver;

struct Loaded {
  const Operator* op;
  int device;
  DeviceKernels kernels;
  const Image* image;
  void* library;
  Loaded* next;
};

Loaded* loaded;

const char* message(int result) {
  const char* text = nullptr;
  if (result != 0 && driver.cuGetErrorString(result, &text) != 0) text = "unknown CUDA error";
  return text;
}

#define CHECK(call) \
  if (const char* error = message(driver.call)) return error

const char* open_driver() {
  if (driver.cuLaunchKernelEx) return nullptr;
  void* handle = system::open_cuda_driver();
  if (!handle) return "the NVIDIA driver is not installed";
  driver.release = kCudaRelease;
  if (void* ask = system::find_symbol(handle, "cuDriverGetVersion"))
    reinterpret_cast<int (*)(int*)>(ask)(&driver.release);
#define FIND(name)                                                                         \
  driver.name = reinterpret_cast<decltype(driver.name)>(system::find_symbol(handle, #name)); \
  if (!driver.name) return "the NVIDIA driver is too old: it lacks " #name
  FIND(cuInit);
  FIND(cuGetErrorString);
  FIND(cuDeviceGet);
  FIND(cuDeviceGetAttribute);
  FIND(cuLibraryLoadData);
  FIND(cuLibraryGetKernel);
  FIND(cuKernelSetAttribute);
  FIND(cuMemcpyDtoDAsync_v2);
  FIND(cuLaunchKernelEx);
#undef FIND
  return nullptr;
}

// PTX runs on anything as new or newer. Machine code does so within its own major version, but
// does not pass between a Tegra and the desktop GPUs.
bool runs_on(const Image& image, int architecture) {
  if (image.architecture > architecture) return false;
  if (image.is_ptx || image.architecture == architecture) return true;
  return image.architecture / 10 == architecture / 10 && image.architecture != kOrin &&
         architecture != kOrin;
}

// A driver takes machine code from any compiler of its own major release, but no newer PTX.
bool can_load(const Image& image) {
  return driver.release >= (image.is_ptx ? kCudaRelease : kCudaRelease / 1000 * 1000);
}

const Image* best_image(const Operator& op, int architecture) {
  const Image* best = nullptr;
  for (const Image& image : op.images) {
    const bool better = !best || (best->is_ptx != image.is_ptx
                                      ? best->is_ptx
                                      : image.architecture > best->architecture);
    if (better && runs_on(image, architecture) && can_load(image)) best = &image;
  }
  return best;
}

const char* find_image(const Operator& op, int device, const Image** image) {
  int major, minor;
  CHECK(cuDeviceGetAttribute(&major, kComputeMajor, device));
  CHECK(cuDeviceGetAttribute(&minor, kComputeMinor, device));
  if ((*image = best_image(op, major * 10 + minor))) return nullptr;
  for (const Image& each : op.images)
    if (runs_on(each, major * 10 + minor)) return "the NVIDIA driver is older than their compiler";
  return "a GPU is older than those that they were built for (see --arch)";
}

// Several ops share an image, and a library serves every device.
const char* load_library(Loaded& entry) {
  for (const Loaded* earlier = loaded; earlier; earlier = earlier->next) {
    if (earlier->image == entry.image) {
      entry.library = earlier->library;
      return nullptr;
    }
  }
  return message(driver.cuLibraryLoadData(&entry.library, entry.image->code, nullptr, nullptr, 0,
                                          nullptr, nullptr, 0));
}

const char* load(Loaded& entry) {
  const Operator& op = *entry.op;
  if (const char* error = open_driver()) return error;
  int device, shared, multiprocessors, has_clusters;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, entry.device));
  if (const char* error = find_image(op, device, &entry.image)) return error;
  CHECK(cuDeviceGetAttribute(&shared, kSharedPerBlockOptIn, device));
  CHECK(cuDeviceGetAttribute(&multiprocessors, kMultiprocessors, device));
  CHECK(cuDeviceGetAttribute(&has_clusters, kHasClusters, device));
  const bool clusters = has_clusters && entry.image->architecture >= kFirstWithClusters &&
                        multiprocessors >= kRoomForClusters;
  entry.kernels.limits = {shared, clusters ? kPortableCluster : 1};
  if (const char* error = load_library(entry)) return error;
  void** function = entry.kernels.functions;
  for (const char* name : op.functions) {
    CHECK(cuLibraryGetKernel(function, entry.library, name));
    CHECK(cuKernelSetAttribute(kMaxDynamicShared, shared, *function++, device));
  }
  return nullptr;
}

const char* find_or_load(const Operator& op, int device, const DeviceKernels** kernels) {
  Loaded* entry = loaded;
  while (entry && (entry->op != &op || entry->device != device)) entry = entry->next;
  if (!entry) {
    entry = static_cast<Loaded*>(malloc(sizeof(Loaded) + op.functions.count * sizeof(void*)));
    if (!entry) return "out of memory";
    *entry = {&op, device, {reinterpret_cast<void**>(entry + 1), {}}, nullptr, nullptr, loaded};
    if (const char* error = load(*entry)) {
      free(entry);
      return error;
    }
    loaded = entry;
  }
  *kernels = &entry->kernels;
  return nullptr;
}

}  // namespace

const char* survey_gpus(int* count) {
  system::Lock lock;
  *count = 0;
  const char* obstacle = open_driver();
  if (!driver.cuDeviceGet || driver.cuInit(0) != 0) return nullptr;
  // Every op that has images has them for the same GPUs.
  const Operator* op = kOperators.begin();
  while (op != kOperators.end() && !op->cuda) ++op;
  const Image* image;
  for (int device; *count < kMostGpus && driver.cuDeviceGet(&device, *count) == 0; ++*count)
    if (!obstacle && op != kOperators.end()) obstacle = find_image(*op, device, &image);
  return *count && op != kOperators.end() ? obstacle : nullptr;
}

const char* load_kernels(const Operator& op, int device, const DeviceKernels** kernels) {
  system::Lock lock;
  return find_or_load(op, device, kernels);
}

const char* launch_kernel(void* function, const Call::Geometry& geometry, void* stream,
                          void** arguments) {
  if (geometry.clusters > 0x7fffffff) return "the tensor needs more blocks than a grid has";
  const unsigned peers = geometry.peers;
  LaunchAttribute cluster = {kClusterShape, {1, peers, 1}};
  const LaunchConfig config = {{unsigned(geometry.clusters), peers, 1},
                               {unsigned(geometry.x), unsigned(geometry.y), unsigned(geometry.z)},
                               unsigned(geometry.shared_bytes),
                               stream,
                               &cluster,
                               peers > 1};
  return message(driver.cuLaunchKernelEx(&config, function, arguments, nullptr));
}

const char* copy_on_device(void* target, Memory source, void* stream) {
  return message(driver.cuMemcpyDtoDAsync_v2(target, source.data, source.bytes, stream));
}

}  // namespace graphopt
