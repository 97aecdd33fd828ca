"""A whole model: its graph, and all that ONNX stores beside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

import onnx

from graphopt.ir.composites import LAYOUTS, NOTES, spelled_out
from graphopt.ir.graph import Graph
from graphopt.ir.node import NOWHERE, Node, Op, Origin, Value, upstream
from graphopt.ir.operators import is_random, operator
from graphopt.ir.tensor import Tensor

CALL_DOMAIN = "graphopt"


class Device(Enum):
    """The sessions that a function's kernel is for. Its value starts the function's name."""

    ALL = ""
    CPU = "Cpu"
    GPU = "Gpu"

    @staticmethod
    def of(function: str) -> Device:
        return next(device for device in reversed(Device) if function.startswith(device.value))


@dataclass(frozen=True, eq=False)
class Model:
    graph: Graph
    shell: onnx.ModelProto  # without its graph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Tensor] = field(default_factory=dict)  # of inputs that may go unfed
    library_id: str = ""  # of the kernels that its calls were made for
    is_edited: bool = False  # it takes or gives other tensors than the file which it came from

    def operator(self, name: str, domain: str = "") -> Op:
        return operator(name, domain, self.opsets.get(domain, 1))

    @property
    def call_domain(self) -> str:
        """It names the library, so that a stale one can never serve these calls."""
        return f"{CALL_DOMAIN}.{self.library_id}"


class Call(Node):
    """A call of a local function, which a custom op of the same name can stand in for."""

    def __init__(
        self, name: str, function: Graph, operands: Sequence[Value], origin: Origin = NOWHERE
    ) -> None:
        op = Op(name, CALL_DOMAIN, 1, "Call")
        super().__init__(op, operands, outputs=len(function.outputs), origin=origin)
        self.function = function
        self.calls_random = any(map(is_random, function.nodes))

    def with_function(self, function: Graph) -> Call:
        """One that computes the same."""
        call = Call(self.op.name, function, self.operands, self.origin)
        call.known_types = self.types
        return call

    @property
    def device(self) -> Device:
        return Device.of(self.op.name)


def _opened(_: Node, node: Node) -> Sequence[Value] | None:
    if isinstance(node, Call):
        return flattened(node.function).apply(node.operands)
    return spelled_out(node)[-1].outputs if node.kind in NOTES else None


def flattened(function: Graph) -> Graph:
    """In ONNX's own operators, with no call and no composite."""
    return function.transform(_opened, equivalent=False)


class Opened:
    """A graph with its calls and composites opened, and the way between the two."""

    def __init__(self, graph: Graph) -> None:
        self.inner: dict[Value, Value] = {}  # for each of the graph's own values
        self.owner: dict[Node, Node] = {}  # of each operator in the opened graph

        def visit(old: Node, node: Node) -> Sequence[Value]:
            results = _opened(old, node) or node.outputs
            made = upstream([v.node for v in results], lambda each: each not in self.owner)
            self.owner.update(dict.fromkeys(list(made), old))
            self.inner.update(zip(old.outputs, results, strict=True))
            return results

        self.graph = graph.transform(visit, equivalent=False)


def calls_in(graph: Graph) -> Iterator[Call]:
    for node in graph.operators():
        if isinstance(node, Call):
            yield from (*calls_in(node.function), node)


def members(function: Graph) -> list[Node]:
    """The model's own nodes that a function stands for."""
    found: list[Node] = []
    for node in function.operators():
        if node.kind not in LAYOUTS:
            found += members(node.function) if isinstance(node, Call) else [node]
    return found
