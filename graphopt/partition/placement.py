"""Where onnxruntime's CUDA provider keeps a tensor, so that no fusion adds a copy.

Shape and Size give host tensors. A node that reads one runs on the host too, if each of its other
operands is a host tensor, a small constant or an input of the graph. That goes for a fusion as for
any node. One on the device writes to the device, and takes only sizes from the host.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from graphopt.fusion.decompose import DECOMPOSITIONS, SHAPE_OPERANDS
from graphopt.fusion.kernel import is_on_host
from graphopt.ir import dtypes
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_understood
from graphopt.partition.reasons import Reason

_SMALL_ELEMENTS = 100  # onnxruntime's own limit
_SOURCES = ("Shape", "Size")
_DEVICE_TYPES = (dtypes.FLOAT16, dtypes.BFLOAT16)
# The operands that the CUDA provider's operators take from the host.
_HOST_OPERANDS = {
    **SHAPE_OPERANDS,
    **dict.fromkeys(["CumSum", "OneHot", "TopK", "Trilu", "Upsample"], (1,)),
    **dict.fromkeys(["Pad", "Resize"], (1, 2, 3)),
    "Dropout": (1, 2),
    "If": (0,),
    "Loop": (0, 1),
    "NonMaxSuppression": (2, 3, 4),
}


def _is_small(value: Value) -> bool:
    shape = value.type.static_shape
    return shape is not None and math.prod(shape) <= _SMALL_ELEMENTS


def _split(node: Node) -> tuple[list[Value], list[Value]]:
    """The operands that the node takes from the host when it runs on a GPU, and the others."""
    slots = _HOST_OPERANDS.get(node.kind, ())
    given = [(slot in slots, value) for slot, value in enumerate(node.operands) if value.present]
    return [v for on_host, v in given if on_host], [v for on_host, v in given if not on_host]


class Placement:
    """Of a graph before anything in it is fused."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._inputs, self._host = graph, set(graph.inputs), set[Node]()
        for node in graph.nodes:
            # An operand that is left out is no host tensor either.
            is_whole = all(value.present for value in node.operands)
            if node.kind in _SOURCES or (is_whole and self._falls_back(*_split(node))):
                self._host.add(node)

    def _falls_back(
        self, sizes: Sequence[Value], data: Sequence[Value], on_device: Container[Value] = ()
    ) -> bool:
        def is_host(value: Value) -> bool:
            return value.node in self._host and value not in on_device

        def may_follow(value: Value) -> bool:
            is_free = value in self._inputs or (value.tensor is not None and _is_small(value))
            return (is_free or is_host(value)) and value.dtype not in _DEVICE_TYPES

        is_drawn = any(map(is_host, data)) and not any(map(is_host, sizes))
        return is_drawn and all(map(may_follow, (*sizes, *data)))

    def refusals(self) -> dict[Node, Reason]:
        """The nodes that no fusion may take, and why."""
        reasons: dict[Node, Reason] = {}
        read_on_host: set[Node] = set()
        # What a kernel cannot take in may have no GPU form, and an output goes back to the caller.
        handed_on = {value.node for value in self._graph.outputs}
        for node in reversed(self._graph.nodes):
            sizes, data = _split(node)
            read_on_host.update(value.node for value in sizes)
            is_arithmetic = node in handed_on and all(map(_is_small, data))
            if node in self._host and (node in read_on_host or is_arithmetic):
                reasons[node] = Reason.ON_HOST
                needed = read_on_host if node in read_on_host else handed_on
                needed.update(value.node for value in data if node.kind not in _SOURCES)
                continue
            if not is_understood(node) or (node in self._host and node.kind not in DECOMPOSITIONS):
                handed_on.update(value.node for value in data)
            downloads = any(is_on_host(v) and not self._is_at_hand(v) for v in data)
            if downloads or any(v.node in self._host and not is_on_host(v) for v in sizes):
                reasons[node] = Reason.NEEDS_COPY
        return reasons

    def _is_at_hand(self, size: Value) -> bool:
        return size.node in self._host or size.node.is_leaf

    def moves_to_host(self, nodes: Sequence[Node], on_device: Container[Value]) -> bool:
        """Whether a kernel of these would leave the GPU. `on_device` follows from other kernels."""
        inside = set(nodes)
        given = (value for node in nodes for value in node.operands if value.node not in inside)
        operands = [value for value in given if value.present and value.item is None]
        sizes = [value for value in operands if is_on_host(value)]
        data = [value for value in operands if not is_on_host(value)]
        return self._falls_back(sizes, data, on_device) and not self._host.issuperset(nodes)
