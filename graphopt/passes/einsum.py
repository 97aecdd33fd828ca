"""An Einsum that is a matrix product, as the MatMul that the other passes and the kernels know."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import einsum_labels, known
from graphopt.ir.types import Shape, static
from graphopt.passes.context import Context, Pass
from graphopt.passes.rewriter import Rewriter, need

Labels = Sequence[str]


def _exact_shape(value: Value) -> Shape:
    return known(value.shape)


def as_matmul(node: Node, rw: Rewriter, shape: Callable[[Value], Shape] = _exact_shape) -> Value:
    """An Einsum broadcasts along what it sums, and a MatMul does not: `shape` must tie those."""
    terms, result = einsum_labels(node)
    need(len(terms) == 2 and node.out.dtype.is_float)
    sides = list(zip(node.operands, terms, strict=True))
    if node.operand(0).tensor is not None:  # a weight is packed only as the second operand
        sides.reverse()
    (left, first), (right, second) = sides
    batch = [label for label in result if label in first and label in second]
    rows = [label for label in result if label not in second]
    columns = [label for label in result if label not in first]
    summed = [label for label in first if label not in result]
    need(rows and columns and summed)
    need(sorted(first) == sorted(batch + rows + summed) and len(set(first)) == len(first))
    need(sorted(second) == sorted(batch + summed + columns))
    need(all(shape(left)[first.index(x)] is shape(right)[second.index(x)] for x in summed))

    left = _joined(_ordered(left, first, batch + rows + summed, rw), [summed], rw)
    right = _ordered(right, second, batch + summed + columns, rw)
    widths = known(right.shape)[-len(columns) :]
    right = _joined(right, [summed, columns], rw)
    if batch and len(rows) > 1:  # all but the last of the rows are a batch to the MatMul
        right = rw.with_axes("Unsqueeze", right, range(len(batch), len(batch + rows) - 1))
    product = rw.make("MatMul", left, right)
    if len(columns) > 1:
        product = _with_last(product, len(batch + rows), widths, rw)
    return _ordered(product, batch + rows + columns, result, rw)


def _ordered(value: Value, labels: Labels, wanted: Labels, rw: Rewriter) -> Value:
    order = tuple(map(labels.index, wanted))
    return value if order == tuple(sorted(order)) else rw.make("Transpose", value, perm=order)


def _joined(value: Value, groups: Sequence[Labels], rw: Rewriter) -> Value:
    """With each group of its last axes as one axis."""
    if all(len(group) == 1 for group in groups):
        return value
    shape = known(value.shape)
    kept = len(shape) - sum(map(len, groups))
    sizes = iter(shape[kept:])
    return _with_last(value, kept, [sc.product(next(sizes) for _ in each) for each in groups], rw)


def _with_last(value: Value, kept: int, sizes: Sequence[sc.Expr], rw: Rewriter) -> Value:
    """A view with these sizes, which must be constants, after the first `kept`."""
    need(all(numbers := known(static(sizes))))
    return rw.make("Reshape", value, rw.literal([0] * kept + list(numbers)))


def _rewrite(graph: Graph, context: Context) -> Graph:
    if not any(node.kind == "Einsum" for node in graph.nodes):
        return graph
    rw, untouchable = Rewriter(graph, context), context.untouchable(graph)

    def visit(old: Node, node: Node) -> tuple[str, Value]:
        need(node.kind == "Einsum" and old not in untouchable)
        return "Einsum(a, b) = Transpose(Transpose(a) @ Transpose(b))", as_matmul(node, rw)

    return rw.run(visit)


PASS = Pass("einsum", "make a MatMul of each Einsum that is a matrix product", _rewrite)
