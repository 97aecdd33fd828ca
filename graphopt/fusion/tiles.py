"""Fetching a nest's transposed operands into a tile, along their own fast axis."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphopt.fusion.domain import Binding
from graphopt.fusion.looping import Known, Loops
from graphopt.fusion.loops import Barrier, Note, Statement, Store, Turn
from graphopt.fusion.nest import Access
from graphopt.fusion.primitives import Buffer, extent, load
from graphopt.fusion.schedule import Schedule, Tile
from graphopt.ir import scalar as sc
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr


@dataclass
class Fetch:
    statements: list[Statement] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    loads: dict[Expr, Expr] = field(default_factory=dict)  # what to read in place of each load


def fetch_tile(schedule: Schedule, on_grid: sc.Rewrite, lane: Expr, peel: bool) -> Fetch:
    tile, fetch = known(schedule.tile), Fetch()
    rows, columns = extent(tile.row), extent(tile.column)
    put = got = sc.swizzle(tile.row, tile.column, int(columns))
    if not tile.swizzled:
        put, got = tile.row * columns + tile.column, tile.column * rows + tile.row
    put, got = tile.domain.express(put, tile.step), schedule.domain.express(got, tile.step)
    values: dict[Expr, Expr] = {}
    after: list[Statement] = [Barrier()] if tile.swizzled else []
    for expr in schedule.nest.expressions():
        if expr.op != "load" or Access(*expr.args[:2]) not in tile.accesses:
            continue
        symbol = ready = sc.symbol(f"tile{len(values)}", expr.dtype.computed_as)
        values[symbol] = sc.cast(on_grid(tile.domain.express(expr)), symbol.dtype)
        if not tile.swizzled:
            ready = sc.symbol(f"{symbol.name}_turned", symbol.dtype)
            used = on_grid(_used(tile, tile.row)), on_grid(_used(tile, tile.column))
            after.append(Turn(symbol, ready, (rows, columns), used))
        fetch.buffers += [Buffer(each, rows * columns) for each in dict.fromkeys((symbol, ready))]
        fetch.loads[expr] = sc.cast(load(ready, got), expr.dtype)
        fetch.loads[sc.cast(expr, symbol.dtype)] = load(ready, got)

    def point(sure: Known) -> list[Statement]:
        return [Store(s, put, sc.substitute(value, sure), sc.TRUE) for s, value in values.items()]

    loops = Loops(tile.domain, on_grid(tile.domain.bounds(False)), lane, peel)
    fetching = loops.around(tile.domain.bound_to(Binding.SERIAL, Binding.UNROLLED), {}, point)
    fetch.statements = [Note("the transposed operands, through a tile"), *fetching, *after]
    return fetch


def _used(tile: Tile, side: Expr) -> Expr:
    """How much of a side lies within the tensor: all of it, except at the tensor's edge."""
    split = next(step for step in tile.domain.history if step.results[-1].index is side)
    return sc.minimum(extent(side), split.sources[0].extent - (split.formulas[0] - side))
