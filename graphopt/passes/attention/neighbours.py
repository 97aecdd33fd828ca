"""The products of any kind on either side of a Softmax, whether or not they are attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from graphopt.ir.attention import MAX_STEPS
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, upstream

_PRODUCTS = frozenset(
    "Einsum FusedMatMul Gemm MatMul MatMulInteger MatMulIntegerToFloat QLinearMatMul".split()
)


def _nearest_products(start: Node, beside: Callable[[Node], Iterable[Node]]) -> list[Node]:
    ring, seen = [start], {start}
    for _ in range(MAX_STEPS):
        if products := [node for node in ring if node.op.name in _PRODUCTS]:
            return products
        found = dict.fromkeys(other for node in ring for other in beside(node))
        ring = [node for node in found if node not in seen and node.kind not in ("Shape", "Size")]
        seen.update(ring)
    return []


def products_before(node: Node) -> list[Node]:
    return _nearest_products(node, lambda each: (value.node for value in each.operands))


def nodes_between(second: Node) -> list[Node]:
    """Those that lead from an earlier product to this one's first operand."""

    def is_inner(node: Node) -> bool:
        return node.op.name not in _PRODUCTS and node.out.type.values is None

    found: dict[Node, None] = {}
    for node in upstream([second.operand(0).node], is_inner):
        if any(v.node in found or v.node.op.name in _PRODUCTS for v in node.operands):
            found[node] = None
    return list(found)


def softmaxes_between_products(graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each with the products that it leads to."""

    def readers(node: Node) -> Iterator[Node]:
        return (reader for value in node.outputs for reader in graph.users.get(value, ()))

    for node in graph.nodes:
        is_fed = node.kind == "Softmax" and products_before(node)
        if is_fed and (products := _nearest_products(node, readers)):
            yield node, products
