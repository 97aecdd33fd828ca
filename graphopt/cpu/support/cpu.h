// All that a CPU kernel uses.
#pragma once

#include "tile.h"
#include "vector_math.h"
