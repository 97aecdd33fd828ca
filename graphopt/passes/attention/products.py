"""Plain forms of attention's products, which also suit a block that becomes no operator."""

from __future__ import annotations

from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.passes.attention.neighbours import (
    nodes_between,
    products_before,
    softmaxes_between_products,
)
from graphopt.passes.attention.sizes import trusted_shape
from graphopt.passes.context import Context
from graphopt.passes.einsum import as_matmul
from graphopt.passes.rewriter import Rewriter, need

_ALLOWZERO_OPSET = 14


def with_matmuls(graph: Graph, context: Context) -> Graph:
    """Beside a Softmax, the names of the sizes that an Einsum sums over are trusted."""
    rw, products = Rewriter(graph, context), set[Node]()
    for softmax, seconds in softmaxes_between_products(graph):
        products.update(products_before(softmax), seconds)
    products -= context.untouchable(graph)

    def visit(old: Node, node: Node) -> tuple[str, Value]:
        need(node.kind == "Einsum" and old in products)
        return "an Einsum beside a Softmax is a MatMul", as_matmul(node, rw, trusted_shape)

    return rw.run(visit)


def with_literal_views(graph: Graph, context: Context) -> Graph:
    """A computed 0 in a Reshape would copy a dim, which leaves the length of each row in doubt."""
    rw, inner = Rewriter(graph, context), set[Node]()
    for _, seconds in softmaxes_between_products(graph):
        inner.update(*map(nodes_between, seconds))
    inner -= context.untouchable(graph)

    def visit(old: Node, node: Node) -> tuple[str, Value]:
        need(node.kind == "Reshape" and old in inner and rw.opset >= _ALLOWZERO_OPSET)
        need(sc.ZERO not in known(node.operand(1).type.values))
        result = rw.like(node, *node.operands, allowzero=1)
        need(result.shape != node.out.shape)
        return "a Reshape of attention's scores copies no dim", result

    return rw.run(visit)
