// Pairs of bfloat16, in AMX.
#pragma once

#include "amx.h"

namespace graphopt {
namespace {

GRAPHOPT_TILE_PRODUCT(BFloatTiles, tdpbf16ps, BFloatWord);
using tdpbf16ps = Amx<BFloatTiles>;

}  // namespace
}  // namespace graphopt
