"""Following an axis of a node's result back to its operands, for nodes that work row by row.

A position along such an axis depends on that position of each operand that has the axis, and on
the whole of each operand that lacks it.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.infer.registry import Table
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.quantisation import BLOCKWISE
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape

ShapeOf = Callable[[Value], Shape]
MULTI_HEAD = "com.microsoft::MultiHeadAttention"
PRODUCTS = ("Gemm", "MatMul", BLOCKWISE)
MASK_SLOTS = {"Attention": 3, MULTI_HEAD: 5}
_CONTRIB = "BiasGelu FastGelu Gelu QuickGelu"
ELEMENTWISE = frozenset(
    (
        *(ops.UNARY | ops.BROADCASTING | ops.COMPARISONS) - {"GeGLU", "SwiGLU", "Identity"},
        *("Cast", "Clip", "IsInf", "IsNaN", "Where"),
        *(f"com.microsoft::{name}" for name in _CONTRIB.split()),
    )
)
NORMS = (
    *("LayerNormalization", "RMSNormalization", "::SimplifiedLayerNormalization"),
    *(f"com.microsoft::Skip{name}LayerNormalization" for name in ("", "Simplified")),
)


@dataclass(frozen=True)
class Place:
    """Where a count lies in a tensor: it is `index // step % size` along `axis`.

    A view may merge it with others into one axis, as it does a batch with its tokens.
    """

    axis: int
    size: Expr
    step: Expr = sc.ONE

    def is_whole_axis(self, shape: Shape) -> bool:
        return self.step is sc.ONE and shape[self.axis] is self.size


Sources = dict[int, int]  # for each operand that has the axis, which of its own that is
_RULES: Table[Callable[[Node, int], Sources]] = Table()


def follow(result: Value, place: Place, shape_of: ShapeOf) -> dict[int, Place]:
    """The place in each operand that has it, by slot. Raises NotKnown if the node mixes rows."""
    node = result.node
    if sc.ZERO in shape_of(result):
        raise NotKnown
    if node.kind in ops.VIEWS:
        stride = place.step * sc.product(shape_of(result)[place.axis + 1 :])
        return {0: _with_stride(shape_of(node.operand(0)), place.size, stride)}
    sources = known(_RULES.get(node.kind))(node, place.axis)
    return {
        slot: replace(place, axis=axis)
        for slot, axis in sources.items()
        if axis >= 0 and shape_of(node.operands[slot])[axis] is not sc.ONE
    }


def _with_stride(shape: Shape, size: Expr, stride: Expr) -> Place:
    for axis in reversed(range(len(shape))):
        inner = sc.product(shape[axis + 1 :])
        if inner is not sc.ZERO and stride % inner is sc.ZERO:
            step = stride // inner
            if shape[axis] % (step * size) is sc.ZERO:
                return Place(axis, size, step)
    raise NotKnown


def _unless_among(axis: int, mixed: Container[int]) -> None:
    if axis in mixed:
        raise NotKnown


def _rank(value: Value) -> int:
    return known(value.type.rank)


@_RULES.on(*ELEMENTWISE)
def _broadcast(node: Node, axis: int) -> Sources:
    operands = (item for item in enumerate(node.operands) if item[1].present)
    return {slot: axis + _rank(value) - _rank(node.out) for slot, value in operands}


@_RULES.on("Expand")
def _expand(node: Node, axis: int) -> Sources:
    return {0: _broadcast(node, axis)[0]}


@_RULES.on(*NORMS)
def _norm(node: Node, axis: int) -> Sources:
    _unless_among(axis, range(ops.axis_of(node, -1), _rank(node.out)))
    return _broadcast(node, axis)


@_RULES.on("LogSoftmax", "Softmax")
def _softmax(node: Node, axis: int) -> Sources:
    _unless_among(axis, ops.softmax_axes(node))
    return {0: axis}


@_RULES.on(*ops.REDUCTIONS)
def _reduction(node: Node, axis: int) -> Sources:
    reduced = ops.reduced_axes(node)
    if not node.attribute("keepdims", 1):
        axis = [kept for kept in range(len(ops.dims(node))) if kept not in reduced][axis]
    _unless_among(axis, reduced)
    return {0: axis}


@_RULES.on("MatMul")
def _matmul(node: Node, axis: int) -> Sources:
    if min(map(_rank, node.operands)) < 2 or axis == _rank(node.out) - 1:
        raise NotKnown
    sources = _broadcast(node, axis)
    return sources if axis < _rank(node.out) - 2 else {0: sources[0]}


@_RULES.on("Gemm")
def _gemm(node: Node, axis: int) -> Sources:
    _unless_among(axis, (1,))
    bias = {2: _rank(node.operand(2)) - 2} if node.operand(2).present else {}
    return {0: node.attribute("transA", 0), **bias}


@_RULES.on(BLOCKWISE, "LpNormalization", "Split")
def _along_one_axis(node: Node, axis: int) -> Sources:
    _unless_among(axis, (ops.axis_of(node, 0 if node.kind == "Split" else -1),))
    return {0: axis}


@_RULES.on("Concat")
def _concat(node: Node, axis: int) -> Sources:
    _unless_among(axis, (ops.axis_of(node),))
    return dict.fromkeys(range(len(node.operands)), axis)


@_RULES.on("Slice")
def _slice(node: Node, axis: int) -> Sources:
    _unless_among(axis, tuple(ops.slice_bounds(node)))
    return {0: axis}


@_RULES.on("Transpose")
def _transpose(node: Node, axis: int) -> Sources:
    return {0: ops.permutation(node)[axis]}


@_RULES.on(*MASK_SLOTS)
def _attention(node: Node, axis: int) -> Sources:
    """Along the batch or the queries. A causal one must also know which queries it has."""
    query_axis, slot = _rank(node.out) - 2, MASK_SLOTS[node.kind]
    if _rank(node.operand(0)) != _rank(node.out) or axis not in (0, query_axis):
        raise NotKnown
    operands = (item for item in enumerate(node.operands) if item[1].present)
    rows = {0: axis} if axis else {index: 0 for index, v in operands if index != 3 or slot == 3}
    mask = node.operand(slot)
    return rows | ({slot: _rank(mask) - (2 if axis else 4)} if mask.present else {})
