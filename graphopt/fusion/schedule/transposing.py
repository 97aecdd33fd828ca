"""Tiles, through which operands are read along one axis and used along another."""

from __future__ import annotations

from collections.abc import Callable, Collection

from graphopt.fusion.plan.nest import Access, Nest
from graphopt.fusion.plan.strides import inner_run
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.staging import Layout, Memory
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def tiled_domain(
    nest: Nest, axis: Expr, size: Callable[[Axis, bool], int]
) -> tuple[Domain, Axis, Axis]:
    """A grid of tiles over `axis` and the innermost run, and a tile's row and column.

    `size(whole, is_run)` is a tile's extent along each.
    """
    domain, (_, run) = Domain(nest.rows), inner_run(nest, nest.rows[nest.rows.index(axis) + 1 :])
    lead = nest.rows[: -len(run)]
    across, along = domain.axes([axis])[0], domain.merge(domain.axes(run), "run")
    bands, column = domain.split(across, size(across, False), "band column")
    chunks, row = domain.split(along, size(along, True), "chunk row")
    domain.reorder(chunks, bands)
    others = domain.axes(other for other in lead if other is not axis)
    domain.bind(Binding.GRID, *others, chunks, bands)
    return domain, row, column


def widened_loads(nest: Nest, accesses: Collection[Access]) -> list[Expr]:
    """One for each guard that an access is loaded under."""
    loads = (
        e for e in nest.expressions() if e.op == "load" and Access(e.buffer, e.offset) in accesses
    )
    return [sc.cast(load, load.dtype.computed_as) for load in loads]


def through_tiles(
    schedule: Schedule, accesses: Collection[Access], layout: Layout, fetch: Domain
) -> Schedule:
    for value in widened_loads(schedule.nest, accesses):
        schedule.stage(value, "tile", None, Memory.SHARED, layout, fetch)
    return schedule
