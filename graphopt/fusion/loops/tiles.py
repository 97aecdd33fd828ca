"""The register tiles of a tensorized schedule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphopt.fusion.loops.combining import Accumulator
from graphopt.fusion.loops.limits import Loops
from graphopt.fusion.loops.statements import (
    Assign,
    BlockMma,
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

_MOST_UNROLLED = 9  # steps, of several short axes


def _at(expr: Expr, axis: Axis, index: Expr | int) -> Expr:
    return expr if axis.index is sc.ZERO else sc.substitute(expr, {axis.index: sc.add(index, None)})


def _looped(
    axis: Axis, trips: Expr, body: Sequence[Statement], unrolled: bool = False
) -> Sequence[Statement]:
    if axis.index is sc.ZERO:
        return [When(trips > 0, body)]
    return [Loop(axis.index, sc.ZERO, trips, body, unrolled)]


class Tiles:
    """A tile has no predicates. Past the matrix's edge, it repeats the last row or vector.

    It adds its sums to `total`. Unless they are scaled, that holds nothing where `is_first` does.
    """

    def __init__(self, tile: Tensorized, loops: Loops, total: Accumulator, is_first: Expr) -> None:
        self._tile, self._loops, self._total, self._is_first = tile, loops, total, is_first
        self._real_rows, self._real_vectors = map(loops.real_trips, (tile.rows, tile.vectors))

    def product(self, term: Term, ahead: Sequence[Prefetch]) -> Iterator[Statement]:
        tile, total, width = self._tile, self._total, int(self._tile.vectors.extent)
        corner = _at(_at(total.slot, tile.rows, 0), tile.vectors, 0)
        join = Join(total.parts[0], corner, sc.symbol("sums", term.word.sums), 0, self._is_first)
        if term.scale is not None:
            # They wait in memory, so that the scales take no registers from the tile.
            unscaled = sc.symbol("unscaled", term.word.sums)
            join = replace(join, totals=unscaled, slot=sc.ZERO, is_first=sc.TRUE)
            yield Declare(unscaled, tile.heights[-1] * width)
        if tile.instruction.block:
            yield from self._of_block(term, join, ahead)
        for lower, height in itertools.pairwise(
            [] if tile.instruction.block else [0, *tile.heights]
        ):
            applies = (self._real_rows > lower) & (self._real_rows <= height)
            if applies is not sc.FALSE:
                lines = self._of_height(height, lower + 1, term, join.sums, ahead)
                yield When(applies, [*lines, replace(join, count=height * width)])
        if term.scale is not None:
            own = read(join.totals, tile.rows.index * width + tile.vectors.index, total.lane)
            sums = sc.cast(own, term.scale.dtype)
            if term.offset is not None:
                steps = math.prod(int(axis.extent) for axis in tile.depth)
                sums = sc.call("multiply_add", term.offset, sc.const(-steps, sums.dtype), sums)
            terms = sums, term.scale, total.result(by_lane=True)
            scaled = total.assign((sc.call("multiply_add", *terms),))
            yield from _looped(
                tile.rows, self._real_rows, _looped(tile.vectors, self._real_vectors, [scaled])
            )

    def _of_block(self, term: Term, join: Join, ahead: Sequence[Prefetch]) -> Iterator[Statement]:
        """Its sums go to memory, and so straight to their place if they are to be scaled."""
        tile, count = self._tile, self._tile.heights[-1] * int(self._tile.vectors.extent)
        leaves = (*tile.depth, tile.rows, tile.vectors)
        corner = sc.Rewrite(dict.fromkeys([self._total.lane, *(a.index for a in leaves)], sc.ZERO))

        def stride(factor: Expr, axis: Axis) -> Expr:
            return corner(_at(factor.offset, axis, 1)) - corner(factor.offset)

        steps = sc.product(
            [self._loops.real_trips(tile.depth[0]), *(a.extent for a in tile.depth[1:])]
        )
        vector_stride = sc.where(self._real_vectors > 1, stride(term.right, tile.vectors), 0)
        live = sc.or_(
            *(
                _at(term.live, tile.rows, sc.minimum(row, sc.maximum(self._real_rows - 1, 0)))
                for row in range(tile.heights[-1])
            )
        )
        sizes = (
            stride(term.left, tile.rows),
            self._real_rows,
            vector_stride,
            stride(term.right, tile.depth[-1]),
            sc.where(live, steps, 0),
        )
        sums = join.sums if term.scale is None else join.totals
        product = BlockMma(
            tile.instruction.name, sums, corner(term.left), corner(term.right), sizes
        )
        lines = (
            [product]
            if term.scale is not None
            else [Declare(sums, count), product, replace(join, count=count)]
        )
        yield When(self._real_rows > 0, [*self._along_depth([], sc.TRUE, ahead), *lines])

    def _of_height(
        self, height: int, sure_rows: int, term: Term, sums: Expr, ahead: Sequence[Prefetch]
    ) -> Iterator[Statement]:
        tile, width = self._tile, int(self._tile.vectors.extent)
        last = sc.maximum(self._real_rows - 1, 0)  # an index that is not negative divides faster
        rows = [i if i < sure_rows else sc.minimum(i, last) for i in range(height)]
        vectors = (sc.minimum(j, self._real_vectors - 1) if j else 0 for j in range(width))
        left = [_at(term.left, tile.rows, row) for row in rows]
        right = [_at(term.right, tile.vectors, vector) for vector in vectors]
        live = sc.or_(*(_at(term.live, tile.rows, row) for row in rows))
        count, zero = height * width, sc.const(0, sums.dtype)
        yield Declare(sums, count)
        yield from (Assign([sums], sc.const(slot), [zero]) for slot in range(count))
        yield from self._along_depth(
            [Mma(tile.instruction.name, sums, left, right, tile.columns)], live, ahead
        )

    def _along_depth(
        self, body: Sequence[Statement], live: Expr, ahead: Sequence[Prefetch]
    ) -> Sequence[Statement]:
        """Each hint goes in the innermost loop that moves it, as does the test of `live`."""
        pending, steps = list(ahead), 1
        for axis in (axis for axis in reversed(self._tile.depth) if axis.index is not sc.ZERO):
            own = [hint for hint in pending if axis.index in hint.offset.free]
            pending = [hint for hint in pending if hint not in own]
            if axis.index in live.free:
                body, live = [When(live, body)], sc.TRUE
            steps *= axis.extent.hi
            unrolled = axis.extent.hi <= UNROLLED_STEPS and steps <= _MOST_UNROLLED
            body = _looped(axis, self._loops.real_trips(axis), [*own, *body], unrolled)
        return [*pending, *(body if live is sc.TRUE else [When(live, body)])]
