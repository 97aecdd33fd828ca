// The library's entry point: each operator becomes a custom op for the CPU, and one for CUDA.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "system.h"

namespace graphopt {
namespace {

struct CustomOp : OrtCustomOp {
  const Operator* op;
  Launcher launcher;
  bool on_gpu;
  const char* notice;  // of the kernels that its sessions lack, if those are on the CPU
};

const CustomOp& self(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

// GRAPHOPT_MAX_ISA names the best that may be chosen, for machines that must agree to the bit.
int best_target() {
  const char* cap = getenv("GRAPHOPT_MAX_ISA");
  int best = 0;
  for (int index = 0; index < kTargets.count; ++index) {
    if (kTargets.items[index].runs_here()) best = index;
    if (cap && !strcmp(cap, kTargets.items[index].name)) break;
  }
  return best;
}

void destroy_kernel(void* state) {
  Kernel* kernel = static_cast<Kernel*>(state);
  if (kernel && kernel->generator.runs)
    kernel->allocator->Free(kernel->allocator, kernel->generator.runs);
  for (int i = 0; kernel && i < 2; ++i)
    if (kernel->products[i]) ort::ReleaseOp(kernel->api, kernel->products[i]);
  if (kernel && kernel->allocator) ort::ReleaseAllocator(kernel->api, kernel->allocator);
  free(kernel);
}

// The driver gets the device code with the session. It may put off loading a kernel until its first
// launch, but onnxruntime runs a model plainly before it captures a CUDA graph of it.
OrtStatus* prepare(Kernel& kernel, const OrtKernelInfo* info, bool on_gpu) {
  const OrtApi* api = kernel.api;
  OrtStatus* status =
      ort::KernelInfoGetAllocator(api, info, ort::kMemoryDefault, &kernel.allocator);
  if (status || !on_gpu) return status;
  int device;
  if ((status = ort::MemoryInfoGetId(api, kernel.allocator->Info(kernel.allocator), &device)))
    return status;
  const char* error = load_kernels(*kernel.op, device, &kernel.device);
  return error ? error_status(api, ort::kFail, kernel.op->name, error) : nullptr;
}

bool is_first_notice() {
  static bool has_warned;
  return !__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED);
}

OrtStatus* create_kernel(const OrtCustomOp* custom, const OrtApi* api, const OrtKernelInfo* info,
                         void** state) {
  const Operator& op = *self(custom).op;
  const bool on_gpu = self(custom).on_gpu;
  Kernel* kernel = static_cast<Kernel*>(malloc(sizeof(Kernel)));
  if (!kernel) return error_status(api, ort::kFail, op.name, "out of memory");
  *kernel = {api, &op, self(custom).launcher, nullptr, nullptr};
  OrtStatus* status = prepare(*kernel, info, on_gpu);
  if (!status && op.is_random) status = prepare_generator(*kernel, info);
  if (!status && on_gpu && op.factor.type) status = prepare_products(*kernel, info);
  const char* notice = on_gpu ? nullptr : self(custom).notice;
  if (!status && notice && is_first_notice()) status = warn(api, info, notice);
  if (status) destroy_kernel(kernel);
  *state = status ? nullptr : kernel;
  return status;
}

OrtStatus* compute(void* state, OrtKernelContext* context) {
  const Kernel& kernel = *static_cast<const Kernel*>(state);
  Call call(kernel, context);
  kernel.launcher(call);
  return call.finish();
}

CustomOp custom_op(const Operator& op, Launcher launcher, bool on_gpu, const char* notice) {
  using Op = const OrtCustomOp*;
  CustomOp made = {};
  made.version = ort::kVersion;
  made.op = &op;
  made.launcher = launcher;
  made.on_gpu = on_gpu;
  made.notice = notice;
  made.GetName = [](Op o) { return self(o).op->name; };
  made.GetExecutionProviderType = [](Op o) {
    return self(o).on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  made.GetInputTypeCount = [](Op o) { return size_t(self(o).op->inputs.count); };
  made.GetOutputTypeCount = [](Op o) { return size_t(self(o).op->outputs.count); };
  made.GetInputType = [](Op o, size_t i) { return self(o).op->inputs.items[i].type; };
  made.GetOutputType = [](Op o, size_t i) { return self(o).op->outputs.items[i].type; };
  made.GetInputCharacteristic = made.GetOutputCharacteristic = [](Op, size_t) {
    return ort::kRequired;
  };
  made.GetInputMemoryType = [](Op o, size_t i) {
    const bool on_host = self(o).on_gpu && self(o).op->inputs.items[i].on_host;
    return on_host ? ort::kMemoryHostInput : ort::kMemoryDefault;
  };
  made.CreateKernelV2 = create_kernel;
  made.KernelComputeV2 = compute;
  made.KernelDestroy = destroy_kernel;
  return made;
}

// The ops that a session gets: those that all devices share, those and one device's own, or all.
enum Selection { kShared, kSharedByGuess, kWithCpus, kWithGpus, kEvery, kSelections };
constexpr const char* kPlans[] = {"shared", "shared", "cpu", "cuda", "every"};

// Sessions keep pointers to a domain and its ops, so those are never freed, and the library is
// never unloaded.
OrtCustomOpDomain* domains[kMostTargets][kSelections];
bool is_set_up;

// By its version string: asking onnxruntime for an API that it lacks prints an error.
bool is_at_least(const OrtApiBase* base, int release) {
  int major, minor;
  return sscanf(base->GetVersionString(), "%d.%d", &major, &minor) == 2 &&
         (major > 1 || minor >= release);
}

constexpr int kNotSaid = -1;
constexpr char kCpuOnlyVariable[] = "GRAPHOPT_CPU_ONLY";

OrtStatus* parse_switch(const OrtApi* api, const char* name, const char* text, int* value) {
  *value = !strcmp(text, "1");
  const bool is_known = *value || !strcmp(text, "0");
  return is_known ? nullptr : error_status(api, ort::kInvalidArgument, name, "it is 0 or 1");
}

// `value` is left as it is if the options have no such entry.
OrtStatus* read_switch(const OrtApi* api, const OrtSessionOptions* options, const char* key,
                       int* value) {
  int has_entry;
  if (OrtStatus* status = ort::HasSessionConfigEntry(api, options, key, &has_entry)) return status;
  if (!has_entry) return nullptr;
  char text[64];
  size_t size = sizeof text;
  if (OrtStatus* status = ort::GetSessionConfigEntry(api, options, key, text, &size)) return status;
  return parse_switch(api, key, text, value);
}

// A build with one of these is installed for its sake. Others, such as CoreML and OpenVINO, come
// with packages that mostly serve on the CPU.
bool is_accelerator(const char* provider) {
  static constexpr const char* kPrefixes[] = {"CANN", "Dml", "MIGraphX", "NvTensorRT", "QNN", "ROCM"};
  for (const char* prefix : kPrefixes)
    if (!strncmp(provider, prefix, strlen(prefix))) return true;
  return false;
}

struct Devices {
  bool cpu_alone, gpu, is_guessed;
  const char* obstacle;  // to running the kernels on the GPU
};

// An op with no kernel for a session's device would run on the CPU, between two copies. Left out,
// it is inlined. The providers are not chosen yet, so the options say, or else the environment, or
// else what is installed.
OrtStatus* guess_devices(const OrtApi* api, const OrtSessionOptions* options, Devices* devices) {
  int cpu_only = kNotSaid, count, gpus = 0;
  if (OrtStatus* status = read_switch(api, options, "graphopt.cpu_only", &cpu_only)) return status;
  if (const char* text = getenv(kCpuOnlyVariable); text && *text && cpu_only == kNotSaid)
    if (OrtStatus* status = parse_switch(api, kCpuOnlyVariable, text, &cpu_only)) return status;
  char** names;
  if (OrtStatus* status = ort::GetAvailableProviders(api, &names, &count)) return status;
  bool has_cuda = false, has_others = false;
  for (int i = 0; i < count; ++i) {
    has_cuda |= !strcmp(names[i], "CUDAExecutionProvider");
    has_others |= is_accelerator(names[i]);
  }
  devices->is_guessed = cpu_only == kNotSaid;
  devices->obstacle = has_cuda && cpu_only != 1 ? survey_gpus(&gpus) : nullptr;
  devices->gpu = gpus > 0;
  devices->cpu_alone = cpu_only == kNotSaid ? !devices->gpu && !has_others : cpu_only;
  return ort::ReleaseAvailableProviders(api, names, count);
}

// Null if the op is to be left out. It always needs code for the CPU: a session there fails if it
// finds an op but no kernel.
Launcher cpu_launcher(const Operator& op, int target, Selection selection) {
  if (selection == kEvery) {
    while (target > 0 && !(op.cpu[target] && kTargets.items[target].runs_here())) --target;
    return op.cpu[target];
  }
  const Selection needed = op.device == Device::CPU ? kWithCpus : kWithGpus;
  return op.device == Device::ALL || selection == needed ? op.cpu[target] : nullptr;
}

int cpu_kernels_left_out(int target, Selection selection) {
  int count = 0;
  for (const Operator& op : kOperators)
    count += op.device == Device::CPU && !cpu_launcher(op, target, selection);
  return count;
}

const char* notice_of(int target, Selection selection) {
  if (selection == kWithGpus || (selection == kSharedByGuess && cpu_kernels_left_out(target, selection)))
    return "graphopt: this session runs on the CPU without the CPU's own kernels, since it seemed "
           "to be for another device. Set its config entry graphopt.cpu_only to 1 before "
           "registering the library, or set GRAPHOPT_CPU_ONLY=1.";
  if (selection == kWithCpus && cpu_kernels_left_out(target, selection) && !getenv("GRAPHOPT_MAX_ISA"))
    return "graphopt: some products are left to onnxruntime, whose own are quicker on this CPU.";
  return nullptr;
}

OrtStatus* create_domain(const OrtApi* api, int target, Selection selection) {
  auto* next = static_cast<CustomOp*>(malloc(2 * kOperators.count * sizeof(CustomOp)));
  if (!next) return error_status(api, ort::kFail, kDomain, "out of memory");
  OrtCustomOpDomain* made;
  if (OrtStatus* status = ort::CreateCustomOpDomain(api, kDomain, &made)) return status;
  const char* notice = notice_of(target, selection);
  bool is_empty = true;
  for (const Operator& op : kOperators) {
    const Launcher on_cpu = cpu_launcher(op, target, selection);
    if (!on_cpu) continue;
    is_empty = false;
    for (int on_gpu = 0; on_gpu < (op.cuda ? 2 : 1); ++on_gpu) {
      *next = custom_op(op, on_gpu ? op.cuda : on_cpu, on_gpu, notice);
      if (OrtStatus* status = ort::CustomOpDomain_Add(api, made, next++)) {
        ort::ReleaseCustomOpDomain(api, made);
        return status;
      }
    }
  }
  // No kernel will be there to say it.
  if (is_empty && notice && selection != kWithGpus && is_first_notice()) warn(api, notice);
  domains[target][selection] = made;
  return nullptr;
}

void warn_of_obstacle(const OrtApi* api, const char* obstacle) {
  char text[512];
  snprintf(text, sizeof text,
           "graphopt: the model runs without the kernels of %s, because %s", kDomain, obstacle);
  warn(api, text);
}

// Models of one architecture have one domain, which onnxruntime refuses to meet twice. Their
// libraries are different files, so it is the options that remember.
OrtStatus* add_once(const OrtApi* api, OrtSessionOptions* options, int target, Selection selection) {
  int is_added;
  if (OrtStatus* status = ort::HasSessionConfigEntry(api, options, kDomain, &is_added))
    return status;
  if (is_added) return nullptr;
  if (OrtStatus* status = ort::AddCustomOpDomain(api, options, domains[target][selection]))
    return status;
  char report[64];  // as graphopt.kernels_in_use reads it
  snprintf(report, sizeof report, "%s %s %d", kPlans[selection], kTargets.items[target].name,
           cpu_kernels_left_out(target, selection));
  return ort::AddSessionConfigEntry(api, options, kDomain, report);
}

}  // namespace
}  // namespace graphopt

GRAPHOPT_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace graphopt;
  const OrtApi* api = base->GetApi(ort::kVersion);
  if (!api) return error_status(base->GetApi(1), ort::kFail, kDomain, "needs onnxruntime 1.18");
  Devices devices;
  int every_kernel = 0;  // for the check of each kernel against its own nodes
  if (OrtStatus* status = guess_devices(api, options, &devices)) return status;
  if (OrtStatus* status = read_switch(api, options, "graphopt.every_kernel", &every_kernel))
    return status;
  if (devices.obstacle) {
    warn_of_obstacle(api, devices.obstacle);
    return nullptr;
  }
  const int target = best_target();
  Selection selection = devices.is_guessed ? kSharedByGuess : kShared;
  if (every_kernel) selection = kEvery;
  else if (devices.cpu_alone) selection = kWithCpus;
  else if (devices.gpu && kCudaRelease) selection = kWithGpus;
  system::Lock lock;
  if (!is_set_up) {
    is_set_up = true;
    system::stay_loaded();
    has_shape_reference = is_at_least(base, ort::kShapeReferenceRelease);
    has_sync_stream = is_at_least(base, ort::kSyncStreamRelease);
  }
  OrtStatus* status = domains[target][selection] ? nullptr : create_domain(api, target, selection);
  return status ? status : add_once(api, options, target, selection);
}
