// Warnings through onnxruntime's own log, so that its level and its sinks apply to them.
#include <stdio.h>

#include "kernel.h"

namespace graphopt {
namespace {

// The protobuf encoding of: <ir_version: 8, opset_import: ["log": 1]>
//                           g (float x) => (float y) { y = log.Warn(x) }
constexpr char kModel[] =
    "\x08\x08"
    "\x42\x07\x0a\x03log\x10\x01"
    "\x3a\x2c"
    "\x0a\x11\x0a\x01x\x12\x01y\x22\x04Warn\x3a\x03log"
    "\x12\x01g"
    "\x5a\x09\x0a\x01x\x12\x04\x0a\x02\x08\x01"
    "\x62\x09\x0a\x01y\x12\x04\x0a\x02\x08\x01";

struct Warning : OrtCustomOp {
  const char* text;
};

Warning warning_op(const char* text) {
  using Op = const OrtCustomOp*;
  Warning made = {};
  made.text = text;
  made.version = ort::kVersion;
  made.GetName = [](Op) { return "Warn"; };
  made.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
  made.GetInputTypeCount = made.GetOutputTypeCount = [](Op) { return size_t(1); };
  made.GetInputType = made.GetOutputType = [](Op, size_t) { return ort::kFloat; };
  made.GetInputCharacteristic = made.GetOutputCharacteristic = [](Op, size_t) {
    return ort::kRequired;
  };
  made.GetInputMemoryType = [](Op, size_t) { return ort::kMemoryDefault; };
  made.CreateKernelV2 = [](Op op, const OrtApi* api, const OrtKernelInfo* info, void** state) {
    *state = nullptr;
    return warn(api, info, static_cast<const Warning*>(op)->text);
  };
  made.KernelDestroy = [](void*) {};
  return made;
}

}  // namespace

OrtStatus* warn(const OrtApi* api, const OrtKernelInfo* info, const char* text) {
  const OrtLogger* logger;
  if (OrtStatus* status = ort::KernelInfo_GetLogger(api, info, &logger)) return status;
  return ort::Logger_LogMessage(api, logger, ort::kWarning, text, ORT_PATH("graphopt"), 0, "");
}

// Only a kernel is given a logger, so this opens a session of one node whose kernel says the text.
void warn(const OrtApi* api, const char* text) {
  const Warning op = warning_op(text);
  OrtEnv* environment = nullptr;
  OrtSessionOptions* options = nullptr;
  OrtCustomOpDomain* domain = nullptr;
  OrtSession* session = nullptr;
  OrtStatus* status = ort::CreateEnv(api, ort::kWarning, "graphopt", &environment);
  if (!status) status = ort::CreateSessionOptions(api, &options);
  if (!status) status = ort::SetIntraOpNumThreads(api, options, 1);
  if (!status) status = ort::CreateCustomOpDomain(api, "log", &domain);
  if (!status) status = ort::CustomOpDomain_Add(api, domain, &op);
  if (!status) status = ort::AddCustomOpDomain(api, options, domain);
  if (!status)
    status = ort::CreateSessionFromArray(api, environment, kModel, sizeof kModel - 1, options,
                                         &session);
  // Python's onnxruntime before 1.22 has a log of its own, and allows no second one.
  if (status) fprintf(stderr, "%s\n", text);
  ort::ReleaseStatus(api, status);
  ort::ReleaseSession(api, session);
  ort::ReleaseSessionOptions(api, options);
  ort::ReleaseCustomOpDomain(api, domain);
  ort::ReleaseEnv(api, environment);
}

}  // namespace graphopt
