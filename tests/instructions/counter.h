// How often a model of an instruction has run, which a test reads from the library.
#pragma once

#include "models.h"

extern "C" __attribute__((weak, visibility("default"))) long modelled_calls = 0;

inline void count_call() { __atomic_fetch_add(&modelled_calls, 1, __ATOMIC_RELAXED); }
