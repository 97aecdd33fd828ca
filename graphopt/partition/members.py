"""What kinds of node a group can hold, and who reads its results."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.fusion.decompose import DECOMPOSITIONS
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, members
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import REDUCTIONS

ROTARY = ("RotaryEmbedding", "com.microsoft::RotaryEmbedding")
MOST_STEPS = 12  # in nodes, of which a fusion is one: after a product, before it, or between two


def is_shape_arithmetic(node: Node) -> bool:
    return node.out.type.values is not None


def is_fusable(node: Node) -> bool:
    is_known = isinstance(node, Call) or node.kind in DECOMPOSITIONS or node.kind in ROTARY
    return is_known and not is_shape_arithmetic(node)


def normalises(node: Node) -> bool:
    if isinstance(node, Call):
        return any(map(normalises, members(node.function)))
    return node.kind in REDUCTIONS or "Norm" in node.kind


def readers(values: Sequence[Value], graph: Graph) -> set[Node]:
    """Of their elements, and not only of their shapes."""
    found = (node for value in values for node in graph.users.get(value, ()))
    return {node for node in found if not is_shape_arithmetic(node)}
