// What the library needs of the operating system.
#pragma once

#include "scalar.h"

#ifdef _WIN32
#define GRAPHOPT_EXPORT extern "C" __declspec(dllexport)
#else
#define GRAPHOPT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace graphopt::system {

// While one exists, no other thread can make one. It guards all that the library sets up once.
struct Lock {
  Lock();
  ~Lock();
};

void* open_cuda_driver();  // null if there is none
void* find_symbol(void* library, const char* name);

// Sessions keep pointers into this library, and outlive the options that loaded it.
void stay_loaded();

bool random_key(uint64* key);

// The calling thread's own, until it asks again or ends. Null if there is not enough.
__attribute__((malloc, assume_aligned(64))) void* thread_memory(int64 bytes);

}  // namespace graphopt::system
