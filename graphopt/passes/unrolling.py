"""How much the unrolling of Loops and SequenceMaps may add to a model."""

from __future__ import annotations

import math

from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value, upstream

_FLOOR_NODES, _NODES_PER_NODE = 8192, 8
_MAX_PACKED_BYTES = 1 << 20
# onnxruntime lays out a copy of the weights for each such node, though several may share them.
_PACKING = ("Conv", "Gemm", "GRU", "LSTM", "MatMul")


class UnrollingBudget:
    """One for the whole model, as unrolling a loop can make those inside it known."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = _FLOOR_NODES + _NODES_PER_NODE * sum(1 for _ in graph.operators())
        self._bytes = _MAX_PACKED_BYTES

    def covers(self, node: Node, trips: int) -> bool:
        return copies(node, trips) <= self._nodes and _packed_bytes(node, trips) <= self._bytes

    def spend(self, node: Node, trips: int) -> None:
        self._nodes -= copies(node, trips)
        self._bytes -= _packed_bytes(node, trips)


def copies(node: Node, trips: int) -> int:
    """The nodes that it unrolls to."""
    return max(trips, 0) * sum(1 for _ in node.bodies["body"].operators())


def _packed_bytes(node: Node, trips: int) -> int:
    """At most how much more memory serving then takes."""
    body = node.bodies["body"]
    if trips < 2 or not any(part in each.kind for each in body.operators() for part in _PACKING):
        return 0
    held = {each.out for graph in body.all_graphs() for each in graph.nodes if each.tensor}
    return (trips - 1) * sum(map(_weight_bytes, {*held, *node.captured}))


def _weight_bytes(value: Value) -> int:
    """onnxruntime makes a weight of anything that depends on weights alone."""
    leaves = (each for each in upstream([value.node], lambda _: True) if each.is_leaf)
    if (shape := value.type.static_shape) is None or not all(each.tensor for each in leaves):
        return 0
    return value.dtype.bytes_of(math.prod(shape))
