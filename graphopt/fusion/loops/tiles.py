"""The register tiles of a tensorized schedule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from graphopt.fusion.loops.combining import Accumulator
from graphopt.fusion.loops.limits import Loops
from graphopt.fusion.loops.statements import (
    Assign,
    Declare,
    Loop,
    Mma,
    Prefetch,
    Statement,
    When,
    read,
)
from graphopt.fusion.schedule.domain import Axis
from graphopt.fusion.schedule.tensorizing import Tensorized
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def _at(expr: Expr, axis: Axis, index: Expr | int) -> Expr:
    return expr if axis.index is sc.ZERO else sc.substitute(expr, {axis.index: sc.add(index, None)})


class Tiles:
    """A tile has no predicates. Past the matrix's edge, it repeats the last row or vector."""

    def __init__(self, tile: Tensorized, loops: Loops, lane: Expr) -> None:
        self._tile, self._lane = tile, lane
        self._real_rows, self._real_vectors, self._steps = map(
            loops.real_trips, (tile.rows, tile.vectors, tile.depth)
        )

    def product(
        self, term: Expr, total: Accumulator, ahead: list[Prefetch], is_first: Expr
    ) -> Iterator[Statement]:
        """Sum a term along the depth. Where `is_first` holds, nothing is in `total` yet."""
        heights, rows = sorted(self._tile.heights), self._real_rows
        for lower, height in zip([0, *heights], heights, strict=False):
            if (applies := (rows > lower) & (rows <= height)) is not sc.FALSE:
                body = list(self._of_height(height, lower, term, total, ahead, is_first))
                yield When(applies, body)

    def _of_height(
        self,
        height: int,
        lower: int,
        term: Expr,
        total: Accumulator,
        ahead: list[Prefetch],
        is_first: Expr,
    ) -> Iterator[Statement]:
        tile, width = self._tile, int(self._tile.vectors.extent)
        rows = (i if i <= lower else sc.minimum(i, self._real_rows - 1) for i in range(height))
        vectors = (sc.minimum(j, self._real_vectors - 1) if j else 0 for j in range(width))
        left = [_at(term.args[0], tile.rows, row) for row in rows]
        right = [_at(term.args[1], tile.vectors, vector) for vector in vectors]
        sums = sc.symbol("sums", total.identity[0].dtype)
        places = list(enumerate(itertools.product(range(height), range(width))))
        yield Declare(sums, len(places))
        yield from (Assign([sums], sc.const(slot), total.identity) for slot, _ in places)
        step: list[Statement] = [*ahead, Mma(tile.instruction.name, sums, left, right)]
        yield Loop(tile.depth.index, sc.ZERO, self._steps, step)
        for slot, (i, j) in places:
            share = (read(sums, sc.const(slot), self._lane),)
            place = total.in_slot(_at(_at(total.slot, tile.rows, i), tile.vectors, j))
            joined = place.reducer.combine(place.state(by_lane=True), share)
            yield place.assign((sc.where(is_first, share[0], joined[0]),))
