#include <stdio.h>
#include <string.h>

#include "kernel.h"

namespace graphopt {
namespace {

// Waking a thread takes about as long as this much work does.
constexpr int64 kWorkPerPiece = 1 << 15;
constexpr int64 kMaxPieces = 256;

int64 bytes_of(const Operand& operand, const int64* dims, int rank) {
  int64 bytes = operand.element_bytes;
  for (int axis = 0; axis < rank; ++axis) bytes *= dims[axis];
  return bytes;
}

}  // namespace

bool has_shape_reference, has_sync_stream;

OrtStatus* error_status(const OrtApi* api, int code, const char* op, const char* complaint) {
  char text[512];
  snprintf(text, sizeof text, "graphopt %s: %s", op, complaint);
  return ort::CreateStatus(api, code, text);
}

bool Call::succeeded(OrtStatus* status) {
  status_ = status;
  return !status;
}

bool Call::require(bool condition, const char* complaint) {
  if (!condition && !failed())
    status_ = error_status(kernel_.api, ort::kInvalidArgument, kernel_.op->name, complaint);
  return !failed();
}

bool Call::read_shape(OrtValue* value, int rank, int64* dims) {
  const OrtApi* api = kernel_.api;
  size_t found;
  const auto has_rank = [&] {
    return require(found == size_t(rank), "an input has the wrong rank");
  };
  if (has_shape_reference) {
    int type;
    const int64_t* sizes;
    OrtStatus* status =
        ort::GetTensorElementTypeAndShapeDataReference(api, value, &type, &sizes, &found);
    if (succeeded(status) && has_rank())
      for (int axis = 0; axis < rank; ++axis) dims[axis] = sizes[axis];
  } else if (ort::Shape shape; succeeded(ort::GetTensorTypeAndShape(api, value, &shape))) {
    if (succeeded(ort::GetDimensionsCount(api, shape, &found)) && has_rank())
      succeeded(ort::GetDimensions(api, shape, reinterpret_cast<int64_t*>(dims), rank));
    ort::ReleaseTensorTypeAndShapeInfo(api, shape);
  }
  return !failed();
}

Input Call::input(int index, int rank) {
  Input input = {};
  OrtValue* value;
  void* data;
  if (!failed() && succeeded(ort::KernelContext_GetInput(kernel_.api, context_, index, &value)) &&
      read_shape(value, rank, input.dims) &&
      succeeded(ort::GetTensorMutableData(kernel_.api, value, &data))) {
    const Operand& operand = kernel_.op->inputs.items[index];
    input.data = data;
    input.bytes = bytes_of(operand, input.dims, rank);
    if (!operand.on_host) address_bits_ |= reinterpret_cast<uint64>(data);
  }
  return input;
}

Memory Call::output(int index, const int64* dims, int rank) {
  OrtValue* value;
  void* data = nullptr;
  const auto* sizes = reinterpret_cast<const int64_t*>(dims);
  if (!failed() &&
      succeeded(ort::KernelContext_GetOutput(kernel_.api, context_, index, sizes, rank, &value)))
    succeeded(ort::GetTensorMutableData(kernel_.api, value, &data));
  address_bits_ |= reinterpret_cast<uint64>(data);
  return {data, data ? bytes_of(kernel_.op->outputs.items[index], dims, rank) : 0};
}

// The buffer must belong to the stream: it is freed before the kernels have run.
OrtStatus* Call::allocate_on_stream(int64 bytes, void** data) {
  const OrtApi* api = kernel_.api;
  OrtAllocator* allocator = kernel_.allocator;
  // This function ends the process if the device has no memory left, so it is the last resort.
  if (!has_sync_stream || !allocator->AllocOnStream)
    return ort::KernelContext_GetScratchBuffer(api, context_, allocator->Info(allocator), bytes, data);
  struct Request {
    OrtAllocator* allocator;
    int64 bytes;
    void** data;
    OrtSyncStream* stream;
  } request = {allocator, bytes, data, nullptr};
  if (OrtStatus* status = ort::KernelContext_GetSyncStream(api, context_, &request.stream))
    return status;
  // The allocator throws, and this library cannot catch. ParallelFor turns an exception into a
  // status, and it runs a single task on the calling thread.
  const auto allocate = [](void* closure, size_t) {
    const auto& [allocator, bytes, data, stream] = *static_cast<Request*>(closure);
    *data = allocator->AllocOnStream(allocator, bytes, stream);
  };
  return ort::KernelContext_ParallelFor(api, context_, allocate, 1, 0, &request);
}

void* Call::scratch(int64 bytes) {
  if (bytes == 0 || !require(scratch_count_ < kMaxScratch, "too many scratch buffers"))
    return nullptr;
  void* data = nullptr;
  succeeded(kernel_.device ? allocate_on_stream(bytes, &data)
                           : ort::AllocatorAlloc(kernel_.api, kernel_.allocator, bytes, &data));
  originals_[scratch_count_] = nullptr;
  if (require(data, "out of memory")) scratch_[scratch_count_++] = data;
  return data;
}

bool Call::get_stream(void** stream) {
  return !failed() &&
         succeeded(ort::KernelContext_GetGPUComputeStream(kernel_.api, context_, stream));
}

// A launcher that takes over from another gets the copy that was made before anything was written.
void* Call::copied(Memory source) {
  for (int i = 0; i < scratch_count_; ++i)
    if (originals_[i] == source.data) return scratch_[i];
  void *copy = scratch(source.bytes), *stream;
  if (copy) originals_[scratch_count_ - 1] = source.data;
  if (copy && !kernel_.device) memcpy(copy, source.data, source.bytes);
  else if (copy && get_stream(&stream))
    if (const char* error = copy_on_device(copy, source, stream))
      status_ = error_status(kernel_.api, ort::kFail, kernel_.op->name, error);
  return copy;
}

const void* Call::apart(Memory input, const Memory* outputs, int count) {
  for (int i = 0; i < count; ++i) {
    const int64 gap = reinterpret_cast<int64>(outputs[i].data) - reinterpret_cast<int64>(input.data);
    if (-outputs[i].bytes < gap && gap < input.bytes) return copied(input);
  }
  return input.data;
}

bool Call::run_ranges(int64 tasks, int64 work, Range range, const void* closure) {
  if (failed() || tasks == 0) return true;
  struct Job {
    Range range;
    const void* closure;
    int64 tasks, pieces;
    Fault fault;
  } job = {range, closure, tasks, minimum(minimum(tasks, kMaxPieces), work / kWorkPerPiece), {}};
  const auto run_piece = [](void* data, size_t piece) {
    Job& job = *static_cast<Job*>(data);
    const int64 begin = job.tasks * piece / job.pieces, end = job.tasks * (piece + 1) / job.pieces;
    job.range(job.closure, begin, end, job.fault);
  };
  if (job.pieces < 2) range(closure, 0, tasks, job.fault);
  else
    succeeded(
        ort::KernelContext_ParallelFor(kernel_.api, context_, run_piece, job.pieces, 0, &job));
  require(!job.fault.out_of_memory, "out of memory");
  return !job.fault.raised;
}

Limits Call::limits() const { return kernel_.device->limits; }

void Call::launch_packed(int function, const Geometry& geometry, void** arguments) {
  void* stream;
  if (geometry.clusters == 0 || !get_stream(&stream)) return;
  void* kernel = kernel_.device->functions[function];
  if (const char* error = launch_kernel(kernel, geometry, stream, arguments))
    status_ = error_status(kernel_.api, ort::kFail, kernel_.op->name, error);
}

OrtStatus* Call::finish() {
  while (scratch_count_) kernel_.allocator->Free(kernel_.allocator, scratch_[--scratch_count_]);
  return status_;
}

}  // namespace graphopt
