"""Attention's keys and values in memory, since each block of queries reads them all again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphopt.fusion.decompose.attending import Factors, is_attention
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Index,
    Stage,
    extents,
    linear,
    load,
    volume,
)
from graphopt.fusion.plan.nest import Nest
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def with_caches(nests: Sequence[Nest], outputs: Sequence[Stage]) -> list[Nest]:
    """An attention nest starts with a store of its keys or its values, if they are computed.

    Where one of the `outputs` holds just those, as a cache does, the store is that output's.
    """
    result = list(nests)
    for number, nest in enumerate(nests):
        if not is_attention(attention := nest.stages[0]):
            continue
        factors, stores = Factors(*attention.values), list[Stage]()
        for name in ("key", "value"):
            unclaimed = [each for each in outputs if _is_elsewhere(each, result)]
            stores, stored = _stored(
                getattr(factors, name), f"{name}s{number}", nest, unclaimed, stores
            )
            factors = factors._replace(**{name: stored})
        claimed = {store.target for store in stores}
        result = [
            replace(n, stages=tuple(s for s in n.stages if s.target not in claimed)) for n in result
        ]
        attention = replace(attention, values=tuple(factors))
        result[number] = replace(nest, stages=(*stores, attention, *nest.stages[1:]))
    return [nest for nest in result if nest.stages]


def _is_elsewhere(output: Stage, nests: Sequence[Nest]) -> bool:
    holders = (nest for nest in nests if any(s.target == output.target for s in nest.stages))
    return not any(is_attention(stage) for nest in holders for stage in nest.stages)


def _stored(
    factor: Expr, name: str, nest: Nest, outputs: Sequence[Stage], stores: list[Stage]
) -> tuple[list[Stage], Expr]:
    """The stores with one more, if the factor needs it, and the factor as it is then read."""
    (key_axis,), rows = nest.columns, tuple(axis for axis in nest.rows if axis in factor.free)
    depth = tuple(a for a in factor.free if sc.is_position(a) and a not in (*rows, key_axis))
    within = depth or tuple(a for a in rows if a not in Factors(*nest.stages[0].values).key.free)
    axes: Index = (*(axis for axis in rows if axis not in within), key_axis, *within)
    offset, parts = linear(axes, extents(axes)), set(sc.walk([factor]))
    for output in outputs:
        own = tuple(axis for axis in output.axes if axis is not sc.ZERO)
        if extents(own) != extents(axes) or any(s.target == output.target for s in stores):
            continue
        value = sc.substitute(output.values[0], dict(zip(own, axes, strict=True)))
        held = value if value in parts or value.op != "cast" else value.operand
        if held in parts:
            recalled = sc.cast(load(output.target.symbol, offset), held.dtype)
            return [*stores, Stage(output.target, offset, (value,), axes)], sc.substitute(
                factor, {held: recalled}
            )
    reads = [part for part in parts if part.op == "load" and key_axis in part.free]
    if len(reads) == 1 and reads[0].guard is sc.TRUE:
        return stores, factor
    target = Buffer(sc.symbol(name, factor.dtype), volume(axes))
    return [*stores, Stage(target, offset, (factor,), axes)], load(target.symbol, offset)
