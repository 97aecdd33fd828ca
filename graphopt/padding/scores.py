"""A bound on attention's scores that holds for any input, so that a mild mask is sure to hide.

A norm leaves each row within a ball. Queries and keys are affine maps of that, and so are no longer
than the largest singular value of a head's weights allows.
"""

from __future__ import annotations

import math

import numpy as np

from graphopt.ir import operators as ops
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.rows import MULTI_HEAD
from graphopt.ir.tensor import Array
from graphopt.passes.attention.elements import Elements, span_of
from graphopt.passes.attention.sizes import likely_shape
from graphopt.passes.rewriter import either_way, need

_ROUNDING = 1.02  # room for that of float16
_OF_ROWS = ("Gather", "GatherElements", "Slice")


def score_bound(attention: Node) -> float:
    """For an attention operator; infinite if there is none to be had."""
    try:
        need(attention.kind != MULTI_HEAD or not attention.operand(3).present)
        heads = attention.attribute("num_heads") or attention.attribute("q_num_heads", 1)
        shape = likely_shape(attention.operand(0))
        depth = known(shape[-1].static) // (heads if len(shape) == 3 else 1)
        scale = abs(attention.attribute("scale") or depth**-0.5)
        query, key = (_longest_head(each, depth) for each in attention.operands[:2])
    except NotKnown:
        return math.inf
    bound = scale * query * key * _ROUNDING
    return bound if math.isfinite(bound) else math.inf


def _numbers(value: Value) -> Array:
    """A constant, or one that is being unpacked."""
    if value.tensor is not None:
        return value.tensor.array().astype(np.float64)
    node, shape = value.node, known(value.type.static_shape)
    need(node.kind in (*ops.VIEWS, "Cast", "Slice", "Transpose") and value.dtype.is_float)
    array = _numbers(node.operand(0))
    if node.kind == "Slice":
        runs = ops.slice_runs(node)
        return array[np.ix_(*(int(r.start) + r.step * np.arange(int(r.length)) for r in runs))]
    return (
        array.transpose(ops.permutation(node)) if node.kind == "Transpose" else array.reshape(shape)
    )


def _beside_vector(value: Value, kind: str, neutral: float) -> tuple[Value, Array]:
    """(x, c) if the value is x + c or x * c, for a constant along its last axis."""
    for other, vector in either_way(value.node) if value.kind == kind else ():
        tensor = vector.tensor or (vector.kind == "Cast" and vector.node.operand(0).tensor)
        if tensor and tensor.size == (tensor.shape or (1,))[-1] and other.shape == value.shape:
            return other, _numbers(vector).ravel()
    return value, np.array(neutral)


def _longest_head(value: Value, depth: int) -> float:
    """The length of any run of `depth` elements along the last axis, from a multiple of it."""
    gain, columns = 1.0, slice(None)
    while value.kind not in ("Add", "MatMul"):
        need(known(likely_shape(value)[-1].static) % depth == 0)
        node, last = value.node, len(likely_shape(value)) - 1
        if node.kind in ("Mul", "Where"):
            value, factor = _scaled(node)
            gain *= factor
            continue
        if node.kind == "Split" and node.operand(0).kind in ("Add", "MatMul"):
            need(ops.axis_of(node) == last)
            ends = np.cumsum([0, *map(int, ops.split_sizes(node))])
            columns = slice(*ends[value.slot : value.slot + 2])
        elif node.kind == "Transpose":
            need(ops.permutation(node)[last] == last)
        else:
            need(node.kind in (*ops.VIEWS, "Expand") or _picks_rows(value))
            need(node.kind != "Expand" or ops.dims(node)[-1] is known(value.shape)[-1])
        value = node.operand(0)
    product, bias = _beside_vector(value, "Add", 0)
    need(product.kind == "MatMul" and len(likely_shape(product.node.operand(1))) == 2)
    weight = _numbers(product.node.operand(1))
    scale, shift = _ball(product.node.operand(0))
    centres = (np.broadcast_to(shift, len(weight)) @ weight + bias)[columns].reshape(-1, depth)
    heads = (weight.T * scale)[columns].reshape(len(centres), depth, len(weight))
    need(np.isfinite(heads).all())
    stretches = np.sqrt(np.linalg.eigvalsh(heads @ heads.swapaxes(1, 2))[:, -1].clip(0))
    return gain * float(max(stretches * math.sqrt(len(weight)) + np.linalg.norm(centres, axis=1)))


def _picks_rows(value: Value) -> bool:
    node, last = value.node, len(ops.dims(value.node)) - 1
    if node.kind not in _OF_ROWS:
        return False
    return last not in (ops.slice_bounds(node) if node.kind == "Slice" else [ops.axis_of(node)])


def _scaled(node: Node) -> tuple[Value, float]:
    """The rows that a Mul or a Where passes on, and the most by which it lengthens them."""
    rows, other = sorted(
        node.operands[-2:], key=lambda v: likely_shape(v) != likely_shape(node.out)
    )
    most = _largest(other)
    need(likely_shape(rows) == likely_shape(node.out) and math.isfinite(most))
    need(node.kind == "Mul" or most == 0 or other == _gain_behind(node))
    return rows, most if node.kind == "Mul" else 1


def _gain_behind(where: Node) -> Value | None:
    """Where(gain > 0, x, gain), by which the attention pass zeroes a query."""
    test = where.operand(0).node
    return test.operand(0) if test.kind == "Greater" and test.operand(1).item == 0 else None


def _largest(value: Value) -> float:
    """Leaving NaN aside, which spoils a query whatever its keys are."""
    if value.kind == "Transpose":
        return _largest(value.node.operand(0))
    if value.kind == "Where":
        return max(map(_largest, value.node.operands[1:]))
    if value.kind == "Mul" and any(each.item == 0 for each in value.node.operands):
        return 0
    return max(map(abs, span_of(Elements().anywhere(value))))


def _ball(value: Value) -> tuple[Array, Array]:
    """(scale, shift), if each row is `scale * n + shift` with a mean square of n up to 1."""
    while value.kind == "Cast" or (value.node.operands and _picks_rows(value)):
        value = value.node.operand(0)
    node = value.node
    if node.kind in ("LayerNormalization", "RMSNormalization") and value.slot == 0:
        need(ops.axis_of(node, -1) == len(ops.dims(node)) - 1)
        vectors = [_numbers(each) for each in node.operands[1:] if each.present]
        need(all(each.ndim <= 1 for each in vectors))
        return vectors[0], vectors[1] if len(vectors) > 1 else np.array(0)
    value, shift = _beside_vector(value, "Add", 0)
    value, scale = _beside_vector(value, "Mul", 1)
    need(value.kind == "Div" and (root := value.node.operand(1)).kind == "Sqrt")
    mean, epsilon = _beside_vector(root.node.operand(0), "Add", 0)
    need(mean.kind == "ReduceMean" and epsilon.min() >= 0 and mean.node.attribute("keepdims", 1))
    need(ops.reduced_axes(mean.node) == (len(ops.dims(mean.node)) - 1,))
    square, rows = mean.node.operand(0).node, value.node.operand(0)
    is_power = square.kind == "Pow" and square.operand(1).item == 2
    need(
        square.operand(0) == rows
        and (is_power or (square.kind == "Mul" and square.operand(1) == rows))
    )
    return scale, shift
