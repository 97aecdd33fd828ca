"""Where a model's result hangs on the last bit."""

from __future__ import annotations

from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, upstream


def chaotic_nodes(graph: Graph) -> set[Node]:
    """Those ahead of a dynamic quantiser, which turns a change of rounding into a whole step."""
    quantisers = [node for node in graph.nodes if node.kind == "DynamicQuantizeLinear"]
    return set(upstream(quantisers, lambda _: True))
