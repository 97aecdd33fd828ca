"""Algebra that is exact for every input, NaN, infinities and -0.0 included."""

from __future__ import annotations

import math

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir.dtypes import DType
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known, uniform
from graphopt.ir.scalar import Number
from graphopt.passes.context import Pass
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, either_way, keeps_shape, need

RULES = Rules()
rule = RULES.on
_SIGNIFICAND_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}
_BROADCASTING = (ops.BROADCASTING | ops.COMPARISONS | {"Where"}) - {
    "Pow",
    "PRelu",
    "SwiGLU",
    "GeGLU",
}


def _is(value: Value, number: Number) -> bool:
    found = uniform(value)
    if found is None or found != number:
        return False
    return not value.dtype.is_float or math.copysign(1, found) == math.copysign(1, number)


@rule("Identity", "Identity(x) = x")
@rule("Max Mean Min Sum", "Sum(x) = x")
def _single(node: Node, rw: Rewriter) -> Replacement:
    need(len(node.operands) == 1)
    return node.operand(0)


@rule("Dropout", "Dropout(x) = x, unless it is training")
def _dropout(node: Node, rw: Rewriter) -> Replacement:
    need(not ops.is_random(node) and not any(map(rw.uses, node.outputs[1:])))
    return node.operand(0)


_NEUTRAL = {"Add": -0.0, "Mul": 1, "And": 1, "Or": 0, "Xor": 0, "Sub": 0.0, "Div": 1, "Pow": 1}


@rule("Add Mul And Or Xor", "x * 1 = x, and x + -0.0 = x")
@rule("Sub Div Pow", "x - 0 = x / 1 = x ** 1 = x")
def _neutral(node: Node, rw: Rewriter) -> Replacement:
    for x, other in either_way(node)[: 1 if node.kind in ("Sub", "Div", "Pow") else 2]:
        if _is(other, _NEUTRAL[node.kind]) and keeps_shape(node, x):
            return x
    return None


@rule("Add Mul", "(n + a) + b = n + (a + b), for integers")
def _reassociate(node: Node, rw: Rewriter) -> Replacement:
    need(node.out.dtype.is_integer and node.operand(1).item is not None)
    inner = rw.sole(node.operand(0), node.kind)
    need(inner.operand(1).item is not None)
    return rw.like(node, inner.operand(0), rw.like(node, inner.operand(1), node.operand(1)))


@rule("Neg Not BitwiseNot", "-(-x) = x")
def _involution(node: Node, rw: Rewriter) -> Replacement:
    need(node.operand(0).kind == node.kind)
    return node.operand(0).node.operand(0)


@rule("Abs Ceil Floor Relu Round Sign", "Relu(Relu(x)) = Relu(x)")
def _idempotent(node: Node, rw: Rewriter) -> Replacement:
    need(node.operand(0).kind == node.kind)
    return node.operand(0)


@rule("Add Sub", "a + (-b) = a - b, and a - (-b) = a + b")
def _negated(node: Node, rw: Rewriter) -> Replacement:
    negated = rw.sole(node.operand(1), "Neg").operand(0)
    return rw.make("Sub" if node.kind == "Add" else "Add", node.operand(0), negated)


@rule("CastLike", "CastLike(x, y) = Cast(x, type of y)")
def _cast_like(node: Node, rw: Rewriter) -> Replacement:
    need(node.out.dtype is not dtypes.UNKNOWN)
    return rw.make("Cast", node.operand(0), **node.attributes, to=node.out.dtype.code)


@rule("Cast", "Cast(x, type of x) = x")
def _same_type(node: Node, rw: Rewriter) -> Replacement:
    need(node.operand(0).dtype is node.out.dtype is not dtypes.UNKNOWN)
    return node.operand(0)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of another."""
    if not (wide.is_plain and narrow.is_plain):
        return False
    if narrow.is_float:
        return wide.is_float and wide.bits > narrow.bits
    if wide.is_float:
        return narrow.bits <= _SIGNIFICAND_BITS[wide.name] or narrow is dtypes.BOOL
    return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]


@rule("Cast", "Cast(Cast(x)) = Cast(x), if the first loses nothing")
def _cast_chain(node: Node, rw: Rewriter) -> Replacement:
    middle = node.operand(0)
    need(middle.kind == "Cast" and node.out.dtype.is_plain)
    x = middle.node.operand(0)
    # An integer wraps where the same number as a float overflows.
    alike = x.dtype.is_float == middle.dtype.is_float or not node.out.dtype.is_integer
    need(_holds(middle.dtype, x.dtype) and (alike or _holds(node.out.dtype, x.dtype)))
    return x if x.dtype is node.out.dtype else rw.like(node, x)


@rule("Where", "Where(true, a, b) = a, and Where(c, a, a) = a")
def _decided(node: Node, rw: Rewriter) -> Replacement:
    condition, a, b = node.operands
    chosen = a if a == b or known(uniform(condition)) else b
    need(keeps_shape(node, chosen))
    return chosen


@rule("Where", "Where(Not(c), a, b) = Where(c, b, a)")
def _swapped(node: Node, rw: Rewriter) -> Replacement:
    condition, a, b = node.operands
    return rw.like(node, rw.sole(condition, "Not").operand(0), b, a)


@rule(_BROADCASTING, "f(Expand(a), b) = f(a, b), if the result has the same shape")
def _implicit_broadcast(node: Node, rw: Rewriter) -> Replacement:
    need(rw.opset >= 8 and node.out.shape is not None)
    for index, value in enumerate(node.operands):
        if value.kind == "Expand":
            small = value.node.operand(0)
        elif value.kind == "ConstantOfShape" and (fill := uniform(value)) is not None:
            small = rw.literal(fill, value.dtype)
        else:
            continue
        result = rw.like(node, *node.operands[:index], small, *node.operands[index + 1 :])
        if result.shape == node.out.shape:
            return result
    return None


def _interval(node: Node) -> tuple[float, float]:
    """The bounds of a Relu or of a Clip by constants."""
    if node.kind == "Relu":
        return 0.0, math.inf
    low, high = (
        float(known(bound.item)) if bound.present else default
        for bound, default in ((node.operand(1), -math.inf), (node.operand(2), math.inf))
    )
    need(low <= high)
    return low, high


@rule("Clip Relu", "Clip(Clip(x, a, b), c, d) = Clip(x, Clip(a, c, d), Clip(b, c, d))")
def _clip_chain(node: Node, rw: Rewriter) -> Replacement:
    need(rw.opset >= 11 and node.out.dtype is dtypes.FLOAT32)
    inner = rw.sole(node.operand(0), "Clip", "Relu")
    bounds = np.clip(_interval(inner), *_interval(node))
    need(np.isfinite(bounds).all())  # a missing bound is the largest finite number, not infinity
    return rw.make("Clip", inner.operand(0), *(rw.literal(b, node.out.dtype) for b in bounds))


@rule("ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", "a sum over no axes is its operand")
def _no_axes(node: Node, rw: Rewriter) -> Replacement:
    need(not ops.reduced_axes(node))
    return node.operand(0)


@rule("Squeeze", "Squeeze(Reduce(x, axes, keepdims=1), axes) = Reduce(x, axes, keepdims=0)")
def _squeezed_reduction(node: Node, rw: Rewriter) -> Replacement:
    inner = rw.sole(node.operand(0), *ops.REDUCTIONS)
    axes = sorted(
        ops.wrap(a, len(ops.dims(node))) for a in known(ops.int_argument(node, "axes", 1))
    )
    need(axes)  # without any, onnxruntime squeezes every axis of size 1
    need(inner.attribute("keepdims", 1) and tuple(axes) == ops.reduced_axes(inner))
    return rw.like(inner, *inner.operands, keepdims=0)


PASS = Pass("algebra", "exact identities: neutral operands, casts, selects, clips", RULES.run)
