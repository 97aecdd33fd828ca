#ifdef _WIN32
#define _CRT_RAND_S
#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "system.h"

namespace graphopt::system {

#ifdef _WIN32

static SRWLOCK mutex = SRWLOCK_INIT;
Lock::Lock() { AcquireSRWLockExclusive(&mutex); }
Lock::~Lock() { ReleaseSRWLockExclusive(&mutex); }

void* open_cuda_driver() {
  return LoadLibraryExA("nvcuda.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void stay_loaded() {
  HMODULE self;
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                     reinterpret_cast<const char*>(&mutex), &self);
}

bool random_key(uint64* key) {
  unsigned high, low;
  if (rand_s(&high) || rand_s(&low)) return false;
  *key = uint64(high) << 32 | low;
  return true;
}

#else

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Lock::Lock() { pthread_mutex_lock(&mutex); }
Lock::~Lock() { pthread_mutex_unlock(&mutex); }

void* open_cuda_driver() { return dlopen("libcuda.so.1", RTLD_NOW); }
void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

// On Linux, the linker has seen to it.
void stay_loaded() {
#ifdef __APPLE__
  if (Dl_info self; dladdr(&mutex, &self)) dlopen(self.dli_fname, RTLD_NOW | RTLD_NODELETE);
#endif
}

// The kernels of glibc 2.17's day have no getrandom, and a container may have no /dev.
bool random_key(uint64* key) {
#ifdef __linux__
  if (syscall(SYS_getrandom, key, sizeof *key, 0) == sizeof *key) return true;
#endif
  const int file = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool is_read = read(file, key, sizeof *key) == sizeof *key;
  close(file);
  return is_read;
}

#endif

}  // namespace graphopt::system
