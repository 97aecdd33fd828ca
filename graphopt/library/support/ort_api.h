// The few parts of onnxruntime's C API that a kernel library needs. The wheels ship no headers,
// and none are required: OrtApi is a table of function pointers that only ever grows.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct OrtCustomOpDomain;
struct OrtEnv;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtLogger;
struct OrtMemoryInfo;
struct OrtOp;
struct OrtOpAttr;
struct OrtSession;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtSyncStream;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

#ifdef _WIN32
#define ORT_PATH(text) L##text
using OrtPath = const wchar_t*;
#else
#define ORT_PATH(text) text
using OrtPath = const char*;
#endif

struct OrtApi {
  void* slots[424];
};

struct OrtApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct OrtAllocator {
  uint32_t version;
  void* (*Alloc)(OrtAllocator*, size_t);
  void (*Free)(OrtAllocator*, void*);
  const OrtMemoryInfo* (*Info)(const OrtAllocator*);
  void *Reserve, *GetStats;
  void* (*AllocOnStream)(OrtAllocator*, size_t, OrtSyncStream*);  // from 1.23; it may be null
};

struct OrtCustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  int (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  int (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  void* variadic[4];
  OrtStatus* (*CreateKernelV2)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const OrtCustomOp*);
  int (*GetEndVersion)(const OrtCustomOp*);
  void* aliasing[4];
};

namespace ort {

constexpr uint32_t kVersion = 18;
constexpr int kFail = 1, kInvalidArgument = 2;
constexpr int kMemoryDefault = 0, kMemoryHostInput = -2;
constexpr int kRequired = 0, kFloat = 1, kIntegerAttribute = 1, kWarning = 2;

template <int Index, class Result, class... Parameters> struct Slot {
  static constexpr int index = Index;
  Result operator()(const OrtApi* api, Parameters... arguments) const {
    return reinterpret_cast<Result (*)(Parameters...)>(api->slots[Index])(arguments...);
  }
};

using Status = OrtStatus*;
using Shape = OrtTensorTypeAndShapeInfo*;
using Context = OrtKernelContext*;

constexpr Slot<0, Status, int, const char*> CreateStatus;
constexpr Slot<3, Status, int, const char*, OrtEnv**> CreateEnv;
constexpr Slot<8, Status, const OrtEnv*, const void*, size_t, const OrtSessionOptions*,
               OrtSession**>
    CreateSessionFromArray;
constexpr Slot<10, Status, OrtSessionOptions**> CreateSessionOptions;
constexpr Slot<24, Status, OrtSessionOptions*, int> SetIntraOpNumThreads;
constexpr Slot<26, Status, const char*, OrtCustomOpDomain**> CreateCustomOpDomain;
constexpr Slot<27, Status, OrtCustomOpDomain*, const OrtCustomOp*> CustomOpDomain_Add;
constexpr Slot<28, Status, OrtSessionOptions*, OrtCustomOpDomain*> AddCustomOpDomain;
constexpr Slot<49, Status, const OrtMemoryInfo*, void*, size_t, const int64_t*, size_t, int,
               OrtValue**>
    CreateTensorWithDataAsOrtValue;
constexpr Slot<51, Status, OrtValue*, void**> GetTensorMutableData;
constexpr Slot<61, Status, Shape, size_t*> GetDimensionsCount;
constexpr Slot<62, Status, Shape, int64_t*, size_t> GetDimensions;
constexpr Slot<65, Status, OrtValue*, Shape*> GetTensorTypeAndShape;
constexpr Slot<72, Status, const OrtMemoryInfo*, int*> MemoryInfoGetId;
constexpr Slot<75, Status, OrtAllocator*, size_t, void**> AllocatorAlloc;
constexpr Slot<86, Status, const OrtKernelInfo*, const char*, int64_t*>
    KernelInfoGetAttribute_int64;
constexpr Slot<90, Status, Context, size_t, OrtValue**> KernelContext_GetInput;
constexpr Slot<91, Status, Context, size_t, const int64_t*, size_t, OrtValue**>
    KernelContext_GetOutput;
constexpr Slot<92, void, OrtEnv*> ReleaseEnv;
constexpr Slot<93, void, Status> ReleaseStatus;
constexpr Slot<95, void, OrtSession*> ReleaseSession;
constexpr Slot<96, void, OrtValue*> ReleaseValue;
constexpr Slot<99, void, Shape> ReleaseTensorTypeAndShapeInfo;
constexpr Slot<100, void, OrtSessionOptions*> ReleaseSessionOptions;
constexpr Slot<101, void, OrtCustomOpDomain*> ReleaseCustomOpDomain;
constexpr Slot<125, Status, char***, int*> GetAvailableProviders;
constexpr Slot<126, Status, char**, int> ReleaseAvailableProviders;
constexpr Slot<130, Status, OrtSessionOptions*, const char*, const char*> AddSessionConfigEntry;
constexpr Slot<132, void, OrtAllocator*> ReleaseAllocator;
constexpr Slot<193, Status, Context, void**> KernelContext_GetGPUComputeStream;
constexpr Slot<211, Status, const char*, const void*, int, int, OrtOpAttr**> CreateOpAttr;
constexpr Slot<212, void, OrtOpAttr*> ReleaseOpAttr;
constexpr Slot<213, Status, const OrtKernelInfo*, const char*, const char*, int, const char**,
               const int*, int, const OrtOpAttr* const*, int, int, int, OrtOp**>
    CreateOp;
constexpr Slot<214, Status, Context, const OrtOp*, const OrtValue* const*, int, OrtValue* const*,
               int>
    InvokeOp;
constexpr Slot<215, void, OrtOp*> ReleaseOp;
constexpr Slot<237, Status, const OrtSessionOptions*, const char*, int*> HasSessionConfigEntry;
constexpr Slot<238, Status, const OrtSessionOptions*, const char*, char*, size_t*>
    GetSessionConfigEntry;
constexpr Slot<245, Status, const OrtKernelInfo*, const OrtLogger**> KernelInfo_GetLogger;
constexpr Slot<247, Status, const OrtLogger*, int, const char*, OrtPath, int, const char*>
    Logger_LogMessage;
constexpr Slot<274, Status, Context, void (*)(void*, size_t), size_t, size_t, void*>
    KernelContext_ParallelFor;
constexpr Slot<277, Status, Context, const OrtMemoryInfo*, size_t, void**>
    KernelContext_GetScratchBuffer;
constexpr Slot<278, Status, const OrtKernelInfo*, int, OrtAllocator**> KernelInfoGetAllocator;

// From this release on, a tensor's shape can be read without an allocation.
constexpr int kShapeReferenceRelease = 24;
constexpr Slot<414, Status, const OrtValue*, int*, const int64_t**, size_t*>
    GetTensorElementTypeAndShapeDataReference;

constexpr int kSyncStreamRelease = 28;
constexpr Slot<423, Status, Context, OrtSyncStream**> KernelContext_GetSyncStream;

}  // namespace ort
