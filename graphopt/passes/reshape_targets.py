"""Constant targets for Reshape, where 0 and -1 can say exactly what a computed target says."""

from __future__ import annotations

from graphopt.ir import scalar as sc
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.ir.types import Shape
from graphopt.passes.rewriter import Rewriter, need


def constant_target(source: Shape, result: Shape, inferred: int | None = None) -> list[int] | None:
    """`inferred` is an axis at which the model had a -1, and so already failed on a zero."""
    target = []
    for axis, size in enumerate(result):
        copied = axis < len(source) and source[axis] is size
        if size is sc.ZERO and not copied:
            return None
        target.append(size.lo if size.is_const else 0 if copied else -1)
    if target.count(-1) > 1:
        return None
    if -1 in target and target.index(-1) != inferred:
        others = [size for size, said in zip(result, target, strict=True) if said != -1]
        if sc.product(others).lo == 0:  # -1 cannot be worked out beside a size that is 0
            return None
    return target


def inferred_axis(node: Node) -> int | None:
    values = node.operand(1).type.values if node.kind == "Reshape" else None
    if values is None or node.attribute("allowzero") or sc.const(-1) not in values:
        return None
    return values.index(sc.const(-1))


def viewed(rw: Rewriter, value: Value, result: Shape, inferred: int | None = None) -> Value:
    """`value` in another shape, by one operator with constant arguments, or raises NotKnown."""
    source = known(value.shape)
    if source == result:
        return value
    for op, long, short in (("Unsqueeze", result, source), ("Squeeze", source, result)):
        if (axes := _extra_ones(long, short)) is not None:
            return rw.with_axes(op, value, axes)
    if (target := constant_target(source, result, inferred)) is not None:
        return rw.make("Reshape", value, rw.literal(target))
    need(len(result) == 2)
    cuts = [axis for axis in range(len(source) + 1) if _halves(source, axis) == result]
    need(cuts and (rw.opset >= 9 or value.dtype.is_float))
    return rw.make("Flatten", value, axis=cuts[0])


def _halves(shape: Shape, axis: int) -> Shape:
    return sc.product(shape[:axis]), sc.product(shape[axis:])


def _extra_ones(long: Shape, short: Shape) -> list[int] | None:
    """The axes of size 1 that `long` has beyond `short`, if that is the only difference."""
    extra: list[int] = []
    for axis, size in enumerate(long):
        matched = axis - len(extra)
        if matched == len(short) or short[matched] is not size:
            if size is not sc.ONE:
                return None
            extra.append(axis)
    return extra if len(long) - len(extra) == len(short) else None
