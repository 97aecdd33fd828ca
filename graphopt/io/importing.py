"""From ONNX to the IR. Local functions are inlined, and `value_info` is not trusted."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from graphopt.errors import InputError
from graphopt.io import validity
from graphopt.io.reading import Source
from graphopt.io.sparse import Sparse
from graphopt.io.validity import check_text
from graphopt.ir import dtypes
from graphopt.ir.attributes import from_attribute
from graphopt.ir.dtypes import DType
from graphopt.ir.graph import Graph
from graphopt.ir.infer.schemas import from_type_proto
from graphopt.ir.model import CALL_DOMAIN, Model
from graphopt.ir.node import ABSENT, DeviceData, Node, Origin, Value, constant, tensor_list
from graphopt.ir.operators import is_understood, operator
from graphopt.ir.tensor import Tensor
from graphopt.ir.types import Type, input_dim

# onnxruntime has kernels of its own for these domains, and prefers them to a local function.
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_LITERALS: dict[tuple[str, int], DType] = {
    ("value_float", AttributeProto.FLOAT): dtypes.FLOAT32,
    ("value_floats", AttributeProto.FLOATS): dtypes.FLOAT32,
    ("value_int", AttributeProto.INT): dtypes.INT64,
    ("value_ints", AttributeProto.INTS): dtypes.INT64,
    ("value_string", AttributeProto.STRING): dtypes.STRING,
    ("value_strings", AttributeProto.STRINGS): dtypes.STRING,
}
_SPARSE_CONSTANTS = 11  # an opset


def import_model(source: Source) -> Model:
    return _Importer(source).model()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without(message: Any, *fields: str) -> Any:
    """A copy of a message, less some fields that are too large to copy and then clear."""
    kept = {f.name: value for f, value in message.ListFields() if f.name not in fields}
    check_text(*kept.values())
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
    renamed: Mapping[str, str] = field(default_factory=dict)  # a function's outputs, by its caller
    last_node: tuple[str, str] = ("", "")  # the name that it has in a fusion, and that of the call
    depth: int = 0
    is_foreign: bool = False  # whether its operator is not understood

    def value_name(self, name: str) -> str:
        return name and (self.renamed.get(name) or self.prefix + name)

    def node_name(self, name: str) -> str:
        return name and (self.last_node[1] if name == self.last_node[0] else self.prefix + name)

    def nested(self, captures: dict[Value, Value], is_foreign: bool) -> _Scope:
        inner = replace(self, parent=self, renamed={}, depth=self.depth + 1)
        inner.captures, inner.is_foreign = captures, is_foreign
        return inner

    def find(self, name: str) -> Value | None:
        if name in self.values or self.parent is None:
            return self.values.get(name)
        outer = self.parent.find(name)
        if outer is None or not outer.present or (outer.tensor is not None and not self.is_foreign):
            return outer
        return self.captures.setdefault(outer, DeviceData(Type(), name).out)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, through its nested graphs too."""
    yield from node.input[:]
    for graph in validity.graphs_of(node):
        yield from _outer_reads(graph)


def _all_reads(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (name for node in graph.node for name in _reads(node))
    yield from (info.name for info in graph.output)


def _outer_reads(graph: onnx.GraphProto) -> Iterator[str]:
    own = {v.name for v in graph.input} | {t.name for t in graph.initializer}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for inner in graph.node for name in inner.output)
    return (name for name in _all_reads(graph) if name not in own)


def _sorted(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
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


class _Importer:
    def __init__(self, source: Source) -> None:
        self.source, self.proto = source, source.proto
        self.opsets = {_domain(entry.domain): entry.version for entry in self.proto.opset_import}
        self.functions = {
            (f.domain, f.name, f.overload): f
            for f in self.proto.functions
            if _domain(f.domain) not in _RUNTIME_DOMAINS
        }
        self.inlined_fusions: set[str] = set()
        self.defaults: dict[str, Tensor] = {}
        self.node_count = 0

    def model(self) -> Model:
        shell = _without(self.proto, "graph", "functions", "opset_import", "training_info")
        if any(_domain(f.domain) in _RUNTIME_DOMAINS for f in self.proto.functions):
            shell.functions.extend(self.proto.functions)
        check_text(*self.opsets)
        if any(not 0 <= version < 2**31 for version in self.opsets.values()):
            raise InputError(f"the model is damaged: it imports the opsets {self.opsets}")
        if self.functions:
            validity.check_expansion(self.proto.graph, self.functions)
        graph = self._graph(self.proto.graph, _Scope())
        return Model(graph, shell, self.opsets, self.defaults)

    def _graph(self, proto: onnx.GraphProto, scope: _Scope) -> Graph:
        is_main = scope.parent is None
        weights = self.source.initializers(proto, is_main)
        sparse = {s.values.name: Sparse.read(s, self.source) for s in proto.sparse_initializer}
        weights |= {v.name: sparse.pop(v.name).dense() for v in proto.input if v.name in sparse}
        # Before IR version 4, every weight had to be listed as an input.
        overridable = self.proto.ir_version >= 4
        declared = [info for info in proto.input if overridable or info.name not in weights]
        check_text(*weights, *sparse, *(info.name for info in proto.input))
        check_text(*(d.dim_param for v in proto.output for d in v.type.tensor_type.shape.dim))
        validity.check_distinct(info.name for info in declared)
        if not all(info.name for info in (*declared, *proto.output)):
            raise InputError(f"an input or an output of the graph {proto.name!r} has no name")
        if is_main:
            self.defaults = {v.name: weights[v.name] for v in declared if v.name in weights}
        numbers = itertools.count()
        inputs = tuple(
            DeviceData(_input_type(info, numbers if is_main else None), info.name).out
            for info in declared
        )
        scope.values = {name: constant(tensor, name) for name, tensor in weights.items()}
        scope.values |= {name: self._sparse(each, name) for name, each in sparse.items()}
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
        validity.check_size(self.node_count, scope.depth)
        validity.check_distinct([*scope.values, *(name for p in protos for name in p.output[:])])
        for proto in _sorted(list(protos)):
            results = self._node(proto, scope)
            scope.values.update(zip(proto.output[:], results, strict=False))

    def _node(self, proto: onnx.NodeProto, scope: _Scope) -> Sequence[Value]:
        outputs, stated = proto.output[:], proto.attribute[:]  # protobuf is slow to iterate over
        metadata = tuple((entry.key, entry.value) for entry in proto.metadata_props[:])
        check_text(proto.op_type, proto.name, proto.domain, proto.doc_string, *outputs)
        check_text(*itertools.chain(*metadata), *(attribute.name for attribute in stated))
        label = f"the {proto.op_type} node {proto.name or next(iter(outputs), '')!r}"
        operands = [self._value(name, scope, label) for name in proto.input[:]]
        given = {
            a.name: scope.arguments[a.ref_attr_name] if a.ref_attr_name else a
            for a in stated
            if not a.ref_attr_name or a.ref_attr_name in scope.arguments
        }
        domain = _domain(proto.domain)
        function = self.functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None:
            return self._inline(function, proto, operands, given, scope)
        if domain not in self.opsets:
            raise InputError(
                f"{label} is of the domain {domain!r}, which the model does not import"
            )
        origin = Origin(
            scope.node_name(proto.name),
            tuple(map(scope.value_name, outputs)),
            doc=proto.doc_string,
            metadata=metadata,
        )
        op = operator(proto.op_type, domain, self.opsets[domain])
        if op.kind == op.name:  # a newer opset may allow what the schemas that we have do not
            validity.check_form(op, operands, len(outputs), given, label)
        is_constant = op.name == "Constant" and not domain and len(given) == len(outputs) == 1
        if is_constant and (value := self._constant(*next(iter(given.items())), origin.outputs[0])):
            return [value]
        if op.kind == "SequenceConstruct":
            return [tensor_list(operands, dtypes.UNKNOWN, origin)]
        if any(any(_outer_reads(graph)) for a in given.values() for graph in a.graphs[:]):
            raise InputError(f"{label} has a list of graphs that read values from outside")
        graphs = {name: a.g for name, a in given.items() if a.type == AttributeProto.GRAPH}
        attributes = {
            name: self.source.tensor(a.t) if a.type == AttributeProto.TENSOR else from_attribute(a)
            for name, a in given.items()
            if name not in graphs
        }
        captures: dict[Value, Value] = {}
        bodies = {
            name: self._graph(graph, scope.nested(captures, is_foreign=op.kind != op.name))
            for name, graph in graphs.items()
        }
        if op.kind == op.name:
            validity.check_bodies(op, len(operands), len(outputs), bodies, label)
        while operands and not operands[-1].present and not bodies and op.kind == op.name:
            operands.pop()
        node = Node(
            op,
            [*operands, *captures],
            attributes,
            len(outputs),
            origin,
            bodies={
                k: replace(body, captures=tuple(captures.values())) for k, body in bodies.items()
            },
            omitted=[slot for slot, name in enumerate(outputs) if not name],
        )
        if not is_understood(node):
            named = enumerate(outputs)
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
        check_text(*function.input, *function.output, *(e.domain for e in function.opset_import))
        for entry in function.opset_import:
            self.opsets.setdefault(_domain(entry.domain), entry.version)
        results = zip(function.output, map(caller.value_name, call.output), strict=False)
        scope = _Scope(
            dict.fromkeys(function.input, ABSENT)
            | dict(zip(function.input, operands, strict=False)),
            arguments={default.name: default for default in function.attribute_proto} | given,
            prefix=f"{caller.prefix}{call.name or function.name}/",
            renamed=dict(results),
            depth=caller.depth + 1,
        )
        if function.domain.startswith(f"{CALL_DOMAIN}.") and function.node:
            # A fusion's body has the names of its first use, and a call has its last node's.
            # Giving them back keeps names from growing each time that a model is optimised.
            scope.last_node = function.node[-1].name, caller.node_name(call.name)
            if function.name not in self.inlined_fusions:
                scope.prefix = caller.prefix
            self.inlined_fusions.add(function.name)
        self._nodes(function.node, scope)
        reader = f"the function {function.name!r}"
        return [self._value(name, scope, reader) for name in function.output]

    def _constant(self, key: str, attribute: AttributeProto, name: str) -> Value | None:
        """None for a form that is not known, which is then carried through."""
        form = key, attribute.type
        if form == ("value", AttributeProto.TENSOR):
            return constant(self.source.tensor(attribute.t), name)
        if form == ("sparse_value", AttributeProto.SPARSE_TENSOR):
            return self._sparse(Sparse.read(attribute.sparse_tensor, self.source), name)
        if form not in _LITERALS:
            return None
        return constant(
            np.array(helper.get_attribute_value(attribute), _LITERALS[form].numpy), name
        )

    def _sparse(self, sparse: Sparse, name: str) -> Value:
        """One that is worth its indices stays sparse, and no pass looks into it."""
        opset = self.opsets.get("", 0)
        if not sparse.saves_space or opset < _SPARSE_CONSTANTS:
            return constant(sparse.dense(), name)
        attributes, origin = {"sparse_value": sparse.attribute()}, Origin(outputs=(name,))
        return Node(operator("Constant", "", opset), (), attributes, origin=origin).out


def _input_type(info: onnx.ValueInfoProto, numbers: Iterator[int] | None) -> Type:
    """onnxruntime enforces the declared shapes of the main graph's inputs, and no others."""
    check_text(*(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    type = from_type_proto(info.type, {})
    if numbers is None or type.shape is None:
        return Type(type.dtype, is_sequence=type.is_sequence)
    declared = zip(type.shape, info.type.tensor_type.shape.dim, strict=True)
    shape = (d if d.is_const else input_dim(said.dim_param, next(numbers)) for d, said in declared)
    return Type(type.dtype, tuple(shape))
