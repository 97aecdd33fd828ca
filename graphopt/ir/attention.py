"""Finding attention among plain nodes: a product by the softmax of another product.

This is the one place that recognises it. The attention pass lowers a block to onnxruntime's
operator, and `fusion/decompose` to the one stage that each device schedules.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from graphopt.ir import operators as ops
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value, upstream
from graphopt.ir.operators import NotKnown, known

OPERATORS = ("Attention", "com.microsoft::GroupQueryAttention", "com.microsoft::MultiHeadAttention")
MAX_STEPS = 16  # between two of attention's landmarks
_MOVES = ops.VIEWS | {"Cast", "Transpose"}
_BY_SCORE = _MOVES | ops.UNARY | ops.BROADCASTING | {"Clip", "Expand", "Where"}


class NotAttention(NotKnown):
    """Its message completes "it is not taken as attention, because"."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotAttention(otherwise)


@dataclass(frozen=True)
class AttentionBlock:
    """`mixing` multiplies the values by the softmax of `scores`, which come from `product`.

    `scoring` are the nodes from the product to the Softmax, and `weighing` those from the Softmax
    on, both included. If it `zeroes_nan`, a row with no finite score gives zeros.
    """

    product: Node
    scoring: tuple[Node, ...]
    scores: Value
    weighing: tuple[Node, ...]
    mixing: Node
    zeroes_nan: bool

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.product, *self.scoring, *self.weighing, self.mixing)

    @property
    def operands(self) -> tuple[Value, ...]:
        """The queries, the transposed keys and the values."""
        return (*self.product.operands, self.mixing.operand(1))

    @property
    def reads(self) -> Counter[Value]:
        """How often the block itself reads each value."""
        return Counter(value for node in self.nodes for value in node.operands)

    def shown(self, graph: Graph) -> list[Node]:
        """Its inner nodes whose elements are needed outside it."""
        inside = set(self.nodes)

        def is_shown(value: Value) -> bool:
            readers = (node for node in graph.users[value] if node.out.type.values is None)
            return value in graph.output_set or not inside.issuperset(readers)

        return [node for node in self.nodes[:-1] if is_shown(node.out)]


def _zeroes_nan(node: Node) -> bool:
    """Whether it is Where(IsNaN(p), 0, p), as PyTorch's exporters have it."""
    if node.kind != "Where":
        return False
    test, other, weights = node.operands
    is_test = test.kind == "IsNaN" and test.node.operand(0) == weights
    return is_test and ops.uniform(other) == 0 and node.out.shape == weights.shape


def _weighing(weights: Value) -> list[Node]:
    nodes: list[Node] = []
    while (node := weights.node).kind != "Softmax":
        require(
            len(nodes) < MAX_STEPS, "too many nodes lie between the Softmax and the second product"
        )
        if _zeroes_nan(node):
            nodes, weights = [node.operand(0).node, node, *nodes], node.operand(2)
            continue
        is_moved = node.kind in _MOVES and node.operand(0).dtype.is_float
        if node.kind == "Transpose":
            is_moved = ops.permutation(node)[-1] == len(ops.dims(node)) - 1
        require(is_moved, f"its weights reach the product through {node.op.name}")
        nodes, weights = [node, *nodes], node.operand(0)
    is_last = ops.softmax_axes(node) == (len(ops.dims(node)) - 1,)
    require(is_last, "the Softmax is not along the last axis alone")
    return [node, *nodes]


def _shift(value: Value) -> tuple[Node, ...]:
    """The nodes that take each row's maximum off, which Softmax does itself."""
    if value.kind != "Sub" or value.node.operand(1).kind != "ReduceMax":
        return ()
    scores, peak = value.node.operands
    is_by_row = ops.reduced_axes(peak.node) == (known(scores.type.rank) - 1,)
    is_kept = peak.node.operand(0) == scores and peak.node.attribute("keepdims", 1)
    return (peak.node, value.node) if is_by_row and is_kept else ()


def _product_behind(scores: Value) -> Node:
    """The nearest one of two computed matrices. A bias may come from another."""
    ring, ends = [scores.node], list[Node]()
    for _ in range(MAX_STEPS):
        ends += (node for node in ring if node.kind not in _BY_SCORE)
        ring = list(dict.fromkeys(v.node for n in ring if n.kind in _BY_SCORE for v in n.operands))
    products = [node for node in ends if node.kind == "MatMul"]
    nearest = next((node for node in ends if not node.is_leaf), scores.node)
    require(products, f"its scores reach the Softmax through {nearest.op.name}")
    return max(products, key=lambda node: node.operand(1).type.rank == node.out.type.rank)


def block_ending_in(mixing: Node) -> AttentionBlock:
    """Raises NotKnown if this MatMul ends none."""
    weighing = _weighing(mixing.operand(0))
    shift = _shift(weighing[0].operand(0))
    scores = (shift or weighing)[0].operand(0)
    product = _product_behind(scores)
    reached = {product: None}
    for node in upstream([scores.node], lambda node: node.kind in _BY_SCORE):
        if any(value.node in reached for value in node.operands):
            reached[node] = None
    scoring, zeroes_nan = (*reached, *shift)[1:], any(map(_zeroes_nan, weighing))
    return AttentionBlock(product, scoring, scores, tuple(weighing), mixing, zeroes_nan)


def blocks_in(graph: Graph) -> Iterator[AttentionBlock]:
    for node in graph.nodes:
        if node.kind == "MatMul":
            with suppress(NotKnown):
                yield block_ending_in(node)
