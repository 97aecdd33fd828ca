// A node of a session that one of this library's ops serves.
#pragma once

#include "cuda_driver.h"
#include "ort_api.h"

namespace graphopt {

struct Generator {
  uint64 key, mask;
  uint64* runs;  // in the memory of the kernel's device; null if every run draws the same
};

struct Kernel {
  const OrtApi* api;
  const Operator* op;
  Launcher launcher;
  OrtAllocator* allocator;
  const DeviceKernels* device;  // null on the CPU
  Generator generator;
  OrtOp* products[2];  // by a matrix, and by the transpose of one
};

OrtStatus* prepare_generator(Kernel& kernel, const OrtKernelInfo* info);
OrtStatus* prepare_products(Kernel& kernel, const OrtKernelInfo* info);

OrtStatus* warn(const OrtApi* api, const OrtKernelInfo* info, const char* text);
void warn(const OrtApi* api, const char* text);  // where there is no session yet

extern bool has_shape_reference, has_sync_stream;  // set when the library is registered

OrtStatus* error_status(const OrtApi* api, int code, const char* op, const char* complaint);

}  // namespace graphopt
