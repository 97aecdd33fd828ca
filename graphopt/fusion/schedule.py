"""Schedules, and the questions that the CPU's and the GPU's schedulers both ask of a nest."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeAlias

from graphopt.fusion.domain import Axis, Binding, Domain
from graphopt.fusion.nest import Access, Nest, cut_between_sweeps, in_fewer_sweeps
from graphopt.fusion.primitives import Buffer, Index, Stage, extent, extents, linear, load, volume
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import INDEX
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

# A reduction is factored by where its leaves run, from the cheapest meeting place to the dearest.
LEVELS = (
    (Binding.SERIAL, Binding.UNROLLED),
    (Binding.VECTOR,),
    (Binding.THREAD_X,),
    (Binding.THREAD_Y,),
    (Binding.CLUSTER,),
    (Binding.GRID,),
)
_MAX_TILES = 4


class Keep(enum.Enum):
    """Where a row waits between two sweeps."""

    NOWHERE = "nowhere"
    REGISTERS = "registers"
    STACK = "stack"
    SHARED = "shared memory"


@dataclass(frozen=True)
class Tile:
    """Transposed loads go through a buffer that a block shares, fetched as `domain` has it.

    `row` and `column` are leaves of both domains after `step` transforms. A `swizzled` tile is
    read across as it lies; any other is turned over first.
    """

    domain: Domain
    accesses: frozenset[Access]
    row: Expr
    column: Expr
    step: int
    swizzled: bool


@dataclass(frozen=True)
class Schedule:
    name: str
    nest: Nest
    domain: Domain
    keep: Keep = Keep.NOWHERE
    kept_slots: int = 0  # the most iterations that a thread's sweep has
    tile: Tile | None = None

    @cached_property
    def chain(self) -> list[Domain]:
        """The producers of successive rfactors, and the last consumer."""
        chain, rest = [], self.domain
        for level in LEVELS:
            chosen = [
                i
                for i, leaf in enumerate(rest.leaves)
                if leaf in rest.reduced and rest.binding(leaf) in level
            ]
            if 0 < len(chosen) < len(rest.reduced):
                producer, rest = rest.rfactor(chosen)
                chain.append(producer)
        return [*chain, rest]

    @property
    def spans_grid(self) -> bool:
        shares = filter(self.domain.is_reduced, self.domain.bound_to(Binding.GRID))
        return any(leaf.extent is not sc.ONE for leaf in shares)

    def partials(self, stage: Stage) -> tuple[list[Buffer], Expr]:
        """Where each block leaves its share of a reduction that spans the grid, by state part."""
        assert stage.reducer is not None
        last, dtype = self.chain[-1], stage.target.symbol.dtype
        # The vector axis stays the fastest, so that stores and loads are contiguous.
        across_rows = not any(map(self.domain.is_reduced, self.domain.bound_to(Binding.VECTOR)))
        rows = [axis for axis in last.root if not last.is_reduced(axis)]
        index = [a.index for a in (last.reduced + rows if across_rows else rows + last.reduced)]
        parts = range(len(stage.reducer.start(dtype)))
        names = (f"{stage.target.symbol.name}_partial{part}" for part in parts)
        buffers = [Buffer(sc.symbol(name, dtype), volume(index)) for name in names]
        return buffers, linear(index, extents(index))

    def consumer(self) -> Nest:
        """The nest that finishes a reduction which spans the grid."""
        shares = tuple(leaf.index for leaf in self.chain[-1].reduced if leaf.index is not sc.ZERO)
        names = {share: sc.position(f"c{k}", extent(share)) for k, share in enumerate(shares)}
        columns, stages = tuple(names.values()), []
        for stage in self.nest.stages:
            if stage.reducer is not None:
                buffers, offset = self.partials(stage)
                values = tuple(load(b.symbol, sc.substitute(offset, names)) for b in buffers)
                stage = replace(
                    stage, values=values, axes=self.nest.rows + columns, reduced=columns
                )
            stages.append(stage)
        return Nest(self.nest.rows, columns, tuple(stages), self.nest.exported)

    def joined_in(self, reader: Nest) -> Nest:
        """A reader that finishes this reduction of a whole tensor itself, anew for each row.

        That is a sweep like any other, with a share to a column, and saves the consumer's launch.
        """
        consumer, (column,) = self.consumer(), reader.columns
        is_share, joins = column < volume(consumer.columns), []
        for stage in consumer.reductions:
            identity = known(stage.reducer).identity(stage.target.symbol.dtype)
            shares = (load(value.args[0], column, is_share) for value in stage.values)
            values = tuple(map(partial(sc.where, is_share), shares, identity))
            joins.append(
                replace(stage, values=values, axes=(*reader.rows, column), reduced=(column,))
            )
        return replace(reader, stages=(*joins, *reader.stages))


@dataclass(frozen=True)
class Tuning:
    """A departure from the schedulers' own choices, which `--tune` found faster on one device."""

    device: str = ""
    grain: int = 0  # each step up gives a thread or a block about twice the work
    avoided: str = ""  # a schedule that gives way to the next in line

    def on(self, device: str) -> Tuning:
        return self if device == self.device else Tuning()

    def scaled(self, size: int) -> int:
        return int(size * 2.0**self.grain)


Build: TypeAlias = Callable[[], Schedule | Sequence[Schedule]]


@dataclass
class Choice:
    """Ways to run one nest. The launcher takes the first whose condition holds."""

    avoided: str = ""
    options: list[tuple[Expr, Sequence[Schedule]]] = field(default_factory=list)
    optional: list[tuple[Expr, str]] = field(default_factory=list)  # those that can be avoided

    @property
    def is_complete(self) -> bool:
        return bool(self.options) and self.options[-1][0] is sc.TRUE

    def offer(self, condition: Expr, build: Build) -> None:
        if condition is not sc.FALSE and not self.is_complete:
            schedules = _listed(build())
            if schedules[0].name != self.avoided:
                self.options.append((condition, schedules))
                self.optional.append((condition, schedules[0].name))

    def otherwise(self, build: Build) -> Choice:
        """End with a schedule that is right for all sizes."""
        if not self.is_complete:
            self.options.append((sc.TRUE, _listed(build())))
        return self

    def taken(self, sizes: Mapping[Expr, int]) -> Sequence[Schedule]:
        return next(found for condition, found in self.options if sc.evaluate(condition, sizes))


def _listed(built: Schedule | Sequence[Schedule]) -> Sequence[Schedule]:
    return [built] if isinstance(built, Schedule) else built


def tiled_domain(
    nest: Nest, axis: Expr, size: Callable[[Axis, bool], int]
) -> tuple[Domain, Axis, Axis]:
    """A grid of tiles over `axis` and the innermost run, and a tile's row and column.

    `size(whole, is_run)` is a tile's extent along each.
    """
    domain, (lead, run) = Domain(nest.rows), inner_run(nest, nest.rows)
    across, along = domain.axes([axis])[0], domain.merge(domain.axes(run), "run")
    bands, column = domain.split(across, size(across, False), "band column")
    chunks, row = domain.split(along, size(along, True), "chunk row")
    domain.reorder(chunks, bands)
    others = domain.axes(other for other in lead if other is not axis)
    domain.bind(Binding.GRID, *others, chunks, bands)
    return domain, row, column


def across_grid(
    nest: Nest,
    produce: Callable[[Nest], Schedule],
    *,
    inner: Callable[[Nest], Schedule],
    outer: Callable[[Nest], Schedule],
    pointwise: Callable[[Nest], Schedule],
) -> list[Schedule]:
    """A split reduction: each sweep is a launch for the shares and a launch that joins them."""
    schedules = []
    for piece in cut_between_sweeps(in_fewer_sweeps(nest)):
        if piece.columns:
            schedules.append(producer := produce(piece))
            if producer.spans_grid:
                rest = producer.consumer()
                schedules.append((outer if reduces_outer_axis(rest) else inner)(rest))
        else:
            schedules.append(pointwise(piece))
    return schedules


def _index_uses(nest: Nest) -> list[Expr]:
    """The whole index expressions of a nest: offsets, bounds, and indices used as values."""
    uses = [stage.offset for stage in nest.stages]
    for expr in nest.expressions():
        if expr.dtype is not INDEX:
            uses += [arg for arg in expr.args if arg.dtype is INDEX]
    return list(dict.fromkeys(uses))


def inner_run(nest: Nest, axes: Index) -> tuple[Index, Index]:
    """The axes in two parts. The second is as many of the last as act like a single axis."""
    uses, start = _index_uses(nest), max(len(axes) - 1, 0)

    def continues(slow: Expr, fast: Expr) -> bool:
        strides = ((sc.coefficient_of(use, slow), sc.coefficient_of(use, fast)) for use in uses)
        return all(b is not None and a is b * extent(fast) for a, b in strides)

    while start and continues(axes[start - 1], axes[start]):
        start -= 1
    return axes[:start], axes[start:]


def is_unit(stride: Expr | None) -> bool:
    """Whether a stride is 1, unless its operand is broadcast at run time."""
    return stride is not None and stride.lo >= 0 and stride.hi == 1


def streams(nest: Nest) -> list[Access]:
    """The accesses that vary along the most axes, and so move the most bytes."""
    axes = {*nest.rows, *nest.columns}
    most = max((len(access.offset.free & axes) for access in nest.accesses), default=0)
    return [access for access in nest.accesses if len(access.offset.free & axes) == most]


def contiguous_along(nest: Nest, axis: Expr) -> list[Access]:
    return [access for access in streams(nest) if is_unit(access.stride(axis))]


def reduces_outer_axis(nest: Nest) -> bool:
    if not nest.rows:
        return False
    return len(contiguous_along(nest, nest.rows[-1])) > len(
        contiguous_along(nest, nest.columns[-1])
    )


def transposed_axis(nest: Nest, lead: Index) -> tuple[Expr, list[Access]] | None:
    """An outer axis along which some loads are contiguous that are not along the innermost."""
    for axis in reversed(lead):
        strided = (a for a in contiguous_along(nest, axis) if nest.rows[-1] in a.offset.free)
        written = {stage.target.symbol for stage in nest.stages}
        if loads := [
            a for a in strided if not is_unit(a.stride(nest.rows[-1])) and a.buffer not in written
        ]:
            return axis, loads[:_MAX_TILES]
    return None
