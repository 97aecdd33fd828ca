"""`graphopt extract`: the part of a model between some tensors."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import helper

from graphopt.errors import InputError
from graphopt.ir import dtypes
from graphopt.ir.graph import Graph
from graphopt.ir.infer.schemas import type_proto
from graphopt.ir.model import Model
from graphopt.ir.node import DeviceData, Node, Value
from graphopt.ir.scalar import Expr
from graphopt.ir.types import input_label, likely


def extracted(
    model: Model,
    starts: Sequence[str],
    ends: Sequence[str],
    declared: Mapping[str, onnx.ValueInfoProto],
) -> Model:
    """Without `ends`, it ends in the model's outputs. It keeps the inputs that it still needs.

    `declared` is what the file says of its tensors, for those whose type cannot be inferred.
    """
    graph = model.graph
    first = _find(graph, starts)
    last = _find(graph, ends or [info.name for info in graph.shell.output])
    if len(set(first.values())) < len(first):
        raise InputError(f"--from names one tensor twice: {', '.join(first)}")
    leaves = {value: DeviceData(value.type, name).out for name, value in first.items()}

    def visit(old: Node, new: Node) -> Sequence[Value]:
        return [leaves.get(a, b) for a, b in zip(old.outputs, new.outputs, strict=True)]

    part = replace(graph, outputs=tuple(last.values())).transform(visit, equivalent=False)
    if idle := [name for name, value in first.items() if not part.use_count(leaves[value])]:
        raise InputError(f"the part has no use for {idle[0]!r}: none of its outputs depend on it")
    kept = {value.name: value for value in graph.inputs if part.use_count(value)}
    interface = _Interface(graph.shell, declared)
    shell = onnx.GraphProto(
        name=graph.shell.name,
        input=[interface.info(*item) for item in (first | kept).items()],
        output=[interface.info(*item) for item in last.items()],
    )
    return replace(
        model,
        graph=Graph((*leaves.values(), *kept.values()), part.outputs, shell),
        defaults={name: tensor for name, tensor in model.defaults.items() if name in kept},
    )


def _find(graph: Graph, names: Sequence[str]) -> dict[str, Value]:
    """By the tensors' names. A node's name stands for its outputs."""
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    tensors = {value.name: value for value in values if value.name}
    tensors |= zip((info.name for info in graph.shell.output), graph.outputs, strict=True)
    nodes = {node.origin.name: node for node in graph.nodes if node.origin.name}
    found = {}
    for name in names:
        if name in tensors:
            found[name] = tensors[name]
        elif name in nodes:
            found |= {value.name: value for value in nodes[name].outputs if graph.use_count(value)}
        else:
            raise InputError(_absence(graph, name, [*tensors, *nodes]))
    return found


def _absence(graph: Graph, name: str, known: Sequence[str]) -> str:
    if any(name in (node.origin.name, *node.origin.outputs) for node in graph.operators()):
        return f"{name!r} is inside an If, a Loop or a Scan, which can only be taken whole"
    near = difflib.get_close_matches(name, known)
    hint = f"; the nearest names are: {', '.join(near)}" if near else ""
    return f"the model's outputs depend on no tensor or node {name!r}{hint}"


class _Interface:
    """Declares the part's inputs and outputs. Dims that are equal get one name."""

    def __init__(self, whole: onnx.GraphProto, declared: Mapping[str, onnx.ValueInfoProto]) -> None:
        self._own = {info.name: info for info in (*whole.input, *whole.output)}
        self._declared, self._labels = declared, dict[Expr, str]()

    def info(self, name: str, value: Value) -> onnx.ValueInfoProto:
        if name in self._own:
            return self._own[name]
        is_unknown = value.dtype is dtypes.UNKNOWN
        if name in self._declared and (is_unknown or value.shape is None):
            return self._declared[name]
        if is_unknown:
            raise InputError(f"the type of {name!r}, from {value.node}, cannot be inferred")
        sizes = enumerate(value.shape or ())
        labels = {d: self._label(d, f"{name}_{axis}") for axis, d in sizes if not d.is_const}
        return helper.make_value_info(name, type_proto(value.type, labels))

    def _label(self, size: Expr, otherwise: str) -> str:
        formula = likely(size)
        is_named = all(map(input_label, size.free)) and not formula.is_const
        label = str(formula).replace(" * ", "*") if is_named else otherwise
        return self._labels.setdefault(formula, label)
