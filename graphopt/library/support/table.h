// What the generated library.cc tells the runtime about a library's ops.
#pragma once

#include "call.h"

namespace graphopt {

using Launcher = void (*)(Call&);

constexpr int kMostTargets = 16;

struct Target {
  const char* name;
  bool (*runs_here)();
};

struct Operand {
  int type, element_bytes;
  bool on_host;
};

struct Image {
  int architecture;  // 90 for sm_90
  bool is_ptx;
  const void* code;
};

template <class T> struct List {
  const T* items;
  int count;
  const T* begin() const { return items; }
  const T* end() const { return items + count; }
};

enum class Device { ALL, CPU, GPU };  // the sessions that an op is registered for

struct Operator {
  const char* name;
  List<Operand> inputs, outputs;
  const Launcher* cpu;  // for each target; null where onnxruntime is to inline it
  Device device;
  bool is_random;
  Launcher cuda;        // null if the library has no CUDA kernels
  List<const char*> functions;
  List<Image> images;
  Operand factor;  // of the products that its CUDA launcher leaves to onnxruntime, if any
};

#define LIST(array) {array, sizeof(array) / sizeof(*(array))}

#ifdef _WIN32
#define GRAPHOPT_CONSTANTS ".pushsection .rdata, \"dr\""
#define GRAPHOPT_HIDDEN(symbol)
#else
#define GRAPHOPT_CONSTANTS ".pushsection .rodata"
#define GRAPHOPT_HIDDEN(symbol) ".hidden " #symbol "; "
#endif

// The contents of the file that is named like the symbol.
#define EMBED(symbol)                                                                  \
  asm(GRAPHOPT_CONSTANTS "; .globl " #symbol "; " GRAPHOPT_HIDDEN(symbol) ".balign 16; " \
      #symbol ": .incbin \"" #symbol "\"; .popsection")
#define EMBEDDED(symbol) extern "C" __attribute__((visibility("hidden"))) const char symbol[]

extern const char kDomain[];
extern const int kCudaRelease;  // that built the images, as a driver counts: 12080 for 12.8
extern const List<Target> kTargets;  // the best is last
extern const List<Operator> kOperators;

}  // namespace graphopt
