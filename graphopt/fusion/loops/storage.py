"""The statements that declare, fill and read the buffers of staged values."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.fusion.decompose.primitives import Buffer, load
from graphopt.fusion.loops.limits import Known, Loops
from graphopt.fusion.loops.statements import (
    Assign,
    Barrier,
    Declare,
    Note,
    Statement,
    Store,
    Turn,
    read,
)
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.staging import Memory, Order, Staged
from graphopt.ir import scalar as sc
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr


class Storage:
    """For one schedule. `on_grid` puts the grid's leaves in terms of the task."""

    def __init__(self, schedule: Schedule, on_grid: sc.Rewrite, peel: bool) -> None:
        self._domain, self._on_grid, self._peel = schedule.domain, on_grid, peel
        self._lane = schedule.domain.index_of(Binding.VECTOR)
        self._ahead = [staged for staged in schedule.staged if staged.loops is not None]
        self.shared: dict[Expr, Buffer] = {}
        self.fetched: dict[Expr, Expr] = {}  # what to read in place of a value that is staged ahead
        for staged in self._ahead:
            value = staged.value
            self.fetched[value] = self.reading(staged)
            if value.op == "cast" and value.dtype is value.operand.dtype.computed_as:
                self.fetched[value.operand] = sc.cast(self.fetched[value], value.operand.dtype)

    def declared(self, staged: Staged) -> list[Statement]:
        if staged.memory is Memory.PRIVATE:
            return [Declare(staged.buffer, staged.layout.size.hi)]
        for symbol in (_written(staged), staged.buffer):
            self.shared[symbol] = Buffer(symbol, staged.layout.size)
        return []

    def reading(self, staged: Staged) -> Expr:
        offset = self._domain.express(staged.layout.offset())
        if staged.memory is Memory.PRIVATE:
            return read(staged.buffer, offset, self._lane)
        return load(staged.buffer, offset)

    def writing(self, staged: Staged, value: Expr) -> Statement:
        offset = (staged.loops or self._domain).express(staged.layout.offset(writing=True))
        if staged.memory is Memory.PRIVATE:
            return Assign([staged.buffer], offset, [value])
        return Store(_written(staged), offset, value, sc.TRUE)

    def fetch(self, at: Axis | None, open_: frozenset[Expr]) -> list[Statement]:
        """Compute the values that are staged at this loop, and that have loops of their own."""
        together: dict[Domain, list[Staged]] = {}
        for staged in self._ahead:
            if staged.at == at:
                together.setdefault(known(staged.loops), []).append(staged)
        return [line for item in together.items() for line in self._fetched(*item, open_)]

    def _fetched(
        self, domain: Domain, values: Sequence[Staged], open_: frozenset[Expr]
    ) -> list[Statement]:
        def point(sure: Known) -> list[Statement]:
            placed = (self._on_grid(domain.express(staged.value)) for staged in values)
            return list(map(self.writing, values, map(sc.Rewrite(sure), placed)))

        layout = values[0].layout
        spanned = domain.express(layout.offset()).free
        serial = domain.bound_to(Binding.SERIAL, Binding.UNROLLED)
        bounds = self._on_grid(domain.bounds(False) & domain.bounds(True))
        loops = Loops(domain, bounds, self._lane, self._peel)
        lines: list[Statement] = [Note(f"stage {', '.join(s.buffer.name for s in values)}")]
        lines += [line for staged in values for line in self.declared(staged)]
        lines += loops.around([a for a in serial if a.index in spanned], {}, point, open_)
        if layout.order is Order.TURNED:
            column, row = layout.axes
            used = self._on_grid(_used(domain, row)), self._on_grid(_used(domain, column))
            lines += [
                Turn(_written(s), s.buffer, (row.extent, column.extent), used) for s in values
            ]
        return [*lines, Barrier()] if domain.bound_to(Binding.THREAD_X) else lines


def _written(staged: Staged) -> Expr:
    if staged.layout.order is not Order.TURNED:
        return staged.buffer
    return sc.symbol(f"{staged.buffer.name}_unturned", staged.buffer.dtype)


def _used(domain: Domain, side: Axis) -> Expr:
    """How much of a tile's side lies within the tensor: all of it, except at the tensor's edge."""
    split = next(step for step in domain.history if step.results[-1] == side)
    start = domain.express(split.formulas[0] - side.index)
    return sc.minimum(side.extent, split.sources[0].extent - start)
