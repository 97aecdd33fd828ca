// Serves one model with its library: server RUNTIME MODEL LIBRARY THREADS.
// Feeds come on standard input, and outputs go to standard output. An error ends the process.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ort_api.h"

namespace ort {
constexpr Slot<2, const char*, Status> GetErrorMessage;
constexpr Slot<7, Status, void*, const char*, OrtSessionOptions*, void**> CreateSession;
constexpr Slot<9, Status, void*, void*, char**, OrtValue**, size_t, char**, size_t, OrtValue**> Run;
constexpr Slot<23, Status, OrtSessionOptions*, int> SetSessionGraphOptimizationLevel;
constexpr Slot<29, Status, OrtSessionOptions*, const char*, void**> RegisterCustomOpsLibrary;
constexpr Slot<31, Status, void*, size_t*> SessionGetOutputCount;
constexpr Slot<37, Status, void*, size_t, OrtAllocator*, char**> SessionGetOutputName;
constexpr Slot<48, Status, OrtAllocator*, const int64_t*, size_t, int, OrtValue**> CreateTensor;
constexpr Slot<78, Status, OrtAllocator**> GetAllocatorWithDefaultOptions;
}  // namespace ort

constexpr int kMost = 1024, kFatalOnly = 4;
const OrtApi* api;
OrtAllocator* allocator;

void check(OrtStatus* status) {
  if (!status) return;
  fputs(ort::GetErrorMessage(api, status), stderr);
  _Exit(1);
}

void receive(void* data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) _Exit(0);
}

int64_t receive_number() {
  int64_t number;
  receive(&number, sizeof number);
  return number;
}

void send_number(int64_t number) { fwrite(&number, sizeof number, 1, stdout); }

OrtValue* receive_tensor() {
  const int64_t type = receive_number(), rank = receive_number();
  int64_t dims[kMost];
  receive(dims, rank * sizeof *dims);
  OrtValue* value;
  void* data;
  check(ort::CreateTensor(api, allocator, dims, rank, type, &value));
  check(ort::GetTensorMutableData(api, value, &data));
  receive(data, receive_number());
  return value;
}

// The other side knows how large an element of each type is.
void send_tensor(OrtValue* value) {
  int type;
  const int64_t* dims;
  size_t rank;
  void* data;
  check(ort::GetTensorElementTypeAndShapeDataReference(api, value, &type, &dims, &rank));
  check(ort::GetTensorMutableData(api, value, &data));
  send_number(type), send_number(rank);
  fwrite(dims, sizeof *dims, rank, stdout);
  fflush(stdout);
  fwrite(data, 1, receive_number(), stdout);
  fflush(stdout);
}

int main(int, char** arguments) {
  void* runtime = dlopen(arguments[1], RTLD_NOW);
  if (!runtime) return fputs(dlerror(), stderr), 1;
  const auto base = reinterpret_cast<const OrtApiBase* (*)()>(dlsym(runtime, "OrtGetApiBase"));
  api = base()->GetApi(ort::kShapeReferenceRelease);
  OrtEnv* environment;
  void *library, *session;
  OrtSessionOptions* options;
  check(ort::CreateEnv(api, kFatalOnly, "arm", &environment));
  check(ort::GetAllocatorWithDefaultOptions(api, &allocator));
  check(ort::CreateSessionOptions(api, &options));
  check(ort::SetSessionGraphOptimizationLevel(api, options, 0));
  check(ort::SetIntraOpNumThreads(api, options, atoi(arguments[4])));
  check(ort::AddSessionConfigEntry(api, options, "session.intra_op.allow_spinning", "0"));
  check(ort::RegisterCustomOpsLibrary(api, options, arguments[3], &library));
  check(ort::CreateSession(api, environment, arguments[2], options, &session));
  size_t outputs;
  static char *input_names[kMost], *output_names[kMost];
  check(ort::SessionGetOutputCount(api, session, &outputs));
  for (size_t i = 0; i < outputs; ++i)
    check(ort::SessionGetOutputName(api, session, i, allocator, output_names + i));
  while (true) {
    const int64_t inputs = receive_number();
    OrtValue *feeds[kMost], *results[kMost] = {};
    for (int i = 0; i < inputs; ++i) {
      const int64_t length = receive_number();
      receive(input_names[i] = static_cast<char*>(calloc(length + 1, 1)), length);
      feeds[i] = receive_tensor();
    }
    check(ort::Run(api, session, nullptr, input_names, feeds, inputs, output_names, outputs,
                   results));
    send_number(outputs);
    for (size_t i = 0; i < outputs; ++i) send_tensor(results[i]), ort::ReleaseValue(api, results[i]);
    for (int i = 0; i < inputs; ++i) free(input_names[i]), ort::ReleaseValue(api, feeds[i]);
  }
}
