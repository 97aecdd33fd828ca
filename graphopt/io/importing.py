"""From ONNX to the IR. Local functions are inlined, and `value_info` is not trusted."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, helper

from graphopt.errors import InputError
from graphopt.io import validity
from graphopt.io.reading import Source
from graphopt.io.restoring import restored
from graphopt.io.scopes import Namespace, all_reads, in_order, outer_reads
from graphopt.io.sparse import Sparse
from graphopt.io.validity import as_text, check_text
from graphopt.ir import dtypes
from graphopt.ir.attributes import from_attribute
from graphopt.ir.composites import NOTES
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
# onnxruntime takes a domain that is not imported at its newest version: in 1.30 these, or else 1.
_IMPLIED_OPSETS = {"": 26, "ai.onnx.ml": 5}
_IR_WITH_OPSETS = 3
_LITERALS: dict[int, DType] = {
    AttributeProto.FLOAT: dtypes.FLOAT32,
    AttributeProto.FLOATS: dtypes.FLOAT32,
    AttributeProto.INT: dtypes.INT64,
    AttributeProto.INTS: dtypes.INT64,
    AttributeProto.STRING: dtypes.STRING,
    AttributeProto.STRINGS: dtypes.STRING,
}
_SPARSE_CONSTANTS = 11  # an opset

_Stored: TypeAlias = Tensor | Sparse


def import_model(source: Source) -> Model:
    return _Importer(source).model()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without(message: Any, *fields: str) -> Any:
    """A copy of a message, less some fields that are too large to copy and then clear."""
    kept = {f.name: value for f, value in message.ListFields() if f.name not in fields}
    return type(message)(**{k: as_text(v) if isinstance(v, bytes) else v for k, v in kept.items()})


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
        self.node_count, self.has_composites = 0, False

    def model(self) -> Model:
        shell = _without(self.proto, "graph", "functions", "opset_import", "training_info")
        if any(_domain(f.domain) in _RUNTIME_DOMAINS for f in self.proto.functions):
            shell.functions.extend(self.proto.functions)
        check_text(*self.opsets)
        if any(not 0 <= version < 2**31 for version in self.opsets.values()):
            raise InputError(f"the model is damaged: it imports the opsets {self.opsets}")
        if self.functions:
            validity.check_expansion(self.proto.graph, self.functions)
        graph = self._graph(self.proto.graph, Namespace())
        graph = restored(graph) if self.has_composites else graph
        return Model(graph, shell, self.opsets, self.defaults)

    def _graph(self, proto: onnx.GraphProto, scope: Namespace) -> Graph:
        is_main = scope.parent is None
        literals, nodes = self._constants_apart(proto.node, scope)
        sparse = {s.values.name: Sparse.read(s, self.source) for s in proto.sparse_initializer}
        # Of those with one name, onnxruntime takes the last, in this order.
        stored = {**self._initializers(proto, is_main), **literals, **sparse}
        # Before IR version 4, every weight had to be listed as an input. No nested one can be fed.
        overridable = is_main and self.proto.ir_version >= 4
        declared = [info for info in proto.input if overridable or info.name not in stored]
        check_text(*(info.name for info in (*declared, *proto.output)))
        check_text(*(d.dim_param for v in proto.output for d in v.type.tensor_type.shape.dim))
        validity.check_distinct(info.name for info in declared)
        if not all(info.name for info in (*declared, *proto.output)):
            raise InputError(f"an input or an output of the graph {proto.name!r} has no name")
        for name in (info.name for info in declared if info.name in stored):
            default = stored.pop(name)
            self.defaults[name] = default.dense() if isinstance(default, Sparse) else default
        numbers = itertools.count()
        inputs = tuple(
            DeviceData(_input_type(info, numbers if is_main else None), info.name).out
            for info in declared
        )
        scope.values = {value.name: value for value in inputs}
        scope.declared = {info.name: info.type for info in proto.value_info}
        self._nodes(stored, nodes, scope)
        outputs = tuple(
            self._value(info.name, scope, "the graph's outputs") for info in proto.output
        )
        large = ("node", "initializer", "sparse_initializer", "value_info", "input")
        shell = _without(proto, *large)
        shell.input.extend(declared)
        return Graph(inputs, outputs, shell)

    def _value(self, name: str, scope: Namespace, reader: str) -> Value:
        value = scope.find(name) if name else ABSENT
        if value is None:
            raise InputError(f"the value {name!r}, needed by {reader}, is not defined")
        return value

    def _initializers(self, graph: onnx.GraphProto, is_main: bool) -> dict[str, Tensor]:
        """onnxruntime drops one that nothing reads before it looks at its data."""
        tensors, faults = {}, {}
        for index, proto in enumerate(graph.initializer):
            try:
                tensors[proto.name] = self.source.tensor(proto, index if is_main else None)
            except InputError as error:
                faults[proto.name] = error
        for name in (*all_reads(graph), *(info.name for info in graph.input)) if faults else ():
            if name in faults:
                raise faults[name]
        return tensors

    def _constants_apart(
        self, protos: Sequence[onnx.NodeProto], scope: Namespace
    ) -> tuple[dict[str, _Stored], list[onnx.NodeProto]]:
        """What the Constant nodes hold, and the other nodes."""
        self.node_count += len(protos)
        validity.check_size(self.node_count, scope.depth)
        held, others = {}, []
        for proto in protos:
            if proto.op_type == "Constant" and (value := self._held_by(proto, scope)):
                held[proto.output[0]] = value
            else:
                others.append(proto)
        return held, others

    def _held_by(self, node: onnx.NodeProto, scope: Namespace) -> _Stored | None:
        """As in onnxruntime, the attribute's type decides, whatever the opset allows.

        None for a form that is not known, which is then carried through.
        """
        given = scope.attributes(node)
        if _domain(node.domain) or not len(given) == len(node.output) == 1:
            return None
        ((key, attribute),) = given.items()
        if attribute.type == AttributeProto.TENSOR:
            return self.source.tensor(attribute.t)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return Sparse.read(attribute.sparse_tensor, self.source)
        if attribute.type not in _LITERALS or not as_text(key).startswith("value"):
            return None
        items = helper.get_attribute_value(attribute)
        return Tensor.of(np.array(items, _LITERALS[attribute.type].numpy))

    def _nodes(
        self, stored: Mapping[str, _Stored], protos: Sequence[onnx.NodeProto], scope: Namespace
    ) -> None:
        computed = (name for proto in protos for name in proto.output[:])
        validity.check_distinct([*scope.values, *stored, *computed])
        for name, each in stored.items():
            scope.values[name] = self._constant(each, scope.value_name(name))
        for proto in in_order(protos):
            results = self._node(proto, scope)
            scope.values.update(zip(proto.output[:], results, strict=False))

    def _node(self, proto: onnx.NodeProto, scope: Namespace) -> Sequence[Value]:
        outputs = proto.output[:]  # protobuf is slow to iterate over
        given = scope.attributes(proto)
        check_text(proto.op_type, proto.domain, *given)
        label = f"the {proto.op_type} node {proto.name or next(iter(outputs), '')!r}"
        operands = [self._value(name, scope, label) for name in proto.input[:]]
        domain = _domain(proto.domain)
        function = self.functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None:
            return self._inline(function, proto, operands, given, scope)
        if domain not in self.opsets:
            has_opsets = self.proto.ir_version >= _IR_WITH_OPSETS
            self.opsets[domain] = _IMPLIED_OPSETS.get(domain, 1) if has_opsets else 1
        origin = Origin(
            scope.node_name(proto.name),
            tuple(map(scope.value_name, outputs)),
            doc=as_text(proto.doc_string),
            metadata=tuple((as_text(e.key), as_text(e.value)) for e in proto.metadata_props[:]),
        )
        self.has_composites |= origin.doc in NOTES.values()
        op = operator(proto.op_type, domain, self.opsets[domain])
        if op.kind == op.name:  # a newer opset may allow what the schemas that we have do not
            validity.check_form(op, operands, len(outputs), given, label)
        if op.kind == "SequenceConstruct":
            return [tensor_list(operands, dtypes.UNKNOWN, origin)]
        if any(any(outer_reads(graph)) for a in given.values() for graph in a.graphs[:]):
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
        caller: Namespace,
    ) -> Sequence[Value]:
        check_text(*function.input, *function.output, *(e.domain for e in function.opset_import))
        for entry in function.opset_import:
            self.opsets.setdefault(_domain(entry.domain), entry.version)
        results = zip(function.output, map(caller.value_name, call.output), strict=False)
        scope = Namespace(
            dict.fromkeys(function.input, ABSENT)
            | dict(zip(function.input, operands, strict=False)),
            arguments={default.name: default for default in function.attribute_proto} | given,
            prefix=f"{caller.prefix}{as_text(call.name or function.name)}/",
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
        self._nodes(*self._constants_apart(function.node, scope), scope)
        reader = f"the function {function.name!r}"
        return [self._value(name, scope, reader) for name in function.output]

    def _constant(self, stored: _Stored, name: str) -> Value:
        """A sparse one that is worth its indices stays sparse, and no pass looks into it."""
        if isinstance(stored, Tensor):
            return constant(stored, name)
        opset = self.opsets.get("", 0)
        if not stored.saves_space or opset < _SPARSE_CONSTANTS:
            return constant(stored.dense(), name)
        attributes, origin = {"sparse_value": stored.attribute()}, Origin(outputs=(name,))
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
