"""Whether a NaN in a query or a key is sure to come with one in a value.

A Where can hide a NaN among the scores, which no attention operator does. None hides one among
the values, since 0 * NaN is NaN. So the two agree if all come from the same rows.
"""

from __future__ import annotations

from graphopt.ir import operators as ops
from graphopt.ir.node import Node, Value, upstream

_PROJECTIONS = frozenset(
    "Conv DynamicQuantizeLinear Gemm MatMul com.microsoft::MatMulNBits".split()
)
_MOVES = ops.VIEWS | {"Cast", "Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
# Short of an overflow, these make finite numbers of finite numbers.
_TOTAL = frozenset(
    """Abs Add Clip ConstantOfShape Cos CumSum DequantizeLinear LayerNormalization Max Mul Neg Pad
    Range ReduceL2 ReduceMean ReduceSum RMSNormalization RotaryEmbedding Sin Sub Where
    ::SimplifiedLayerNormalization com.microsoft::RotaryEmbedding""".split()
)


def _is_kept_from_zero(value: Value) -> bool:
    """As a norm is, by its epsilon."""
    while value.kind in _MOVES or value.kind == "Sqrt":
        value = value.node.operand(0)
    has_floor = any((operand.item or 0) > 0 for operand in value.node.operands)
    return value.tensor is not None or (value.kind in ("Add", "Clip", "Max") and has_floor)


def _is_total(node: Node) -> bool:
    if node.kind in ("Div", "Reciprocal", "Sqrt"):
        return _is_kept_from_zero(node.operands[-1])
    if node.kind == "Pow":
        return node.operand(1).item == 2 or _is_kept_from_zero(node.operand(0))
    return node.kind in _TOTAL or node.kind in _MOVES or node.kind in _PROJECTIONS


def _projected_rows(value: Value) -> set[Node]:
    """What the nearest products read. Each of their results takes in a whole row of it."""
    between = upstream([value.node], lambda n: n.kind in _MOVES or n.kind in ("Add", "Mul"))
    nodes = [value.node, *(operand.node for node in between for operand in node.operands)]
    return {node.operand(0).node for node in nodes if node.kind in _PROJECTIONS}


def shares_rows(operand: Value, value: Value) -> bool:
    """Whether a query or a key has no source of NaNs but the rows that the value is made of."""
    seen, pending = _projected_rows(value), [operand]
    while pending:
        source = pending.pop()
        if source.node in seen or source.tensor is not None or not source.dtype.is_float:
            continue
        if not _is_total(source.node):
            return False
        seen.add(source.node)
        pending += (each for each in source.node.operands if each.present)
    return True
