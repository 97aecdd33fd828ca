// All that a CPU kernel uses.
#pragma once

#include "mma.h"
#include "tile.h"
#include "vector_math.h"
#include "vector_random.h"
#include "workspace.h"
