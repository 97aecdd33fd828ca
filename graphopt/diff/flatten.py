"""From a model file to its outline."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import onnx

from graphopt.diff import storage, words
from graphopt.diff.devices import DEVICES, Launch, launches_of, mark_launches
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
)
from graphopt.errors import InputError
from graphopt.io.fused import import_with_calls
from graphopt.io.reading import Source
from graphopt.io.sparse import MAX_DENSE_BYTES, Sparse
from graphopt.ir.graph import Graph
from graphopt.ir.model import CALL_DOMAIN, Call, Model
from graphopt.ir.node import ABSENT, Node, Value
from graphopt.ir.tensor import Tensor

_THREADED_BYTES = 1 << 16
_THREADS = 4


def outline_of(path: Path) -> Outline:
    source = Source(path)
    large_bytes = storage.large_bytes(source.proto)
    try:
        mark_launches(source.proto)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    model = import_with_calls(source)
    _digest_weights(model)
    return _Flattener(source, model).outline(large_bytes)


def _is_ours(name: str) -> bool:
    """Whether it is the domain of fusions, or a key of graphopt's own metadata."""
    return words.name(name).startswith(f"{CALL_DOMAIN}.")


def _digest_weights(model: Model) -> None:
    """Most of a diff's time. Reading and hashing release the GIL, and tensors keep the result."""
    held = (node.tensor for graph in model.graph.all_graphs() for node in graph.nodes)
    tensors = dict.fromkeys((*held, *model.defaults.values()))
    large = [tensor for tensor in tensors if tensor and tensor.nbytes > _THREADED_BYTES]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda tensor: tensor.digest, large))


def _facts(model: Model, domains: set[str]) -> Facts:
    shell, graph = model.shell, model.graph
    used = {"", *domains, *(node.domain for function in shell.functions for node in function.node)}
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


@dataclass(eq=False)
class _Fusion:
    name: str
    launches: tuple[Launch, ...]


class _Flattener:
    def __init__(self, source: Source, model: Model) -> None:
        self.source, self.model, self.opset = source, model, str(model.opsets.get("", 0))
        self.domains: set[str] = set()
        self.fused: dict[Step, object] = {}
        self.launched: dict[str, dict[Step, object]] = {device: {} for device in DEVICES}
        self.bytes_by_word: dict[str, int] = {}

    def outline(self, large_bytes: int) -> Outline:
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
        sizes = self.bytes_by_word.values()
        stored_bytes = large_bytes + sum(size for size in sizes if size <= storage.SMALL_BYTES)
        facts, ports = _facts(self.model, self.domains), [*inputs, *outputs]
        return Outline(facts, ports, self.fused, sum(sizes), stored_bytes, self.launched)

    def _port(self, kind: str, name: str, operands: Sequence[Value]) -> Step:
        return Step(kind, operands, {NAME: words.name(name)}, self.opset, name)

    def _constant(self, tensor: Tensor, name: str, keep: bool = True) -> Value:
        word = words.constant(tensor)
        self.bytes_by_word[word] = tensor.nbytes
        return Constant(word, name, tensor if keep else None).out

    def _dense(self, node: Node) -> Tensor | None:
        """The value of a constant that the importer left sparse, unless it is too large."""
        if node.kind != "Constant" or "sparse_value" not in node.attributes:
            return None
        sparse = Sparse.read(node.attribute("sparse_value").sparse_tensor, self.source)
        return sparse.dense() if sparse.dense_bytes <= MAX_DENSE_BYTES else None

    def _graph(
        self,
        graph: Graph,
        given: Sequence[Value],
        scope: str,
        inside: str,
        fusion: _Fusion | None = None,
    ) -> list[Value]:
        """The graph's results, from these values for its inputs and captures."""
        parameters = (*graph.inputs, *graph.captures)
        flat = {ABSENT: ABSENT, **dict(zip(parameters, given, strict=True))}
        for node in graph.nodes:
            if node.tensor is not None:
                flat[node.out] = self._constant(node.tensor, node.out.name)
            elif dense := self._dense(node):
                flat[node.out] = self._constant(dense, node.out.name, keep=False)
            elif not node.is_leaf:
                operands = [flat[value] for value in node.operands]
                # A fusion's body has the names of its first use, so the call's is the true one.
                name = fusion.name if fusion else node.origin.name or node.out.name
                launches = fusion.launches if fusion else launches_of(node)
                if isinstance(node, Call):
                    called = _Fusion(name, launches)
                    results = self._graph(node.function, operands, scope, inside, called)
                else:
                    step = self._step(node, operands, name, scope, inside)
                    results = [Value(step, slot) for slot in range(node.output_count)]
                    if fusion:
                        self.fused[step] = fusion
                    for launch in launches:
                        self.launched[launch.device].setdefault(step, launch)
                flat.update(zip(node.outputs, results, strict=True))
        return [flat[value] for value in graph.outputs]

    def _step(self, node: Node, operands: list[Value], name: str, scope: str, inside: str) -> Step:
        self.domains.add(node.op.domain)
        if node.kind == "TensorList":
            operator, attributes = "SequenceConstruct", {}
        else:
            operator = f"{words.name(node.op.domain)}::" * bool(node.op.domain) + words.name(
                node.op.name
            )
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
        return Step(
            operator, [*operands[:count], *graphs], attributes, self.opset, name, inside, node
        )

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
