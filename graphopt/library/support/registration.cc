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

OrtStatus* create_kernel(const OrtCustomOp* custom, const OrtApi* api, const OrtKernelInfo* info,
                         void** state) {
  const Operator& op = *self(custom).op;
  const bool on_gpu = self(custom).on_gpu;
  Kernel* kernel = static_cast<Kernel*>(malloc(sizeof(Kernel)));
  if (!kernel) return error_status(api, ort::kFail, op.name, "out of memory");
  *kernel = {api, &op, self(custom).launcher, nullptr, nullptr};
  OrtStatus* status = prepare(*kernel, info, on_gpu);
  if (!status && op.is_random) status = prepare_generator(*kernel, info);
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

CustomOp custom_op(const Operator& op, int target, bool on_gpu) {
  using Op = const OrtCustomOp*;
  CustomOp made = {};
  made.version = ort::kVersion;
  made.op = &op;
  made.launcher = on_gpu ? op.cuda : op.cpu[target];
  made.on_gpu = on_gpu;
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

// Sessions keep pointers to a domain and its ops, so those are never freed, and the library is
// never unloaded. A target's second domain also has the ops for the CPU alone.
OrtCustomOpDomain* domains[kMostTargets][2];
bool is_set_up;

// By its version string: asking onnxruntime for an API that it lacks prints an error.
bool is_at_least(const OrtApiBase* base, int release) {
  int major, minor;
  return sscanf(base->GetVersionString(), "%d.%d", &major, &minor) == 2 &&
         (major > 1 || minor >= release);
}

bool has_gpu_driver() {
  void* driver = system::open_cuda_driver();
  if (driver) system::close_library(driver);
  return driver;
}

// An op with no kernel for a session's device would run on the CPU, between two copies. Left out,
// it is inlined. The providers are not chosen yet, so the options say, or else what is installed.
OrtStatus* runs_on_cpu_alone(const OrtApi* api, const OrtSessionOptions* options, bool* alone) {
  constexpr char key[] = "graphopt.cpu_only";
  int count;
  if (OrtStatus* status = ort::HasSessionConfigEntry(api, options, key, &count)) return status;
  if (count) {
    char value[64];
    size_t size = sizeof value;
    if (OrtStatus* status = ort::GetSessionConfigEntry(api, options, key, value, &size))
      return status;
    *alone = !strcmp(value, "1");
    const bool is_known = *alone || !strcmp(value, "0");
    return is_known ? nullptr : error_status(api, ort::kInvalidArgument, key, "it is 0 or 1");
  }
  char** names;
  if (OrtStatus* status = ort::GetAvailableProviders(api, &names, &count)) return status;
  *alone = true;
  for (int i = 0; i < count; ++i) {
    const auto is = [&](const char* prefix) { return !strncmp(names[i], prefix, strlen(prefix)); };
    *alone &= is("CUDA") || is("Tensorrt") ? !has_gpu_driver() : is("CPU") || is("Azure");
  }
  return ort::ReleaseAvailableProviders(api, names, count);
}

OrtStatus* create_domain(const OrtApi* api, int target, bool with_cpu_only) {
  auto* next = static_cast<CustomOp*>(malloc(2 * kOperators.count * sizeof(CustomOp)));
  if (!next) return error_status(api, ort::kFail, kDomain, "out of memory");
  OrtCustomOpDomain* made;
  if (OrtStatus* status = ort::CreateCustomOpDomain(api, kDomain, &made)) return status;
  for (const Operator& op : kOperators) {
    if (op.is_cpu_only && !(with_cpu_only && op.cpu[target])) continue;
    for (int on_gpu = 0; on_gpu < (op.cuda ? 2 : 1); ++on_gpu) {
      *next = custom_op(op, target, on_gpu);
      if (OrtStatus* status = ort::CustomOpDomain_Add(api, made, next++)) {
        ort::ReleaseCustomOpDomain(api, made);
        return status;
      }
    }
  }
  domains[target][with_cpu_only] = made;
  return nullptr;
}

// Models of one architecture have one domain, which onnxruntime refuses to meet twice. Their
// libraries are different files, so it is the options that remember.
OrtStatus* add_once(const OrtApi* api, OrtSessionOptions* options, OrtCustomOpDomain* domain) {
  int is_added;
  if (OrtStatus* status = ort::HasSessionConfigEntry(api, options, kDomain, &is_added))
    return status;
  if (is_added) return nullptr;
  if (OrtStatus* status = ort::AddCustomOpDomain(api, options, domain)) return status;
  return ort::AddSessionConfigEntry(api, options, kDomain, "registered");
}

}  // namespace
}  // namespace graphopt

GRAPHOPT_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace graphopt;
  const OrtApi* api = base->GetApi(ort::kVersion);
  if (!api) return error_status(base->GetApi(1), ort::kFail, kDomain, "needs onnxruntime 1.18");
  bool with_cpu_only;
  if (OrtStatus* status = runs_on_cpu_alone(api, options, &with_cpu_only)) return status;
  const int target = best_target();
  with_cpu_only &= getenv("GRAPHOPT_MAX_ISA") || kTargets.items[target].outruns_runtime();
  system::Lock lock;
  if (!is_set_up) {
    is_set_up = true;
    system::stay_loaded();
    has_shape_reference = is_at_least(base, ort::kShapeReferenceRelease);
  }
  OrtCustomOpDomain* const& domain = domains[target][with_cpu_only];
  OrtStatus* status = domain ? nullptr : create_domain(api, target, with_cpu_only);
  return status ? status : add_once(api, options, domain);
}
