"""`graphopt extract`: the part of a model between some tensors."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import helper

from graphopt.editing.runtime_types import runtime_types
from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir import dtypes
from graphopt.ir.graph import Graph
from graphopt.ir.infer.schemas import type_proto
from graphopt.ir.model import Model
from graphopt.ir.node import DeviceData, Node, Value
from graphopt.ir.scalar import Expr
from graphopt.ir.types import input_label, likely


def extracted(source: Source, model: Model, starts: Sequence[str], ends: Sequence[str]) -> Model:
    """`model` is the source's. Without `ends`, the part ends in its outputs.

    The part keeps the inputs that it still needs.
    """
    own, ends = model.graph.shell, ends or [info.name for info in model.graph.shell.output]
    model = _reaching(source, model, ends)
    graph = model.graph
    first, last = _find(graph, starts), _find(graph, ends)
    if len(set(first.values())) < len(first):
        raise InputError(f"--from names one tensor twice: {', '.join(first)}")
    leaves = {value: DeviceData(value.type, name).out for name, value in first.items()}

    def visit(old: Node, new: Node) -> Sequence[Value]:
        return [leaves.get(a, b) for a, b in zip(old.outputs, new.outputs, strict=True)]

    part = replace(graph, outputs=tuple(last.values())).transform(visit, equivalent=False)
    if idle := [name for name, value in first.items() if not part.use_count(leaves[value])]:
        raise InputError(f"the part has no use for {idle[0]!r}: none of its outputs depend on it")
    kept = {value.name: value for value in graph.inputs if part.use_count(value)}
    interface = _Interface(own, _stated_types(source, model, first | last, own))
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


def _reaching(source: Source, model: Model, ends: Sequence[str]) -> Model:
    """With the nodes for these ends too, which importing drops if no output needs them."""
    live = {name for n in model.graph.nodes for name in (n.origin.name, *n.origin.outputs)}
    missing = set(ends) - live - {info.name for info in model.graph.shell.output}
    nodes = (n for n in source.proto.graph.node if missing.intersection((n.name, *n.output)))
    if not (names := [name for node in nodes for name in node.output if name]):
        return model
    wider = copy.copy(source)
    wider.proto = copy.deepcopy(source.proto)
    wider.proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return import_model(wider)


def _stated_types(
    source: Source, model: Model, values: Mapping[str, Value], own: onnx.GraphProto
) -> dict[str, onnx.ValueInfoProto]:
    """Where inference has no answer: what the file says, or else what onnxruntime does."""
    unknown = {name for name, v in values.items() if v.dtype is dtypes.UNKNOWN or v.shape is None}
    unknown -= {info.name for info in (*own.input, *own.output)}
    declared = (info for info in source.proto.graph.value_info if info.type.WhichOneof("value"))
    stated = {info.name: info for info in declared if info.name in unknown}
    asked = {name: values[name] for name in sorted(unknown - stated.keys())}
    return stated | (runtime_types(model, asked) if asked else {})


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
    return f"the outputs depend on no tensor or node {name!r}{hint}"


class _Interface:
    """Declares the part's inputs and outputs. Dims that are equal get one name."""

    def __init__(self, whole: onnx.GraphProto, stated: Mapping[str, onnx.ValueInfoProto]) -> None:
        self._stated = {**stated, **{info.name: info for info in (*whole.input, *whole.output)}}
        self._labels = dict[Expr, str]()

    def info(self, name: str, value: Value) -> onnx.ValueInfoProto:
        if name in self._stated:
            return self._stated[name]
        if value.dtype is dtypes.UNKNOWN:
            raise InputError(f"the type of {name!r}, from {value.node}, cannot be inferred")
        sizes = enumerate(value.shape or ())
        labels = {d: self._label(d, f"{name}_{axis}") for axis, d in sizes if not d.is_const}
        return helper.make_value_info(name, type_proto(value.type, labels))

    def _label(self, size: Expr, otherwise: str) -> str:
        formula = likely(size)
        is_named = all(map(input_label, size.free)) and not formula.is_const
        label = str(formula).replace(" * ", "*") if is_named else otherwise
        return self._labels.setdefault(formula, label)
