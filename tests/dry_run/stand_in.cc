// NVIDIA's runtime, driver, cuBLAS and cuDNN, as far as onnxruntime's CUDA provider must be answered.
// Nothing is computed. Every entry point that is not here is generated, and reports success.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include <string>
#include <unordered_map>

namespace {

constexpr size_t kDeviceBytes = size_t(16) << 30;
constexpr int kMultiprocessors = 40, kSharedBytes = 64 << 10;

int architecture = 90, driver_release = 13000;
std::string events;

// The provider registers its kernels while it is still being loaded.
std::unordered_map<const void*, const char*>& names() {
  static auto* map = new std::unordered_map<const void*, const char*>;
  return *map;
}

void record(const char* kind, const char* what) { events += std::string(kind) + " " + what + "\n"; }

cudaError_t record_launch(const void* kernel) {
  const auto found = names().find(kernel);
  record("launch", found == names().end() ? "unknown" : found->second);
  return cudaSuccess;
}

template <class T, class Value> cudaError_t answer(T* place, Value value) {
  *place = (T)value;
  return cudaSuccess;
}

template <class T> cudaError_t any_handle(T* place) { return answer(place, &events); }

cudaError_t zeroed(void** place, size_t bytes) {
  constexpr size_t kAlignment = 256;
  const size_t start = size_t(calloc(bytes + kAlignment, 1));
  return answer(place, start / kAlignment * kAlignment + kAlignment);
}

int device_attribute(int which) {
  if (which == cudaDevAttrComputeCapabilityMajor) return architecture / 10;
  if (which == cudaDevAttrComputeCapabilityMinor) return architecture % 10;
  if (which == cudaDevAttrClusterLaunch) return architecture >= 90;
  if (which == cudaDevAttrMultiProcessorCount) return kMultiprocessors;
  if (which == cudaDevAttrWarpSize) return 32;
  return which == cudaDevAttrMaxThreadsPerBlock ? 1024 : kSharedBytes;
}

}  // namespace

extern "C" {

void choose_gpu(int number, int release) { architecture = number, driver_release = release; }
void record_call(const char* function) { record("launch", function); }

const char* take_events() {
  static std::string taken;
  taken.clear();
  taken.swap(events);
  return taken.c_str();
}

void* __cudaRegisterFatBinary(void* image) { return image; }
void __cudaRegisterFunction(void*, const void* stub, char*, const char* name) { names()[stub] = name; }
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return answer(kernel, stub); }
cudaError_t __cudaLaunchKernel(const void* kernel) { return record_launch(kernel); }

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t) {
  return record_launch(kernel);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* kernel, void**) {
  return record_launch(kernel);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  memmove(to, from, bytes);
  if (kind == cudaMemcpyHostToDevice) record("copy", "to-device");
  if (kind == cudaMemcpyDeviceToHost) record("copy", "to-host");
  if (kind == cudaMemcpyDeviceToDevice) record("copy", "on-device");
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMalloc(void** place, size_t bytes) { return zeroed(place, bytes); }
cudaError_t cudaMallocHost(void** place, size_t bytes) { return zeroed(place, bytes); }
cudaError_t cudaHostAlloc(void** place, size_t bytes, unsigned) { return zeroed(place, bytes); }

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return answer(available, *total = kDeviceBytes);
}

cudaError_t cudaGetDevice(int* ordinal) { return answer(ordinal, 0); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaDriverGetVersion(int* release) { return answer(release, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* release) { return answer(release, CUDART_VERSION); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, device_attribute(which));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  memset(gpu, 0, sizeof *gpu);
  gpu->major = architecture / 10, gpu->minor = architecture % 10;
  gpu->multiProcessorCount = kMultiprocessors, gpu->warpSize = 32;
  gpu->totalGlobalMem = kDeviceBytes;
  gpu->sharedMemPerBlock = gpu->sharedMemPerBlockOptin = kSharedBytes;
  gpu->sharedMemPerMultiprocessor = kSharedBytes;
  gpu->maxThreadsPerBlock = gpu->maxThreadsPerMultiProcessor = 1024;
  for (int axis = 0; axis < 3; ++axis) gpu->maxThreadsDim[axis] = 1024;
  for (int axis = 0; axis < 3; ++axis) gpu->maxGridSize[axis] = axis ? 65535 : 2147483647;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  memset(kernel, 0, sizeof *kernel);
  kernel->binaryVersion = kernel->ptxVersion = architecture;
  return answer(&kernel->maxThreadsPerBlock, 1024);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 1);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* state) {
  return answer(state, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return any_handle(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return any_handle(event); }

int cublasCreate_v2(void** handle) { return any_handle(handle); }
int cublasLtCreate(void** handle) { return any_handle(handle); }
int cublasGetMathMode(void*, int* mode) { return answer(mode, 0); }

int cudnnCreate(void** handle) { return any_handle(handle); }
int cudnnBackendCreateDescriptor(int, void** descriptor) { return any_handle(descriptor); }
size_t cudnnGetVersion() { return 91500; }

// cuDNN's front end is to find one engine for each convolution, with no workspace and no notes.
int cudnnBackendGetAttribute(void*, int, int type, int64_t room, int64_t* found, void* values) {
  constexpr int kInt64 = 3, kDescriptor = 15;
  if (found) *found = type == kInt64 || type == kDescriptor;
  if (values && room && type == kInt64) *static_cast<int64_t*>(values) = 0;
  else if (values && room && type != kDescriptor) *static_cast<int32_t*>(values) = 0;
  return 0;
}

// The driver, for graphopt's library.
int cuDriverGetVersion(int* release) { return answer(release, driver_release); }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal; }  // which fails after the first
int cuDeviceGetAttribute(int* value, int which, int) { return answer(value, device_attribute(which)); }
int cuLibraryLoadData(void** library) { return any_handle(library); }
int cuLibraryGetKernel(const char** kernel, void*, const char* name) { return answer(kernel, name); }
int cuKernelSetAttribute() { return 0; }
int cuMemcpyDtoDAsync_v2() { return record("copy", "on-device"), 0; }
int cuLaunchKernelEx(const void*, const char* name) { return record("kernel", name), 0; }
}
