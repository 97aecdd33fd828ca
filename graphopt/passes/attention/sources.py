"""Whether a NaN in a query or a key is sure to come with one in a value.

A Where can hide a NaN among the scores, which no attention operator does. None hides one among
the values, since 0 * NaN is NaN. So the two agree if all come from the same rows.
"""

from __future__ import annotations

from graphopt.ir import operators as ops
from graphopt.ir.node import Node, Value, upstream
from graphopt.ir.rows import NORMS

_PROJECTIONS = frozenset(
    "Conv DynamicQuantizeLinear Gemm MatMul com.microsoft::MatMulNBits".split()
)
_MOVES = ops.VIEWS | frozenset(
    "Cast Concat Expand Gather GatherElements Slice Split Tile Transpose".split()
)
# Short of an overflow, these make finite numbers of finite numbers.
_TOTAL = frozenset(
    """Abs Add And Clip ConstantOfShape Cos CumSum DequantizeLinear Elu Erf Gelu HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu LpNormalization Max Min Mish Mul Neg Not Or Pad Range ReduceL2
    ReduceMax ReduceMean ReduceSum Relu RotaryEmbedding Sigmoid Sin Softplus Sub Sum Swish Tanh
    Where com.microsoft::BiasGelu com.microsoft::FastGelu com.microsoft::Gelu
    com.microsoft::QuickGelu com.microsoft::RotaryEmbedding""".split()
)


def _is_kept_from_zero(value: Value) -> bool:
    """As a norm is, by its epsilon."""
    while value.kind in _MOVES or value.kind == "Sqrt":
        value = value.node.operand(0)
    has_floor = any((operand.item or 0) > 0 for operand in value.node.operands)
    return value.tensor is not None or (value.kind in ("Add", "Clip", "Max") and has_floor)


def is_total(node: Node) -> bool:
    """Whether finite operands give a finite result, even rows of zeros."""
    if node.kind in NORMS:
        return bool(node.attribute("epsilon", 1) > 0)
    if node.kind in ("Div", "Reciprocal", "Sqrt"):
        return _is_kept_from_zero(node.operands[-1])
    if node.kind == "Pow":
        return node.operand(1).item in (2, 3) or _is_kept_from_zero(node.operand(0))
    return node.kind in _TOTAL | _MOVES | _PROJECTIONS | ops.COMPARISONS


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
        if not is_total(source.node):
            return False
        seen.add(source.node)
        pending += (each for each in source.node.operands if each.present)
    return True
