"""Which of a kernel's arrays are too large for the stack, and where they lie instead.

A server's threads may have small stacks. Each thread has a workspace on the heap, which it keeps
from one kernel to the next, so that it stays in that thread's cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphopt.cpu.targets import LANES
from graphopt.fusion.loops.statements import Declare, Function, Mma, flatten
from graphopt.ir.scalar import Expr

_CACHE_LINE = 64
_STACK_BYTES = 6 << 10  # for the smallest locals, which a compiler may keep in registers


@dataclass(frozen=True)
class Workspace:
    starts: dict[Expr, int]  # in bytes, by array
    size: int

    @staticmethod
    def of(function: Function) -> Workspace:
        arrays = {b.symbol: b.size.hi * b.symbol.dtype.size for b in function.shared}
        starts, size = {}, 0
        for array, length in (arrays | _large_locals(function)).items():
            starts[array] = size
            size += length + -length % _CACHE_LINE
        return Workspace(starts, size)


def _large_locals(function: Function) -> dict[Expr, int]:
    """With their bytes. Those of one name are never in use together, and a tile is registers."""
    lines, sizes = list(flatten(function.body)), dict[Expr, int]()
    tiles = {line.sums for line in lines if isinstance(line, Mma)}
    for line in lines:
        if isinstance(line, Declare) and line.slots > 1 and line.local not in tiles:
            element = max(line.local.dtype.size, 4)  # a mask has 32 bits to a lane
            sizes[line.local] = max(sizes.get(line.local, 0), line.slots * LANES * element)
    large, total = {}, 0
    for local in sorted(sizes, key=sizes.__getitem__):
        total += sizes[local]
        if total > _STACK_BYTES:
            large[local] = sizes[local]
    return large
