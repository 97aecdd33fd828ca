"""A schedule: a nest's domain, and where its values are staged."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.staging import Layout, Memory, Staged
from graphopt.fusion.schedule.tensorizing import Tensorized
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

# A reduction is factored by where its leaves run, from the cheapest meeting place to the dearest.
_LEVELS = (
    (Binding.MMA, Binding.TILE),
    (Binding.SERIAL, Binding.UNROLLED),
    (Binding.VECTOR,),
    (Binding.THREAD_X,),
    (Binding.THREAD_Y,),
    (Binding.CLUSTER,),
    (Binding.GRID,),
)


class Schedule:
    """The loops over rows that come before the first over columns enclose all the sweeps.

    `row` is the innermost of them, and `sweep` has the loops inside it. Each reduction is staged
    there, with an accumulator for each point of the `inner_rows`.
    """

    def __init__(self, name: str, nest: Nest, domain: Domain) -> None:
        self.name, self.nest, self.domain = name, nest, domain
        self.staged: list[Staged] = []
        self.tensorized: Tensorized | None = None
        self.likely = sc.TRUE  # of the rows' leaves; where it holds, a path of its own is taken
        self.wanted = sc.TRUE  # of the grid's leaves; where it fails, a task does nothing
        self.may_give_up = False  # if a check in it fails, other code runs the kernel instead
        self.blocks: Axis | None = None  # of the sweep; each trip's sums are first made apart
        loops = domain.bound_to(Binding.SERIAL, Binding.UNROLLED)
        first = next((i for i, leaf in enumerate(loops) if domain.is_reduced(leaf)), len(loops))
        self.outer, self.sweep = tuple(loops[:first]), tuple(loops[first:])
        self.row = self.outer[-1] if self.outer else None
        self.inner_rows = tuple(leaf for leaf in self.sweep if not domain.is_reduced(leaf))
        for stage in nest.reductions:
            result = stage.target.symbol
            self.stage(result, result.name, self.row, Memory.PRIVATE, Layout(self.inner_rows))

    def stage(
        self,
        value: Expr,
        name: str,
        at: Axis | None,
        memory: Memory,
        layout: Layout,
        loops: Domain | None = None,
        padding: float | None = None,
    ) -> None:
        """Give a value a place: see `Staged`. A reduction goes by the symbol of its result."""
        is_result = value.op == "symbol"
        buffer = value if is_result else sc.symbol(f"{name}{len(self.staged)}", value.dtype)
        self.staged.append(Staged(value, buffer, at, memory, layout, loops, padding))

    def tensorize(self, tile: Tensorized) -> None:
        """Replace the innermost leaves by a matrix instruction.

        That factors the reduction: the tile sums along its depth, and the loops outside it join
        those sums in the accumulators.
        """
        innermost = [*tile.depth, tile.rows, tile.vectors]
        if self.domain.bound_to(Binding.SERIAL)[-len(innermost) :] != innermost:
            raise ValueError("tensorize takes the innermost loops: a depth, rows and vectors")
        if not all(map(self.domain.is_reduced, tile.depth)) or not self.has_rows_in_lanes:
            raise ValueError("a matrix instruction reduces its depth, and none of its lanes")
        if len(self.nest.reductions) != 1:
            raise ValueError("tensorize takes a nest with one product")
        self.domain.bind(Binding.MMA, *tile.depth)
        self.tensorized = tile

    @cached_property
    def chain(self) -> Sequence[Domain]:
        """The producers of successive rfactors, and the last consumer."""
        chain, rest = [], self.domain
        for level in _LEVELS:
            chosen = [rest.leaves.index(a) for a in rest.reduced if rest.binding(a) in level]
            if 0 < len(chosen) < len(rest.reduced):
                producer, rest = rest.rfactor(chosen)
                chain.append(producer)
        return [*chain, rest]

    @property
    def spans_grid(self) -> bool:
        shares = filter(self.domain.is_reduced, self.domain.bound_to(Binding.GRID))
        return any(leaf.extent is not sc.ONE for leaf in shares)

    @property
    def has_rows_in_lanes(self) -> bool:
        return not any(map(self.domain.is_reduced, self.domain.bound_to(Binding.VECTOR)))

    def __str__(self) -> str:
        lines = [str(self.domain), *(f"stage    {staged}" for staged in self.staged)]
        lines += [f"blocks   sums restart at each {self.blocks.name}"] if self.blocks else []
        lines += [f"mma      {self.tensorized}"] if self.tensorized else []
        for level in self.chain if len(self.chain) > 1 else ():
            names = ", ".join(f"{a.name} ({level.binding(a).value})" for a in level.reduced)
            lines.append(f"{'then' if level.rfactor_domain is None else 'rfactor':9}reduce {names}")
        return "\n".join(lines)
