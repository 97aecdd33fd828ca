// onnxruntime's FusedMatMul on the emulated device, as a launcher reaches it through the C API.
#include <initializer_list>

#include "memory.h"
#include "ort_api.h"

struct OrtOpAttr {
  bool transposed;
};

struct OrtOp : OrtOpAttr {};

struct OrtValue {
  char* data;
  size_t bytes;
  int type;
  int64_t count, rows, columns;

  template <class T> T& at(int64_t matrix, int64_t row, int64_t column) const {
    return reinterpret_cast<T*>(data)[(matrix * rows + row) * columns + column];
  }
};

namespace emulator {
namespace {

const OrtApi* api;

template <class T>
void multiply(const OrtValue& left, const OrtValue& right, bool transposed, OrtValue& result) {
  for (int64_t n = 0; n < result.count; ++n)
    for (int64_t i = 0; i < result.rows; ++i)
      for (int64_t j = 0; j < result.columns; ++j) {
        float sum = 0;
        for (int64_t k = 0; k < left.columns; ++k)
          sum += float(left.at<T>(n, i, k)) *
                 float(transposed ? right.at<T>(n, j, k) : right.at<T>(n, k, j));
        result.at<T>(n, i, j) = sum;
      }
}

OrtStatus* invoke(OrtKernelContext*, const OrtOp* op, OrtValue** inputs, int, OrtValue** outputs,
                  int) {
  const OrtValue &left = *inputs[0], &right = *inputs[1];
  OrtValue& result = *outputs[0];
  const int64_t depth = op->transposed ? right.columns : right.rows;
  const int64_t width = op->transposed ? right.rows : right.columns;
  if (left.count != right.count || left.count != result.count || left.columns != depth ||
      left.rows != result.rows || width != result.columns)
    return ort::CreateStatus(api, ort::kFail, "the matrices of a product do not fit");
  if (result.bytes) mark_written(result.data);
  for (const OrtValue* each : {&left, &right, const_cast<const OrtValue*>(&result)})
    if (!is_readable(each->data, each->bytes))
      return ort::CreateStatus(api, ort::kFail, "a product is out of bounds, or reads unwritten");
  note_launch("FusedMatMul");
  (left.type == ort::kFloat ? multiply<float> : multiply<_Float16>)(left, right, op->transposed,
                                                                   result);
  return nullptr;
}

OrtStatus* create_attribute(const char*, const int64_t* value, int, int, OrtOpAttr** made) {
  return *made = new OrtOpAttr{*value != 0}, nullptr;
}

OrtStatus* create_op(const OrtKernelInfo*, const char*, const char*, int, const char**, const int*,
                     int, const OrtOpAttr** attributes, int, int, int, OrtOp** made) {
  return *made = new OrtOp{*attributes[0]}, nullptr;
}

OrtStatus* create_tensor(const OrtMemoryInfo*, char* data, size_t bytes, const int64_t* shape,
                         size_t, int type, OrtValue** made) {
  return *made = new OrtValue{data, bytes, type, shape[0], shape[1], shape[2]}, nullptr;
}

template <class T> void release(T* made) { delete made; }

}  // namespace

void replace_products(OrtApi& proxy) {
  api = &proxy;
  const auto replace = [&](auto slot, auto* function) {
    proxy.slots[slot.index] = reinterpret_cast<void*>(function);
  };
  replace(ort::CreateOpAttr, create_attribute);
  replace(ort::ReleaseOpAttr, release<OrtOpAttr>);
  replace(ort::CreateOp, create_op);
  replace(ort::ReleaseOp, release<OrtOp>);
  replace(ort::CreateTensorWithDataAsOrtValue, create_tensor);
  replace(ort::ReleaseValue, release<OrtValue>);
  replace(ort::InvokeOp, invoke);
}

}  // namespace emulator
