"""From a model file to its outline."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from graphopt.diff import words
from graphopt.diff.outline import (
    GRAPH,
    INPUT,
    NAME,
    OUTPUT,
    PARAMETER,
    RESULTS,
    SCOPE,
    STANDARD_DOMAIN,
    Constant,
    Facts,
    Outline,
    Step,
    standard_opset,
)
from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir.graph import Graph
from graphopt.ir.model import CALL_DOMAIN, Model
from graphopt.ir.node import ABSENT, Node, Value
from graphopt.ir.tensor import Tensor

_MARK = "\0fusion"
_THREADED_BYTES = 1 << 16
_THREADS = 4


def outline_of(path: Path) -> Outline:
    source = Source(path)
    _mark_fusions(source.proto.graph, itertools.count())
    try:
        model = import_model(source)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    _digest_weights(model)
    return _Flattener(source, model).outline()


def _is_ours(name: str) -> bool:
    """Whether it is the domain of fusions, or a key of graphopt's own metadata."""
    return words.name(name).startswith(f"{CALL_DOMAIN}.")


def _mark_fusions(graph: onnx.GraphProto, numbers: Iterator[int]) -> None:
    """The importer inlines a call, and starts the names of the values inside with the call's."""
    for node in graph.node:
        if node.domain and _is_ours(node.domain):
            node.name = f"{next(numbers)}{_MARK}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _mark_fusions(attribute.g, numbers)


def _digest_weights(model: Model) -> None:
    """Most of a diff's time. Reading and hashing release the GIL, and tensors keep the result."""
    held = (node.tensor for graph in model.graph.all_graphs() for node in graph.nodes)
    tensors = dict.fromkeys((*held, *model.defaults.values()))
    large = [tensor for tensor in tensors if tensor and tensor.nbytes > _THREADED_BYTES]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda tensor: tensor.digest, large))


def _facts(model: Model) -> Facts:
    shell, graph = model.shell, model.graph
    used = {"", *(node.op.domain for node in graph.operators())}
    used.update(node.domain for function in shell.functions for node in function.node)
    inputs = {
        words.name(info.name): words.declared_type(info.type)
        + ",optional" * (info.name in model.defaults)
        for info in graph.shell.input
    }
    return {
        "version": {"ir": str(shell.ir_version)},
        "opset": {
            words.name(domain or STANDARD_DOMAIN): str(version)
            for domain, version in sorted(model.opsets.items())
            if domain in used
        },
        "input": inputs,
        "output": {words.name(v.name): words.declared_type(v.type) for v in graph.shell.output},
        "metadata": dict(
            sorted(
                (words.name(entry.key), words.shortened(words.string(entry.value)))
                for entry in shell.metadata_props
                if not _is_ours(entry.key)
            )
        ),
        # The importer leaves these when one of them shadows an operator of onnxruntime's.
        "function": dict(
            sorted(
                (
                    words.name(f"{f.domain}::{f.name}:{f.overload}".removesuffix(":")),
                    words.fingerprint(f.SerializeToString(deterministic=True)),
                )
                for f in shell.functions
                if not _is_ours(f.domain)
            )
        ),
    }


class _Flattener:
    def __init__(self, source: Source, model: Model) -> None:
        self.source, self.model, self.facts = source, model, _facts(model)
        self.opset = standard_opset(self.facts)
        self.fused: dict[Step, object] = {}
        self.bytes_by_word: dict[str, int] = {}

    def outline(self) -> Outline:
        graph, defaults = self.model.graph, self.model.defaults
        inputs = [
            self._port(
                INPUT, name, [self._constant(defaults[name], name)] if name in defaults else []
            )
            for name in (info.name for info in graph.shell.input)
        ]
        results = self._graph(graph, [step.out for step in inputs], "", "")
        named = {info.name: value for info, value in zip(graph.shell.output, results, strict=True)}
        outputs = [self._port(OUTPUT, name, [value]) for name, value in named.items()]
        weight_bytes = sum(self.bytes_by_word.values())
        return Outline(self.facts, [*inputs, *outputs], self.fused, weight_bytes)

    def _port(self, kind: str, name: str, operands: Sequence[Value]) -> Step:
        return Step(kind, operands, {NAME: words.name(name)}, self.opset, name)

    def _constant(self, tensor: Tensor, name: str) -> Value:
        word = words.constant(tensor)
        self.bytes_by_word[word] = tensor.nbytes
        return Constant(word, _provenance(name)[1], tensor).out

    def _graph(self, graph: Graph, given: Sequence[Value], scope: str, inside: str) -> list[Value]:
        """The graph's results, from these values for its inputs and captures."""
        parameters = (*graph.inputs, *graph.captures)
        flat = {ABSENT: ABSENT, **dict(zip(parameters, given, strict=True))}
        for node in graph.nodes:
            if node.tensor is not None:
                flat[node.out] = self._constant(node.tensor, node.out.name)
            elif not node.is_leaf:
                step = self._step(node, [flat[value] for value in node.operands], scope, inside)
                flat.update((value, Value(step, value.slot)) for value in node.outputs)
        return [flat[value] for value in graph.outputs]

    def _step(self, node: Node, operands: list[Value], scope: str, inside: str) -> Step:
        fusion, name = _provenance(node.origin.name or next(filter(None, node.origin.outputs), ""))
        if node.kind == "TensorList":
            operator, attributes = "SequenceConstruct", {}
        else:
            operator = "::".join(map(words.name, filter(None, (node.op.domain, node.op.name))))
            attributes = {words.name(k): self._attribute(v) for k, v in node.attributes.items()}
        if node.output_count != 1:  # their number can change the result, as in Split
            slots = range(node.output_count)
            asked = "".join("_" if slot in node.omitted else "x" for slot in slots)
            attributes[RESULTS] = asked if node.omitted else str(node.output_count)
        if scope:
            attributes[SCOPE] = scope
        count = len(node.inputs)
        graphs = [
            self._nested(node, label, operands[count:], scope, f"{operator} {words.name(name)}")
            for label in sorted(node.bodies)
        ]
        step = Step(
            operator, [*operands[:count], *graphs], attributes, self.opset, name, inside, node
        )
        if fusion:
            self.fused[step] = fusion
        return step

    def _attribute(self, value: object) -> str:
        if isinstance(value, onnx.AttributeProto):
            return words.rare_attribute(value, self.source)
        return words.attribute(value)

    def _nested(
        self, owner: Node, label: str, captured: list[Value], outer: str, owner_name: str
    ) -> Value:
        body, scope = owner.bodies[label], "/".join(filter(None, (outer, words.name(label))))
        inside = f"{words.name(label)} of {owner_name}"

        def step(kind: str, operands: list[Value], name: str, **attributes: str) -> Value:
            return Step(kind, operands, {**attributes, SCOPE: scope}, self.opset, name, inside).out

        # What a loop declares decides its counter's rank, and its results' shapes after no trips.
        parameters = [
            step(PARAMETER, [], info.name, index=str(i), type=words.declared_type(info.type, False))
            for i, info in enumerate(body.shell.input)
        ]
        results = self._graph(body, [*parameters, *captured], scope, inside)
        types = ",".join(words.declared_type(info.type, False) for info in body.shell.output)
        declared = {} if owner.op.name == "If" else {"types": f"[{types}]"}
        return step(GRAPH, [*parameters, *results], label, **declared)


def _provenance(name: str) -> tuple[str, str]:
    """The fusion that a node or value of this name is in, if any, and its own name."""
    fusion, _, own = name.rpartition(f"{_MARK}/")
    return fusion, own
