// Serves an unchanged library's CUDA ops on onnxruntime's CPU provider. It stands between the
// two, and gives the library tensors in the emulated device's memory.
#include <dlfcn.h>
#include <string.h>

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "memory.h"
#include "ort_api.h"

namespace {

constexpr ort::Slot<60, ort::Status, ort::Shape, int*> GetTensorElementType;
constexpr ort::Slot<64, ort::Status, ort::Shape, size_t*> GetTensorShapeElementCount;
constexpr size_t kElementBytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};

struct Relabelled : OrtCustomOp {
  const OrtCustomOp* original;
};

struct Node {
  const OrtCustomOp* op;
  void* kernel;
};

struct Copy {
  void* host;
  char* device;
  size_t bytes;
};

const OrtApi* real;
OrtApi proxy;
std::string library;
std::deque<Relabelled> ops;
std::deque<std::vector<char>> lasting;
const OrtCustomOp* running;
enum { kDeviceInput, kHostInput, kOutput } next_tensor;
std::vector<Copy> inputs, outputs;
std::vector<std::vector<int64_t>> output_shapes;
bool misalign, replaying;

const OrtCustomOp* original(const OrtCustomOp* op) {
  return static_cast<const Relabelled*>(op)->original;
}

OrtStatus* get_input(OrtKernelContext* context, size_t index, OrtValue** value) {
  const bool on_host = running->GetInputMemoryType(running, index) == ort::kMemoryHostInput;
  next_tensor = on_host ? kHostInput : kDeviceInput;
  return ort::KernelContext_GetInput(real, context, index, value);
}

OrtStatus* get_output(OrtKernelContext* context, size_t index, const int64_t* dims, size_t rank,
                      OrtValue** value) {
  next_tensor = kOutput;
  output_shapes.emplace_back(dims, dims + rank);
  return ort::KernelContext_GetOutput(real, context, index, dims, rank, value);
}

OrtStatus* get_data(OrtValue* value, void** data) {
  ort::GetTensorMutableData(real, value, data);
  if (next_tensor == kHostInput) return nullptr;
  ort::Shape shape;
  size_t count;
  int type;
  ort::GetTensorTypeAndShape(real, value, &shape);
  GetTensorShapeElementCount(real, shape, &count);
  GetTensorElementType(real, shape, &type);
  ort::ReleaseTensorTypeAndShapeInfo(real, shape);
  const size_t size = kElementBytes[type], bytes = count * size;
  char* device = emulator::allocate(bytes, next_tensor == kOutput, misalign ? size : 0);
  if (next_tensor == kOutput) {
    for (const Copy& input : inputs)  // an output that is bound to an input's memory stays so
      if (input.host == *data && input.bytes == bytes) emulator::mark_written(device = input.device);
  } else {
    memcpy(device, *data, bytes);
  }
  (next_tensor == kOutput ? outputs : inputs).push_back({*data, device, bytes});
  *data = device;
  return nullptr;
}

OrtStatus* get_scratch(OrtKernelContext*, const OrtMemoryInfo*, size_t bytes, void** data) {
  *data = emulator::allocate(bytes, true);
  return nullptr;
}

// Memory that outlasts a run. Accesses to it are not checked.
OrtStatus* allocate_lasting(OrtAllocator*, size_t bytes, void** data) {
  *data = memset(lasting.emplace_back(bytes).data(), 0xff, bytes);
  return nullptr;
}

OrtStatus* get_allocator(const OrtKernelInfo*, int, OrtAllocator** allocator) {
  static OrtAllocator device = {
      ort::kVersion, nullptr, [](OrtAllocator*, void*) {},
      [](const OrtAllocator*) -> const OrtMemoryInfo* { return nullptr; }};
  *allocator = &device;
  return nullptr;
}

OrtStatus* get_device(const OrtMemoryInfo*, int* device) { return *device = 0, nullptr; }
OrtStatus* get_stream(OrtKernelContext*, void** stream) { return *stream = nullptr, nullptr; }
void release_allocator(OrtAllocator*) {}

// The library is to find a GPU session, whatever the options and the real onnxruntime say.
OrtStatus* has_entry(const OrtSessionOptions* options, const char* key, int* found) {
  if (!strcmp(key, "graphopt.cpu_only")) return *found = 0, nullptr;
  return ort::HasSessionConfigEntry(real, options, key, found);
}

OrtStatus* get_providers(char*** names, int* count) {
  static const char* cuda = "CUDAExecutionProvider";
  return *names = const_cast<char**>(&cuda), *count = 1, nullptr;
}

OrtStatus* release_providers(char**, int) { return nullptr; }

// As a CUDA graph does: the last call's launches, on its memory, with none of its host code.
OrtStatus* replay(OrtKernelContext* context) {
  if (const char* error = emulator::replay_launches())
    return ort::CreateStatus(real, ort::kFail, error);
  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::vector<int64_t>& shape = output_shapes[index];
    OrtValue* value;
    void* host;
    ort::KernelContext_GetOutput(real, context, index, shape.data(), shape.size(), &value);
    ort::GetTensorMutableData(real, value, &host);
    memcpy(host, outputs[index].device, outputs[index].bytes);
  }
  return nullptr;
}

OrtStatus* compute(void* state, OrtKernelContext* context) {
  if (replaying) return replay(context);
  inputs.clear();
  outputs.clear();
  output_shapes.clear();
  emulator::release_all();
  emulator::forget_launches();
  const Node& node = *static_cast<Node*>(state);
  running = node.op;
  OrtStatus* status = node.op->KernelComputeV2(node.kernel, context);
  for (const Copy& copy : outputs) memcpy(copy.host, copy.device, copy.bytes);
  return status;
}

#define FORWARD(member)                                   \
  made.member = [](const OrtCustomOp* op, auto... rest) { \
    return original(op)->member(original(op), rest...);   \
  }

OrtStatus* add_op(OrtCustomOpDomain* domain, const OrtCustomOp* op) {
  if (!strcmp(op->GetName(op), "Warn")) return ort::CustomOpDomain_Add(real, domain, op);
  if (strcmp(op->GetExecutionProviderType(op), "CUDAExecutionProvider")) return nullptr;
  Relabelled& made = ops.emplace_back(Relabelled{*op, op});
  made.GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
  made.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return ort::kMemoryDefault; };
  FORWARD(GetName);
  FORWARD(GetInputType);
  FORWARD(GetInputTypeCount);
  FORWARD(GetOutputType);
  FORWARD(GetOutputTypeCount);
  made.CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info,
                           void** state) {
    Node* node = new Node{original(op), nullptr};
    *state = node;
    return node->op->CreateKernelV2(node->op, &proxy, info, &node->kernel);
  };
  made.KernelComputeV2 = compute;
  made.KernelDestroy = [](void* state) {
    Node* node = static_cast<Node*>(state);
    node->op->KernelDestroy(node->kernel);
    delete node;
  };
  return ort::CustomOpDomain_Add(real, domain, &made);
}

template <class Slot, class Function> void replace(Slot, Function* function) {
  proxy.slots[Slot::index] = reinterpret_cast<void*>(function);
}

}  // namespace

extern "C" void choose_library(const char* path) { library = path; }
extern "C" void misalign_tensors(bool on) { misalign = on; }
extern "C" void replay_last_call(bool on) { replaying = on; }

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  real = base->GetApi(ort::kVersion);
  proxy = *real;
  replace(ort::CustomOpDomain_Add, add_op);
  replace(ort::KernelContext_GetInput, get_input);
  replace(ort::KernelContext_GetOutput, get_output);
  replace(ort::GetTensorMutableData, get_data);
  replace(ort::KernelContext_GetScratchBuffer, get_scratch);
  replace(ort::KernelInfoGetAllocator, get_allocator);
  replace(ort::AllocatorAlloc, allocate_lasting);
  replace(ort::ReleaseAllocator, release_allocator);
  replace(ort::MemoryInfoGetId, get_device);
  replace(ort::KernelContext_GetGPUComputeStream, get_stream);
  replace(ort::HasSessionConfigEntry, has_entry);
  replace(ort::GetAvailableProviders, get_providers);
  replace(ort::ReleaseAvailableProviders, release_providers);
  emulator::replace_products(proxy);
  static const OrtApiBase proxied = {[](uint32_t) -> const OrtApi* { return &proxy; },
                                     base->GetVersionString};
  void* entry = dlsym(dlopen(library.c_str(), RTLD_NOW), "RegisterCustomOps");
  return reinterpret_cast<decltype(&RegisterCustomOps)>(entry)(options, &proxied);
}
