"""From ONNX to the IR. Local functions are inlined, and `value_info` is not trusted."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from graphopt.errors import InputError
from graphopt.io.reading import Source
from graphopt.ir import dtypes
from graphopt.ir.attributes import from_attribute
from graphopt.ir.graph import Graph
from graphopt.ir.infer.schemas import from_type_proto
from graphopt.ir.model import Model
from graphopt.ir.node import ABSENT, DeviceData, Node, Origin, Value, constant, tensor_list
from graphopt.ir.operators import (
    attribute_types,
    is_understood,
    operator,
    required_attributes,
    schema,
)
from graphopt.ir.tensor import Tensor
from graphopt.ir.types import Type, input_dim

MAX_NESTING = 64  # of graphs and function calls together
MAX_NODES = 2_000_000
# onnxruntime has kernels of its own for these domains, and prefers them to a local function.
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_CONSTANT_TYPES: dict[str, Any] = {"float": np.float32, "int": np.int64, "string": object}


def import_model(source: Source) -> Model:
    return _Importer(source).model()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without(message: Any, *fields: str) -> Any:
    """A copy of a message, less some fields that are too large to copy and then clear."""
    kept = {f.name: value for f, value in message.ListFields() if f.name not in fields}
    return type(message)(**kept)


@dataclass
class _Scope:
    """The names of one graph or function body."""

    values: dict[str, Value] = field(default_factory=dict)
    parent: _Scope | None = None
    captures: dict[Value, Value] = field(default_factory=dict)  # outer value to parameter
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0

    def find(self, name: str) -> Value | None:
        if name in self.values or self.parent is None:
            return self.values.get(name)
        outer = self.parent.find(name)
        if outer is None or outer.tensor is not None or not outer.present:
            return outer
        return self.captures.setdefault(outer, DeviceData(Type(), name).out)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, through its nested graphs too."""
    yield from node.input
    for graph in (a.g for a in node.attribute if a.HasField("g")):
        own = {v.name for v in graph.input} | {t.name for t in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        inner_reads = (name for inner in graph.node for name in _reads(inner))
        names = itertools.chain(inner_reads, (v.name for v in graph.output))
        yield from (name for name in names if name not in own)


def _sorted(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise InputError(f"the value {name!r} is defined twice")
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


class _Importer:
    def __init__(self, source: Source) -> None:
        self.source, self.proto = source, source.proto
        self.opsets = {_domain(entry.domain): entry.version for entry in self.proto.opset_import}
        self.functions = {(f.domain, f.name, f.overload): f for f in self.proto.functions}
        self.defaults: dict[str, Tensor] = {}
        self.node_count = 0

    def model(self) -> Model:
        shell = _without(self.proto, "graph", "functions", "opset_import", "training_info")
        if any(domain in _RUNTIME_DOMAINS for domain, _, _ in self.functions):
            shell.functions.extend(self.proto.functions)
        _check_text(*self.opsets)
        if any(not 0 <= version < 2**31 for version in self.opsets.values()):
            raise InputError(f"the model is damaged: it imports the opsets {self.opsets}")
        graph = self._graph(self.proto.graph, _Scope())
        return Model(graph, shell, self.opsets, self.defaults)

    def _graph(self, proto: onnx.GraphProto, scope: _Scope) -> Graph:
        is_main = scope.parent is None
        weights = self.source.initializers(proto, is_main)
        weights |= {s.values.name: self._dense(s) for s in proto.sparse_initializer}
        # Before IR version 4, every weight had to be listed as an input.
        overridable = self.proto.ir_version >= 4
        declared = [info for info in proto.input if overridable or info.name not in weights]
        _check_text(*weights, *(info.name for info in proto.input))
        if is_main:
            self.defaults = {v.name: weights[v.name] for v in declared if v.name in weights}
        numbers = itertools.count()
        inputs = tuple(
            DeviceData(_input_type(info, numbers if is_main else None), info.name).out
            for info in declared
        )
        scope.values = {name: constant(tensor, name) for name, tensor in weights.items()}
        scope.values |= {value.name: value for value in inputs}
        scope.declared = {info.name: info.type for info in proto.value_info}
        self._nodes(proto.node, scope)
        outputs = tuple(
            self._value(info.name, scope, "the graph's outputs") for info in proto.output
        )
        large = ("node", "initializer", "sparse_initializer", "value_info", "input")
        shell = _without(proto, *large)
        shell.input.extend(declared)
        return Graph(inputs, outputs, shell)

    def _value(self, name: str, scope: _Scope, reader: str) -> Value:
        value = scope.find(name) if name else ABSENT
        if value is None:
            raise InputError(f"the value {name!r}, needed by {reader}, is not defined")
        return value

    def _nodes(self, protos: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        self.node_count += len(protos)
        if self.node_count > MAX_NODES:
            raise InputError(f"the model has more than {MAX_NODES:,} nodes")
        if scope.depth > MAX_NESTING:
            raise InputError(f"graphs and function calls nest more than {MAX_NESTING} deep")
        for proto in _sorted(list(protos)):
            results = self._node(proto, scope)
            scope.values.update(zip(proto.output, results, strict=False))

    def _node(self, proto: onnx.NodeProto, scope: _Scope) -> Sequence[Value]:
        label = f"the {proto.op_type} node {proto.name or next(iter(proto.output), '')!r}"
        _check_text(proto.op_type, proto.name, proto.domain, *proto.output)
        _check_text(proto.doc_string, *(attribute.name for attribute in proto.attribute))
        operands = [self._value(name, scope, label) for name in proto.input]
        given = {
            a.name: scope.arguments[a.ref_attr_name] if a.ref_attr_name else a
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.arguments
        }
        domain = _domain(proto.domain)
        function = self.functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None and domain not in _RUNTIME_DOMAINS:
            return self._inline(function, proto, operands, given, scope)
        if domain not in self.opsets:
            raise InputError(
                f"{label} is of the domain {domain!r}, which the model does not import"
            )
        origin = Origin(
            scope.prefix + proto.name if proto.name else "",
            tuple(name and scope.prefix + name for name in proto.output),
            doc=proto.doc_string,
            metadata=tuple((entry.key, entry.value) for entry in proto.metadata_props),
        )
        op = operator(proto.op_type, domain, self.opsets[domain])
        _check_form(op.name, op.domain, op.version, operands, given, label)
        if op.name == "Constant" and not domain and len(given) == 1:
            return [constant(self._constant(*next(iter(given.items()))), origin.outputs[0])]
        if op.kind == "SequenceConstruct":
            return [tensor_list(operands, dtypes.UNKNOWN, origin)]
        graphs = {name: a.g for name, a in given.items() if a.type == AttributeProto.GRAPH}
        attributes = {
            name: self.source.tensor(a.t) if a.type == AttributeProto.TENSOR else from_attribute(a)
            for name, a in given.items()
            if name not in graphs
        }
        captures: dict[Value, Value] = {}
        inner = replace(scope, parent=scope, captures=captures, depth=scope.depth + 1)
        bodies = {name: self._graph(graph, replace(inner)) for name, graph in graphs.items()}
        while operands and not operands[-1].present and not bodies:
            operands.pop()
        node = Node(
            op,
            [*operands, *captures],
            attributes,
            len(proto.output),
            origin,
            bodies={
                k: replace(body, captures=tuple(captures.values())) for k, body in bodies.items()
            },
            omitted=frozenset(slot for slot, name in enumerate(proto.output) if not name),
        )
        if not is_understood(node):
            named = enumerate(proto.output)
            node.declared = {i: scope.declared[name] for i, name in named if name in scope.declared}
        return node.outputs

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        operands: list[Value],
        given: dict[str, AttributeProto],
        caller: _Scope,
    ) -> Sequence[Value]:
        for entry in function.opset_import:
            self.opsets.setdefault(_domain(entry.domain), entry.version)
        scope = _Scope(
            dict(
                zip(
                    function.input,
                    itertools.chain(operands, itertools.repeat(ABSENT)),
                    strict=False,
                )
            ),
            arguments={default.name: default for default in function.attribute_proto} | given,
            prefix=f"{caller.prefix}{call.name or function.name}/",
            depth=caller.depth + 1,
        )
        self._nodes(function.node, scope)
        reader = f"the function {function.name!r}"
        return [self._value(name, scope, reader) for name in function.output]

    def _constant(self, name: str, attribute: AttributeProto) -> Tensor:
        if name == "value":
            return self.source.tensor(attribute.t)
        if name == "sparse_value":
            return self._dense(attribute.sparse_tensor)
        dtype = _CONSTANT_TYPES[name.removeprefix("value_").removesuffix("s")]
        return Tensor.of(np.array(onnx.helper.get_attribute_value(attribute), dtype))

    def _dense(self, sparse: onnx.SparseTensorProto) -> Tensor:
        """onnxruntime makes the same dense tensor when it loads the model."""
        values, indices = (self.source.tensor(t).array() for t in (sparse.values, sparse.indices))
        dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return Tensor.of(dense)


def _check_text(*names: str | bytes) -> None:
    """Protobuf hands over as bytes any string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise InputError(f"the model is damaged: {name!r} is not UTF-8")


def _check_form(
    name: str,
    domain: str,
    version: int,
    operands: list[Value],
    given: Mapping[str, AttributeProto],
    label: str,
) -> None:
    """Rules count on a node's having the operands and attributes that its schema demands."""
    if (found := schema(name, domain, version)) is None:
        return
    if not found.min_input <= len(operands) <= found.max_input:
        raise InputError(f"{label} cannot take {len(operands)} inputs in opset {version}")
    if missing := required_attributes(name, domain, version).difference(given):
        raise InputError(f"{label} lacks the attribute {min(missing)!r}")
    expected = attribute_types(name, domain, version)
    for key, attribute in given.items():
        if int(expected.get(key, attribute.type)) != attribute.type:
            kind = expected[key].name
            raise InputError(f"the attribute {key!r} of {label} is not of the type {kind}")


def _input_type(info: onnx.ValueInfoProto, numbers: Iterator[int] | None) -> Type:
    """onnxruntime enforces the declared shapes of the main graph's inputs, and no others."""
    type = from_type_proto(info.type, {})
    if numbers is None or type.shape is None:
        return Type(type.dtype, is_sequence=type.is_sequence)
    declared = zip(type.shape, info.type.tensor_type.shape.dim, strict=True)
    shape = (d if d.is_const else input_dim(said.dim_param, next(numbers)) for d, said in declared)
    return Type(type.dtype, tuple(shape))
