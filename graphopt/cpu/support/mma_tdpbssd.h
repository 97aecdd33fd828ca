// Bytes, in AMX.
#pragma once

#include "amx.h"

namespace graphopt {
namespace {

GRAPHOPT_TILE_PRODUCT(ByteTiles, tdpbssd, QuadWord);
using tdpbssd = Amx<ByteTiles>;

}  // namespace
}  // namespace graphopt
