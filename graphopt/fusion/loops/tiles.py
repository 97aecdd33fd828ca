"""The register tiles of a tensorized schedule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from graphopt.fusion.loops.combining import Accumulator
from graphopt.fusion.loops.limits import Loops
from graphopt.fusion.loops.statements import (
    Assign,
    Declare,
    Join,
    Loop,
    Mma,
    Prefetch,
    Statement,
    When,
)
from graphopt.fusion.schedule.domain import Axis
from graphopt.fusion.schedule.tensorizing import Tensorized
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def _at(expr: Expr, axis: Axis, index: Expr | int) -> Expr:
    return expr if axis.index is sc.ZERO else sc.substitute(expr, {axis.index: sc.add(index, None)})


class Tiles:
    """A tile has no predicates. Past the matrix's edge, it repeats the last row or vector.

    It adds its sums to `total`, which holds nothing yet where `is_first` does.
    """

    def __init__(self, tile: Tensorized, loops: Loops, total: Accumulator, is_first: Expr) -> None:
        self._tile, self._total, self._is_first = tile, total, is_first
        self._real_rows, self._real_vectors, self._steps = map(
            loops.real_trips, (tile.rows, tile.vectors, tile.depth)
        )

    def product(self, term: Expr, ahead: Sequence[Prefetch]) -> Iterator[Statement]:
        for lower, height in itertools.pairwise([0, *self._tile.heights]):
            applies = (self._real_rows > lower) & (self._real_rows <= height)
            if applies is not sc.FALSE:
                yield When(applies, list(self._of_height(height, lower + 1, term, ahead)))

    def _of_height(
        self, height: int, sure_rows: int, term: Expr, ahead: Sequence[Prefetch]
    ) -> Iterator[Statement]:
        tile, total, width = self._tile, self._total, int(self._tile.vectors.extent)
        rows = (i if i < sure_rows else sc.minimum(i, self._real_rows - 1) for i in range(height))
        vectors = (sc.minimum(j, self._real_vectors - 1) if j else 0 for j in range(width))
        left = [_at(term.args[0], tile.rows, row) for row in rows]
        right = [_at(term.args[1], tile.vectors, vector) for vector in vectors]
        sums, count = sc.symbol("sums", term.dtype), height * width
        yield Declare(sums, count)
        yield from (Assign([sums], sc.const(slot), total.identity) for slot in range(count))
        step = Mma(tile.instruction.name, sums, left, right)
        yield Loop(tile.depth.index, sc.ZERO, self._steps, [*ahead, step])
        corner = _at(_at(total.slot, tile.rows, 0), tile.vectors, 0)
        yield Join(total.parts[0], corner, sums, count, self._is_first)
