// Matrix products within a kernel, by onnxruntime's own operator on the kernel's device. That
// reaches whichever cuBLAS the session has, and obeys its `use_tf32`.
#include "kernel.h"

namespace graphopt {

OrtStatus* prepare_products(Kernel& kernel, const OrtKernelInfo* info) {
  const OrtApi* api = kernel.api;
  const char* constraint = "T";
  for (int64_t transposed = 0; transposed < 2; ++transposed) {
    OrtOpAttr* attribute;
    OrtStatus* status =
        ort::CreateOpAttr(api, "transB", &transposed, 1, ort::kIntegerAttribute, &attribute);
    if (status) return status;
    status = ort::CreateOp(api, info, "FusedMatMul", "com.microsoft", 1, &constraint,
                           &kernel.op->factor.type, 1, &attribute, 1, 2, 1,
                           &kernel.products[transposed]);
    ort::ReleaseOpAttr(api, attribute);
    if (status) return status;
  }
  return nullptr;
}

void Call::multiply(const Matrices& left, const Matrices& right, bool transposed,
                    const Matrices& result) {
  const OrtApi* api = kernel_.api;
  const Operand& factor = kernel_.op->factor;
  const OrtMemoryInfo* device = kernel_.allocator->Info(kernel_.allocator);
  const Matrices* tensors[] = {&left, &right, &result};
  OrtValue* values[3] = {};
  for (int i = 0; i < 3 && !failed(); ++i) {
    const auto& [data, count, rows, columns] = *tensors[i];
    const int64_t shape[] = {count, rows, columns};
    const size_t bytes = count * rows * columns * factor.element_bytes;
    succeeded(ort::CreateTensorWithDataAsOrtValue(api, device, const_cast<void*>(data), bytes,
                                                  shape, 3, factor.type, &values[i]));
  }
  if (!failed())
    succeeded(ort::InvokeOp(api, context_, kernel_.products[transposed], values, 2, values + 2, 1));
  for (OrtValue* value : values) ort::ReleaseValue(api, value);
}

}  // namespace graphopt
