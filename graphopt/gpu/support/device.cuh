// All that a generated kernel uses.
#pragma once

#include "quick_math.cuh"
#include "vector.cuh"
