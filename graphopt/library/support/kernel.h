// A node of a session that one of this library's ops serves.
#pragma once

#include "cuda_driver.h"
#include "ort_api.h"

namespace graphopt {

struct Kernel {
  const OrtApi* api;
  const Operator* op;
  Launcher launcher;
  OrtAllocator* allocator;
  const DeviceKernels* device;  // null on the CPU
};

extern bool has_shape_reference;  // set when the library is registered

OrtStatus* error_status(const OrtApi* api, int code, const char* op, const char* complaint);

}  // namespace graphopt
