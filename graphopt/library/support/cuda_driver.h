// CUDA kernels, through a driver that is opened at run time: the library links to nothing of
// NVIDIA's, and loads on any machine. Each function returns an error message, or null.
#pragma once

#include "table.h"

namespace graphopt {

struct DeviceKernels {
  void** functions;  // in the order of Operator::functions
  Limits limits;
};

// Counts the GPUs that this process sees. It is an error if the library cannot serve one of them.
const char* survey_gpus(int* count);

// Loads an op's kernels, once for each device; they then stay until the process ends.
const char* load_kernels(const Operator& op, int device, const DeviceKernels** kernels);

const char* launch_kernel(void* function, const Call::Geometry& geometry, void* stream,
                          void** arguments);

const char* copy_on_device(void* target, Memory source, void* stream);

}  // namespace graphopt
