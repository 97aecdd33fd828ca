"""The IR as a listing: a line per node, with its types, hashes and provenance."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from graphopt.ir.graph import Graph
from graphopt.ir.hashing import node_hashes
from graphopt.ir.node import ABSENT, Node, Value
from graphopt.ir.tensor import Tensor

_SHOWN_ELEMENTS = 8


def quoted(name: str) -> str:
    """A name from a model, on one line of plain ASCII."""
    return name if re.fullmatch(r"[\w./:-]+", name, re.ASCII) else json.dumps(name)


def _constant(tensor: Tensor) -> str:
    if tensor.size > _SHOWN_ELEMENTS or not tensor.dtype.is_plain:
        return f"{tensor.dtype}{list(tensor.shape)}"
    return str(tensor.array().tolist())


def _attribute(value: Any) -> str:
    if isinstance(value, Tensor):
        return _constant(value)
    return json.dumps(
        value.decode(errors="replace") if isinstance(value, bytes) else value, default=str
    )


def listing(graph: Graph) -> str:
    unknown: dict[str, int] = {}  # numbered afresh, so that two listings compare
    text = "\n".join(_lines(graph)) + "\n"
    return re.sub(r"\?\d{9}", lambda m: f"?{unknown.setdefault(m[0], len(unknown))}", text)


def _lines(graph: Graph) -> Iterator[str]:
    hashes = node_hashes(graph, weight=lambda tensor: tensor.sample)
    names, taken = {ABSENT: "_"}, Counter[str]()

    def name(value: Value) -> str:
        if value.tensor is not None and value.tensor.size <= _SHOWN_ELEMENTS:
            return _constant(value.tensor)
        if value not in names:
            wanted = quoted(value.name or value.node.op.name.lower())
            taken[wanted] += 1
            names[value] = f"%{wanted}" + (f"~{taken[wanted]}" if taken[wanted] > 1 else "")
        return names[value]

    def line(node: Node) -> str:
        results = ", ".join(f"{name(value)}: {value.type}" for value in node.outputs)
        attributes = (f"{quoted(k)}={_attribute(v)}" for k, v in node.attributes.items())
        call = f"{quoted(node.op.name)}({', '.join([*map(name, node.operands), *attributes])})"
        origin = " ".join(map(quoted, filter(None, (*node.origin.names, node.origin.location))))
        return f"{results} = {call}  # {hashes[node].shape[:8]} {hashes[node].dag[:8]} {origin}"

    for role, values in (("input", graph.inputs), ("capture", graph.captures)):
        yield from (f"{role} {name(value)}: {value.type}" for value in values)
    for node in graph.nodes:
        if node.tensor is not None and node.tensor.size > _SHOWN_ELEMENTS:
            yield f"weight {name(node.out)}: {node.out.type}"
        elif not node.is_leaf:
            yield line(node).rstrip()
            for label, body in node.bodies.items():
                yield f"  {quoted(label)}:"
                yield from (f"    {inner}" for inner in _lines(body))
    yield f"return {', '.join(map(name, graph.outputs))}"
