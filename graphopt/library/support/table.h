// What the generated library.cc tells the runtime about a library's ops.
#pragma once

#include "call.h"

namespace graphopt {

using Launcher = void (*)(Call&);

enum InstructionSet { kBaseline, kAvx2, kAvx512, kInstructionSets };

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

struct Operator {
  const char* name;
  List<Operand> inputs, outputs;
  Launcher cpu[kInstructionSets];  // null where the library was built for another architecture
  Launcher cuda;                   // null if the library has no CUDA kernels
  List<const char*> functions;
  List<Image> images;
};

#define LIST(array) {array, sizeof(array) / sizeof(*(array))}

#define EMBED(symbol, file)                                                         \
  asm(".pushsection .rodata; .balign 16; " #symbol ": .incbin \"" file "\"; .popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char symbol[]

extern const char kDomain[];
extern const List<Operator> kOperators;

}  // namespace graphopt
