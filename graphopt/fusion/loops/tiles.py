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
    read,
)
from graphopt.fusion.plan.factors import Term
from graphopt.fusion.schedule.domain import Axis
from graphopt.fusion.schedule.tensorizing import UNROLLED_STEPS, Tensorized
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def _at(expr: Expr, axis: Axis, index: Expr | int) -> Expr:
    return expr if axis.index is sc.ZERO else sc.substitute(expr, {axis.index: sc.add(index, None)})


class Tiles:
    """A tile has no predicates. Past the matrix's edge, it repeats the last row or vector.

    It adds its sums to `total`. Unless they are scaled, that holds nothing where `is_first` does.
    """

    def __init__(self, tile: Tensorized, loops: Loops, total: Accumulator, is_first: Expr) -> None:
        self._tile, self._loops, self._total, self._is_first = tile, loops, total, is_first
        self._real_rows, self._real_vectors = map(loops.real_trips, (tile.rows, tile.vectors))

    def product(self, term: Term, ahead: Sequence[Prefetch]) -> Iterator[Statement]:
        for lower, height in itertools.pairwise([0, *self._tile.heights]):
            applies = (self._real_rows > lower) & (self._real_rows <= height)
            if applies is not sc.FALSE:
                yield When(applies, list(self._of_height(height, lower + 1, term, ahead)))

    def _of_height(
        self, height: int, sure_rows: int, term: Term, ahead: Sequence[Prefetch]
    ) -> Iterator[Statement]:
        tile, total, width = self._tile, self._total, int(self._tile.vectors.extent)
        rows = [i if i < sure_rows else sc.minimum(i, self._real_rows - 1) for i in range(height)]
        vectors = [sc.minimum(j, self._real_vectors - 1) if j else 0 for j in range(width)]
        left = [_at(term.left, tile.rows, row) for row in rows]
        right = [_at(term.right, tile.vectors, vector) for vector in vectors]
        sums, count = sc.symbol("sums", term.left.dtype), height * width
        yield Declare(sums, count)
        zero = sc.const(0, sums.dtype)
        yield from (Assign([sums], sc.const(slot), [zero]) for slot in range(count))
        step = Mma(tile.instruction.name, sums, left, right)
        yield from self._along_depth(step, ahead)
        corner = _at(_at(total.slot, tile.rows, 0), tile.vectors, 0)
        if term.scale is None:
            yield Join(total.parts[0], corner, sums, count, self._is_first)
            return
        for slot, (row, vector) in enumerate(itertools.product(rows, vectors)):
            scale = _at(_at(term.scale, tile.rows, row), tile.vectors, vector)
            own = sc.cast(read(sums, sc.const(slot), total.lane), scale.dtype)
            place = total.in_slot(corner + slot)
            yield place.assign((sc.call("multiply_add", own, scale, place.result(by_lane=True)),))

    def _along_depth(self, step: Mma, ahead: Sequence[Prefetch]) -> Sequence[Statement]:
        """Each hint goes in the innermost loop that moves it."""
        body: Sequence[Statement] = [step]
        pending = list(ahead)
        for axis in (axis for axis in reversed(self._tile.depth) if axis.index is not sc.ZERO):
            own = [hint for hint in pending if axis.index in hint.offset.free]
            pending = [hint for hint in pending if hint not in own]
            unrolled = axis == self._tile.depth[-1] and axis.extent.hi <= UNROLLED_STEPS
            lines = [*own, *body]
            body = [Loop(axis.index, sc.ZERO, self._loops.real_trips(axis), lines, unrolled)]
        return [*pending, *body]
