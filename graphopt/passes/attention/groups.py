"""Grouped-query products without the copies of keys and values.

The query heads that share a key head lie one after another, so they can be read as one head with
that many times the rows.
"""

from __future__ import annotations

from graphopt.ir.node import Node, Value
from graphopt.ir.operators import dims, known
from graphopt.passes.attention.matching import Factor, factors, repeated_heads
from graphopt.passes.attention.sizes import likely_shape, size_along
from graphopt.passes.rewriter import Rewriter, need


def materialised(factor: Factor, rw: Rewriter) -> Value:
    value, rank = factor.source, known(factor.source.type.rank)
    if factor.flipped:
        value = rw.make("Transpose", value, perm=(*range(rank - 2), rank - 1, rank - 2))
    return (
        value if factor.scale == 1 else rw.make("Mul", value, rw.literal(factor.scale, value.dtype))
    )


def on_shared_heads(node: Node, rw: Rewriter) -> Value:
    need(len(dims(node)) == 4 and node.out.dtype.is_float)
    lead = likely_shape(node.operand(0))[:2]
    need(likely_shape(node.operand(1))[:-2] == lead)
    right = known(repeated_heads(Factor(node.operand(1))))
    *_, left = (f for f in factors(node.operand(0)) if f.source.shape == dims(node))
    need(not left.flipped)
    heads, shared = int(lead[1]), int(likely_shape(right.source)[1])
    rows = size_along(left.source, 2, rw)

    def with_heads(value: Value, count: int, length: Value) -> Value:
        target = rw.make("Concat", rw.literal([0, count]), length, rw.literal([0]), axis=0)
        return rw.make("Reshape", value, target)

    joined = with_heads(left.source, shared, rw.make("Mul", rows, rw.literal([heads // shared])))
    a = materialised(Factor(joined, left.scale * right.scale), rw)
    b = materialised(Factor(rw.with_axes("Squeeze", right.source, [2]), 1, right.flipped), rw)
    return with_heads(rw.make("MatMul", a, b), heads, rows)
