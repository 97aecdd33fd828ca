// The state of a node's random operators.
#include "kernel.h"
#include "system.h"

namespace graphopt {

OrtStatus* prepare_generator(Kernel& kernel, const OrtKernelInfo* info) {
  const OrtApi* api = kernel.api;
  Generator& generator = kernel.generator;
  int64_t mask;
  OrtStatus* absent = ort::KernelInfoGetAttribute_int64(api, info, "pinned_counter_mask", &mask);
  if (!absent) {
    generator.mask = mask;
    return nullptr;
  }
  ort::ReleaseStatus(api, absent);
  generator.mask = ~uint64(0);
  if (!system::random_key(&generator.key))
    return error_status(api, ort::kFail, kernel.op->name, "the system gives no random key");
  // Any number will do for the first run, so a GPU's memory needs no launch or copy to clear it.
  void* runs = nullptr;
  if (OrtStatus* status = ort::AllocatorAlloc(api, kernel.allocator, sizeof(uint64), &runs))
    return status;
  if (!runs) return error_status(api, ort::kFail, kernel.op->name, "out of memory");
  generator.runs = static_cast<uint64*>(runs);
  if (!kernel.device) *generator.runs = 0;
  return nullptr;
}

const uint64* Call::draws_on_host() {
  const auto& [key, mask, runs] = kernel_.generator;
  draws_[0] = key;
  draws_[1] = runs ? __atomic_fetch_add(runs, 1, __ATOMIC_RELAXED) : 0;
  draws_[2] = mask;
  return draws_;
}

const uint64* Call::draws_on_device(int function) {
  const auto& [key, mask, runs] = kernel_.generator;
  uint64* draws = static_cast<uint64*>(scratch(sizeof draws_));
  launch(function, {1, 1, 1, 1, 1, 0}, draws, runs, key, mask);
  return draws;
}

}  // namespace graphopt
