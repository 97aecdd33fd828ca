"""Where onnxruntime's CUDA provider keeps a tensor, so that no fusion adds a copy.

It runs a node on the host if each operand is a constant or a host tensor, starting from Shape.
A kernel writes to the device, and takes only sizes from the host.
"""

from __future__ import annotations

from graphopt.fusion.decompose import SHAPE_OPERANDS
from graphopt.fusion.kernel import is_on_host
from graphopt.ir import dtypes
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value

ON_HOST = "on a GPU, onnxruntime computes it on the host"
NEEDS_COPY = "a kernel would need sizes that are on the device copied to the host"


def _data(node: Node) -> list[Value]:
    """The operands that are neither constants nor there to give a shape."""
    sizes = SHAPE_OPERANDS.get(node.kind, ())
    operands = enumerate(node.operands)
    return [v for i, v in operands if i not in sizes and v.present and v.tensor is None]


def would_add_copies(graph: Graph) -> dict[Node, str]:
    reasons: dict[Node, str] = {}
    host = {value.node for value in graph.captures if is_on_host(value)}
    for node in graph.nodes:
        data = _data(node)
        variables = [value for value in node.operands if value.present and value.tensor is None]
        # An operator that takes a computed shape stays on the device, and so does float16.
        follows = data == variables and all(v.dtype is not dtypes.FLOAT16 for v in node.operands)
        if node.kind in ("Shape", "Size") or (
            data and follows and all(v.node in host for v in data)
        ):
            host.add(node)
            reasons[node] = ON_HOST
        elif any(is_on_host(value) and value.node not in host for value in data):
            reasons[node] = NEEDS_COPY
    return reasons
