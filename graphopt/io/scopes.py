"""What the names in an ONNX graph refer to, and the order of nodes that follows from that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import AttributeProto

from graphopt.errors import InputError
from graphopt.io.validity import as_text, graphs_of
from graphopt.ir.node import DeviceData, Value
from graphopt.ir.types import Type


@dataclass
class Namespace:
    """The names of one graph or function body."""

    values: dict[str, Value] = field(default_factory=dict)
    parent: Namespace | None = None
    captures: dict[Value, Value] = field(default_factory=dict)  # outer value to parameter
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    prefix: str = ""
    renamed: Mapping[str, str] = field(default_factory=dict)  # a function's outputs, by its caller
    last_node: tuple[str, str] = ("", "")  # the name that it has in a fusion, and that of the call
    depth: int = 0
    is_foreign: bool = False  # if its operator is not understood, it captures even constants

    def value_name(self, name: str) -> str:
        return name and (self.renamed.get(name) or self.prefix + as_text(name))

    def node_name(self, name: str) -> str:
        name = as_text(name)
        return name and (self.last_node[1] if name == self.last_node[0] else self.prefix + name)

    def attributes(self, node: onnx.NodeProto) -> dict[str, AttributeProto]:
        """A node's own, and those that it takes from the call of its function."""
        return {
            a.name: self.arguments[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute[:]
            if not a.ref_attr_name or a.ref_attr_name in self.arguments
        }

    def nested(self, captures: dict[Value, Value], is_foreign: bool) -> Namespace:
        depth = self.depth + 1
        return replace(
            self, parent=self, captures=captures, renamed={}, depth=depth, is_foreign=is_foreign
        )

    def find(self, name: str) -> Value | None:
        if name in self.values or self.parent is None:
            return self.values.get(name)
        outer = self.parent.find(name)
        if outer is None or not outer.present or (outer.tensor is not None and not self.is_foreign):
            return outer
        return self.captures.setdefault(outer, DeviceData(Type(), as_text(name)).out)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, through its nested graphs too."""
    yield from node.input[:]
    for graph in graphs_of(node):
        yield from outer_reads(graph)


def all_reads(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (name for node in graph.node for name in _reads(node))
    yield from (info.name for info in graph.output)


def outer_reads(graph: onnx.GraphProto) -> Iterator[str]:
    own = {v.name for v in graph.input} | {t.name for t in graph.initializer}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for inner in graph.node for name in inner.output)
    return (name for name in all_reads(graph) if name not in own)


def in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.output[:] if name}
    done: dict[int, bool] = {}
    stack = [(index, False) for index in reversed(range(len(nodes)))]
    while stack:
        index, ready = stack.pop()
        if ready:
            done[index] = True
            yield nodes[index]
        elif index not in done:
            done[index] = False
            stack.append((index, True))
            for name in _reads(nodes[index]):
                if name in producers and done.get(producers[name]) is False:
                    raise InputError(f"the graph has a cycle through the value {name!r}")
                if name in producers and producers[name] not in done:
                    stack.append((producers[name], False))
