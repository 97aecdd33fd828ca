"""A padding mask as one row, where an exporter has repeated it for each query."""

from __future__ import annotations

from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL
from graphopt.ir.node import Value, upstream
from graphopt.ir.operators import known
from graphopt.ir.rows import ELEMENTWISE
from graphopt.ir.scalar import Expr
from graphopt.passes.attention.elements import Elements
from graphopt.passes.attention.sizes import is_unstretched
from graphopt.passes.rewriter import Rewriter, need


def _rows(value: Value) -> Expr:
    return ((sc.ONE, sc.ONE, *known(value.shape)))[-2]


def same_for_all_queries(bias: Value, queries: Expr, rw: Rewriter) -> Value:
    """Its first row. Raises NotKnown if the others may differ."""
    need(_rows(bias) is not sc.ONE and is_unstretched(queries, _rows(bias)))
    narrow: dict[Value, Value] = {}
    for node in upstream([bias.node], lambda node: _is_repeating(node.out)):
        if node.kind == "Expand":
            narrow[node.out] = _expanded_but_for_rows(node.operand(0), node.out, rw)
        elif _is_always_true(node.out):
            narrow[node.out] = rw.literal([True], BOOL)
        elif node.kind in ELEMENTWISE:
            operands = [narrow.get(value, value) for value in node.operands]
            narrow[node.out] = node.with_operands(operands).out
    result = narrow.get(bias, bias)
    need(_rows(result) is sc.ONE and result.type.rank == bias.type.rank)
    return result


def _is_repeating(value: Value) -> bool:
    is_followed = value.kind in ELEMENTWISE or value.kind == "Expand"
    return is_followed and _rows(value) is not sc.ONE


def _is_always_true(value: Value) -> bool:
    """As Hugging Face's test that each query's position is at least 0."""
    is_column = sc.product(known(value.shape)) is _rows(value)
    return value.dtype is BOOL and is_column and Elements().anywhere(value) is sc.TRUE


def _expanded_but_for_rows(source: Value, result: Value, rw: Rewriter) -> Value:
    need(_rows(source) is sc.ONE)
    sizes, rank = result.node.operand(1), known(result.type.rank)
    count = known(known(sizes.shape)[0].static)
    need(rank > 1 and count > 1)
    is_row = rw.literal([axis == count - 2 for axis in range(count)], BOOL)
    return rw.make("Expand", source, rw.make("Where", is_row, rw.literal(1), sizes))
