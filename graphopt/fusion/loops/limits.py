"""Serial loops from leaf axes, with the bounds predicates turned into loop limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.loops.statements import Loop, Statement
from graphopt.fusion.schedule.domain import Axis, Binding, Domain, trips_within
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

Known = Mapping[Expr, Expr]  # the predicates that are sure to hold, each mapped to true
Body = Callable[[Known], Sequence[Statement]]
Entry = Callable[[Axis, frozenset[Expr]], Sequence[Statement]]


class Loops:
    """With `peel`, full vectors get a loop of their own, free of predicates, before the rest.

    `entering` gives the statements that each iteration of a loop starts with.
    """

    def __init__(
        self, domain: Domain, bounds: Expr, lane: Expr, peel: bool, entering: Entry = lambda *_: ()
    ) -> None:
        self._domain, self._lane, self._peel, self._entering = domain, lane, peel, entering
        self._bounds = [bound for bound in sc.conjuncts(bounds) if bound.op == "negative"]
        serial = domain.bound_to(Binding.SERIAL, Binding.UNROLLED, Binding.MMA, Binding.REPEAT)
        self._serial = {leaf.index for leaf in serial} - {sc.ZERO}

    def around(
        self, leaves: Sequence[Axis], known: Known, body: Body, open_: frozenset[Expr] = frozenset()
    ) -> Sequence[Statement]:
        """`open_` holds the indices of the enclosing loops."""
        if not leaves:
            return body(known)
        index = leaves[0].index

        def inside(bounds: Sequence[Expr]) -> Sequence[Statement]:
            sure = {**known, **dict.fromkeys(bounds, sc.TRUE)}
            first = self._entering(leaves[0], open_ | {index})
            return [*first, *self.around(leaves[1:], sure, body, open_ | {index})]

        if index is sc.ZERO:
            return inside([])
        if self._domain.binding(leaves[0]) is Binding.UNROLLED:
            return [Loop(index, sc.ZERO, leaves[0].extent, inside([]), unrolled=True)]
        limiting = [b for b in self._decided(known, open_ | {index}) if self._limits(b, index)]
        uniform = [bound for bound in limiting if self._lane not in bound.free]
        stop = self._trips(limiting, index, sc.ZERO)
        if not self._peel or uniform == limiting:
            return [Loop(index, sc.ZERO, stop, inside(uniform))]
        full = self._trips(limiting, index, extent(self._lane) - 1)
        return [
            Loop(index, sc.ZERO, full, inside(limiting)),
            Loop(index, full, stop, inside(uniform)),
        ]

    def real_trips(self, axis: Axis) -> Expr:
        """How many iterations of an innermost loop stand for a real point in their first lane."""
        first = {leaf.index: sc.ZERO for leaf in self._domain.bound_to(Binding.REPEAT)}
        bounds = (sc.substitute(bound, first) for bound in self._bounds if axis.index in bound.free)
        limiting = [b for b in bounds if b.op == "negative" and self._limits(b, axis.index)]
        return self._trips(limiting, axis.index, sc.ZERO)

    def _decided(self, known: Known, open_: frozenset[Expr]) -> list[Expr]:
        return [b for b in self._bounds if b not in known and b.free & self._serial <= open_]

    def _limits(self, bound: Expr, index: Expr) -> bool:
        """Whether the bound holds for the first iterations and lanes, and for no later ones."""
        step, lane_step = (sc.coefficient_of(bound.operand, v) for v in (index, self._lane))
        by_lane = self._lane is sc.ZERO or lane_step in (sc.ZERO, sc.ONE)
        return step is not None and step.lo > 0 and by_lane

    def _trips(self, bounds: Sequence[Expr], index: Expr, lane: Expr) -> Expr:
        return trips_within(bounds, index, {} if self._lane is sc.ZERO else {self._lane: lane})
