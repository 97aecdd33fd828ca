"""The questions that schedulers and the cost model ask of a nest's accesses."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.fusion.decompose.primitives import Index, extent
from graphopt.fusion.plan.nest import Access, Nest
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import INDEX
from graphopt.ir.scalar import Expr

_MAX_TILES = 4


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


def runs(nest: Nest, axes: Index) -> list[Index]:
    """The axes in as few groups as each act like a single axis."""
    lead, run = inner_run(nest, axes)
    return [*runs(nest, lead), run] if lead else [run]


def is_unit(stride: Expr | None) -> bool:
    """Whether a stride is 1, unless its operand is broadcast at run time."""
    return stride is not None and stride.lo >= 0 and stride.hi == 1


def streams(nest: Nest, among: Sequence[Access] | None = None) -> list[Access]:
    """The accesses that vary along the most axes, and so move the most bytes."""
    axes, accesses = {*nest.rows, *nest.columns}, among or nest.accesses
    most = max((len(access.offset.free & axes) for access in accesses), default=0)
    return [access for access in accesses if len(access.offset.free & axes) == most]


def swept_streams(nest: Nest) -> list[Access]:
    """Those of a sweep. Grouped heads give a query more axes than the keys that it sweeps."""
    return streams(nest, [a for a in nest.accesses if not a.offset.free.isdisjoint(nest.columns)])


def contiguous_along(nest: Nest, axis: Expr) -> list[Access]:
    return [access for access in streams(nest) if is_unit(access.stride(axis))]


def reduces_outer_axis(nest: Nest) -> bool:
    if not nest.rows:
        return False
    return len(contiguous_along(nest, nest.rows[-1])) > len(
        contiguous_along(nest, nest.columns[-1])
    )


def vector_axis(nest: Nest) -> Index:
    """The one along which a CPU's vectors lie, if the nest has any axis."""
    return (nest.rows if not nest.columns or reduces_outer_axis(nest) else nest.columns)[-1:]


def is_straight(nest: Nest) -> bool:
    """Whether no tensor of the nest's own size is read or written across the vectors."""
    steps = (each.stride(axis) for each in streams(nest) for axis in vector_axis(nest))
    return all(step is sc.ZERO or is_unit(step) for step in steps)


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
