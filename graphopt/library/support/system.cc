#ifdef _WIN32
#define _CRT_RAND_S
#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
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

static void WINAPI release_block(void* block) { free(block); }
static const DWORD block_key = FlsAlloc(release_block);
static const bool has_block_key = block_key != FLS_OUT_OF_INDEXES;
static void* own_block() { return FlsGetValue(block_key); }
static bool keep_block(void* block) { return FlsSetValue(block_key, block); }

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

static pthread_key_t block_key;
static const bool has_block_key = pthread_key_create(&block_key, free) == 0;
static void* own_block() { return pthread_getspecific(block_key); }
static bool keep_block(void* block) { return pthread_setspecific(block_key, block) == 0; }

#endif

// A block starts with the number of bytes that it has from its next cache line on.
void* thread_memory(int64 bytes) {
  constexpr uint64 kLine = 64;
  if (!has_block_key) return nullptr;
  auto* block = static_cast<int64*>(own_block());
  if (!block || *block < bytes) {
    auto* larger = static_cast<int64*>(malloc(kLine + bytes));
    if (!larger || !keep_block(larger)) {
      free(larger);
      return nullptr;
    }
    free(block);
    block = larger;
    *block = bytes;
  }
  return reinterpret_cast<char*>(block) + kLine - reinterpret_cast<uint64>(block) % kLine;
}

}  // namespace graphopt::system
