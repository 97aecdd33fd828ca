"""A loop nest: stages that share their rows, and so share one launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Index,
    Stage,
    extent,
    extents,
    linear,
    load,
    volume,
)
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import DType
from graphopt.ir.scalar import Expr


@dataclass(frozen=True)
class Access:
    buffer: Expr
    offset: Expr

    def stride(self, axis: Expr) -> Expr | None:
        return sc.coefficient_of(self.offset, axis)


@dataclass(frozen=True)
class Nest:
    """Rows are independent. Within one, reductions sweep the columns and later stages use them.

    A stage whose axes include the columns runs at each; the others run once per row. A
    reduction's result stays with its row, and reaches memory only if a later stage stores it.
    """

    rows: Index
    columns: Index
    stages: tuple[Stage, ...]

    @property
    def reductions(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.reducer is not None]

    @property
    def stores(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.reducer is None]

    @property
    def piece(self) -> Expr:
        """The axis along which products are stacked, which their readers lack; or zero."""
        own = (axis for stage in self.reductions for axis in stage.axes)
        return next((axis for axis in own if axis not in (*self.rows, *self.columns)), sc.ZERO)

    @cached_property
    def live(self) -> Expr:
        """A test that each row loads, where that fails for which the nest stores only zeros."""
        values = [store.values[0] for store in self.stores]
        if not values or not all(
            v.op == "where" and v.args[2] is sc.const(0, v.dtype) for v in values
        ):
            return sc.TRUE
        (test, *others), own = {v.args[0] for v in values}, {s.target.symbol for s in self.stages}
        is_loaded = any(part.op == "load" for part in sc.walk([test]))
        is_by_row = test.free.isdisjoint((*self.columns, *own))
        return test if is_loaded and is_by_row and not others else sc.TRUE

    def sweeps_columns(self, stage: Stage) -> bool:
        return bool(self.columns) and self.columns[0] in stage.axes

    @cached_property
    def sweeps(self) -> list[list[Stage]]:
        """The stages over the columns, grouped so that each group needs only earlier ones."""
        depth: dict[Stage, int] = {}
        for stage in filter(self.sweeps_columns, self.stages):
            needed = (d for other, d in depth.items() if stage.reads(other.target))
            depth[stage] = max(needed, default=-1) + 1
        count = max(depth.values(), default=-1) + 1
        return [[stage for stage, d in depth.items() if d == level] for level in range(count)]

    @cached_property
    def accesses(self) -> list[Access]:
        """What the nest reads from memory and writes to it, writes first."""
        own = {stage.target.symbol for stage in self.reductions}
        stores = [Access(s.target.symbol, s.offset) for s in self.stores]
        loads = [
            Access(each.buffer, each.offset) for stage in self.stages for each in stage.loads()
        ]
        return list(dict.fromkeys(access for access in stores + loads if access.buffer not in own))

    def expressions(self) -> Iterator[Expr]:
        return sc.walk(expr for stage in self.stages for expr in (stage.offset, *stage.values))

    @property
    def points(self) -> Expr:
        return volume((*self.rows, *self.columns))

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Nest:
        return replace(self, stages=tuple(stage.rewritten(rewrite) for stage in self.stages))


class NestBuilder:
    """A nest that a scheduler needs for its own work, made a stage at a time."""

    def __init__(self, rows: Iterable[Expr], columns: Index = ()) -> None:
        self._rows, self._columns = tuple(axis for axis in rows if axis is not sc.ZERO), columns
        self._row = linear(self._rows, extents(self._rows))
        self._stages: list[Stage] = []

    def _for_each_row(self, name: str, dtype: DType) -> Buffer:
        return Buffer(sc.symbol(name, dtype), volume(self._rows))

    def reduce(self, name: str, reducer: reducers.Reducer, value: Expr) -> Expr:
        target, axes = self._for_each_row(name, value.dtype), (*self._rows, *self._columns)
        self._stages.append(Stage(target, self._row, (value,), axes, reducer, self._columns))
        return load(target.symbol, self._row)

    def store(self, target: Buffer, offset: Expr, value: Expr) -> None:
        columns = () if offset.free.isdisjoint(self._columns) else self._columns
        self._stages.append(Stage(target, offset, (value,), (*self._rows, *columns)))

    def by_row(self, name: str, value: Expr) -> Expr:
        """Store a value of each row. Returns what loads it."""
        self.store(target := self._for_each_row(name, value.dtype), self._row, value)
        return load(target.symbol, self._row)

    def built(self) -> Nest:
        return Nest(self._rows, self._columns, tuple(self._stages))


def refined(nest: Nest) -> Nest:
    """Split each axis that the stages divide, so that no division is left in the loops."""
    for expr in nest.expressions():
        if expr.op not in ("floordiv", "mod") or expr.args[0] not in (*nest.rows, *nest.columns):
            continue
        axis, divisor = expr.args
        fixed = divisor.lo >= 0 and not any(map(sc.is_position, divisor.free))
        if fixed and extent(axis) % divisor is sc.ZERO:
            return refined(_split(nest, axis, divisor))
    return nest


def _split(nest: Nest, axis: Expr, factor: Expr) -> Nest:
    outer = sc.position(f"{axis.name}a", extent(axis) // factor)
    inner = sc.position(f"{axis.name}b", factor)

    def spliced(axes: Index) -> Index:
        parts = (part for old in axes for part in ((outer, inner) if old is axis else (old,)))
        return tuple(part for part in parts if part is not sc.ZERO)

    stages = nest.rewritten(sc.Rewrite({axis: outer * factor + inner})).stages
    stages = tuple(replace(s, axes=spliced(s.axes), reduced=spliced(s.reduced)) for s in stages)
    return Nest(spliced(nest.rows), spliced(nest.columns), stages)


def in_fewer_sweeps(nest: Nest) -> Nest:
    """Use Welford's algorithm and the online softmax, for rows too long to keep at hand."""
    stages = list(nest.stages)
    for index, stage in enumerate(stages):
        if stage.reducer is reducers.SUM and stage.values[0].dtype.is_float:
            stages[index] = _one_sweep(stage, nest) or stage
    return replace(nest, stages=tuple(stages))


def ignoring_minus_infinity(nest: Nest) -> dict[Stage, Expr]:
    """The two reductions of each softmax, and its input: neither changes where that is -inf."""
    found: dict[Stage, Expr] = {}
    for total, online in zip(nest.stages, in_fewer_sweeps(nest).stages, strict=True):
        if online.reducer is reducers.ONLINE_SOFTMAX and online is not total:
            peaks = (
                s for s in nest.stages if (s.reducer, s.values) == (reducers.MAX, online.values)
            )
            found |= dict.fromkeys((*peaks, total), online.values[0])
    return found


def _one_sweep(stage: Stage, nest: Nest) -> Stage | None:
    value = stage.values[0]
    is_square = value.op == "mul" and value.args[0] is value.args[1]
    if not (is_square or value.op in ("exp", "quick_exp")) or value.args[0].op != "sub":
        return None
    x, centre = value.args[0].args
    count = sc.cast(sc.maximum(volume(nest.columns), 1), x.dtype)
    for first in nest.reductions:
        if first.values != (x,):
            continue
        for result in (each for each in stage.loads() if each.buffer is first.target.symbol):
            if is_square and first.reducer is reducers.SUM and centre is result / count:
                return replace(stage, reducer=reducers.WELFORD, values=(x,))
            if not is_square and first.reducer is reducers.MAX and centre is result:
                return replace(stage, reducer=reducers.ONLINE_SOFTMAX, values=(x,))
    return None


def connected(nests: Sequence[Nest], suffix: str) -> list[Nest]:
    """The nests, with a store to scratch memory for each reduction that a later one reads."""
    linked: list[Nest] = []
    stored: dict[Expr, Expr] = {}
    for number, nest in enumerate(nests):
        nest = nest.rewritten(sc.Rewrite(stored))
        later = [stage for other in nests[number + 1 :] for stage in other.stages]
        stores = []
        for stage in nest.reductions:
            if any(reader.reads(stage.target) for reader in later):
                result = stage.target.symbol
                stored[result] = sc.symbol(f"{result.name}_{suffix}", result.dtype)
                target, value = (
                    Buffer(stored[result], stage.target.size),
                    load(result, stage.offset),
                )
                stores.append(Stage(target, stage.offset, (value,), nest.rows))
        linked.append(replace(nest, stages=(*nest.stages, *stores)))
    return linked


def cut_between_sweeps(nest: Nest) -> list[Nest]:
    """A nest for each sweep, so that the blocks which share a row can meet in between."""
    groups = [[stage for stage in sweep if stage.reducer] for sweep in nest.sweeps]
    groups = [group for group in groups if group]
    groups[-1] += [stage for stage in nest.stores if not nest.sweeps_columns(stage)]
    nests = [Nest(nest.rows, nest.columns, tuple(group)) for group in groups]
    if wide := tuple(filter(nest.sweeps_columns, nest.stores)):
        nests.append(Nest(wide[0].axes, (), wide))
    return connected(nests, "joined")
