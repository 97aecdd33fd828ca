"""Placing stages at the loops of another nest, as Halide's compute_at does.

The leaves that are bound to TILE span one tile. A placed stage is written in terms of the root
axes, and is computed for one tile at a time, under a schedule of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from graphopt.fusion.decompose.primitives import Buffer, extents, linear, load, unravel, volume
from graphopt.fusion.decompose.reducers import Reducer
from graphopt.fusion.plan.nest import Nest, NestBuilder
from graphopt.fusion.schedule.domain import Axis, Binding, Domain, trips_within
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr

_CACHE_LINE, _CACHE_SET = 16, 256  # in elements


@dataclass(frozen=True)
class Size:
    """Gives a symbol its value for the parts that follow, whose extents it may be."""

    symbol: Expr
    value: Expr


@dataclass(frozen=True)
class Repeat:
    index: Expr
    count: Expr
    parts: Sequence[Part]


Part: TypeAlias = Schedule | Size | Repeat


class Pipeline(Schedule):
    """A task runs the `parts` in order. They hand their tiles on through its `buffers`."""

    def __init__(self, name: str, nest: Nest, domain: Domain) -> None:
        super().__init__(name, nest, domain)
        self.staged = []  # the reduction's state is among the buffers
        grid = [leaf.index for leaf in domain.bound_to(Binding.GRID) if leaf.index is not sc.ZERO]
        self.task = sc.position("job", volume(grid))
        self._names = dict(zip(grid, unravel(self.task, extents(grid)), strict=True))
        self._bounds = sc.conjuncts(domain.bounds(False) & domain.bounds(True))
        self.buffers: dict[Expr, Buffer] = {}
        self.parts: list[Part] = []
        self._serial = itertools.count()

    def span(self, leaf: Axis, count: Expr | None = None) -> Expr:
        """The index along a leaf of the tile in hand. It ends at the bounds, or after `count`."""
        if (trips := self._trips(leaf) if count is None else count) is leaf.extent:
            self._names.pop(leaf.index, None)
            return leaf.index
        name = f"{leaf.name}_span{next(self._serial) or ''}"
        self.parts.append(Size(size := sc.symbol(name, lo=1, hi=leaf.extent.hi), trips))
        self._names[leaf.index] = sc.position(leaf.name, size)
        return self._names[leaf.index]

    def _trips(self, leaf: Axis) -> Expr:
        """How far a leaf stays within bounds, with those inside it at their start."""
        inner = self.domain.leaves[self.domain.leaves.index(leaf) + 1 :]
        start = {each.index: sc.ZERO for each in inner if each.index is not sc.ZERO}
        bounds = (bound for bound in self._bounds if leaf.index in bound.free)
        return sc.substitute(trips_within(bounds, leaf.index, start), self._names)

    def placed(self, expr: Expr) -> Expr:
        """An expression of the root axes, at a point of the tile in hand."""
        within = sc.substitute(self.domain.express(expr), dict.fromkeys(self._bounds, sc.TRUE))
        return sc.substitute(within, self._names)

    def tile(self, name: str, *index: Expr) -> Expr:
        """The element of a buffer that holds one tile of a value."""
        *outer, last = (size.hi for size in extents(index))
        # Rows that are a multiple of the cache's sets apart would evict one another.
        shape = [*map(sc.const, outer), sc.const(last + _CACHE_LINE * (last % _CACHE_SET == 0))]
        symbol = sc.symbol(name, FLOAT32)
        self.buffers[symbol] = Buffer(symbol, sc.product(shape) + _CACHE_LINE)
        return load(symbol, linear(index, shape))

    def place_of(self, element: Expr) -> tuple[Buffer, Expr]:
        """The buffer and the offset of a tile's element."""
        return self.buffers[element.buffer], element.offset

    def extreme(
        self,
        name: str,
        reducer: Reducer,
        value: Expr,
        index: Expr,
        build: Callable[[Nest], Schedule],
    ) -> Expr:
        """Of a value along one index of the tile, computed here under the schedule from `build`."""
        nest, result = NestBuilder((), (index,)), self.tile(name, sc.ZERO)
        nest.store(*self.place_of(result), nest.reduce(reducer.name, reducer, value))
        self.compute(name.replace("_", " "), build(nest.built()))
        return result

    def compute(self, name: str, schedule: Schedule) -> None:
        """At the loop in hand, or once for the task."""
        schedule.name = name
        self.parts.append(schedule)

    @contextmanager
    def _inside(self, index: Expr, count: Expr) -> Iterator[None]:
        outer, self.parts = self.parts, []
        yield
        self.parts = [*outer, Repeat(index, count, self.parts)]

    def at(self, leaf: Axis) -> AbstractContextManager[None]:
        """What is computed in this context is so in each trip of a serial leaf."""
        return self._inside(leaf.index, self._trips(leaf))

    def only_if(self, condition: Expr) -> AbstractContextManager[None]:
        return self._inside(sc.ZERO, sc.where(condition, sc.ONE, sc.ZERO))

    @property
    def schedules(self) -> list[Schedule]:
        return list(_schedules(self.parts))


def _schedules(parts: Sequence[Part]) -> Iterator[Schedule]:
    for part in parts:
        if isinstance(part, Repeat):
            yield from _schedules(part.parts)
        elif isinstance(part, Schedule):
            yield part
