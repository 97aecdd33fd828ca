// All that a generated kernel uses.
#pragma once

#include "quick_math.cuh"
#include "random.cuh"
#include "vector.cuh"
