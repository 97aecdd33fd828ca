"""From the IR back to ONNX."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from graphopt.io.dim_names import DimNames, broadcasts_dims
from graphopt.io.validity import graphs_of
from graphopt.ir import dtypes
from graphopt.ir.attributes import to_attribute
from graphopt.ir.composites import NOTES, spelled_out
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.infer.schemas import type_proto
from graphopt.ir.model import Call, Model
from graphopt.ir.node import ABSENT, Node, Value, constant
from graphopt.ir.operators import is_understood
from graphopt.ir.scalar import Expr
from graphopt.ir.tensor import Tensor
from graphopt.ir.types import Type

_IR_WITH_FUNCTIONS = 8
_IR_WITH_PLAIN_INITIALIZERS = 4
_IDENTITY_ON_SEQUENCES = 14  # an opset


@dataclass(frozen=True)
class Lowered:
    """A model without its initializers, and those apart, so that they can be streamed.

    Those named in `nested` belong to a nested graph, which has a bare name in the place of each.
    """

    proto: onnx.ModelProto
    weights: Mapping[str, Tensor]
    nested: frozenset[str]
    alias_count: int  # the Identity nodes that keep dims of one name apart, which the IR lacks

    def with_initializers(self, initializers: Iterable[onnx.TensorProto]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        places = {each.name: each for each in initializers_in(model.graph)} if self.nested else {}
        for each in initializers:
            place = places[each.name] if each.name in self.nested else model.graph.initializer.add()
            place.CopyFrom(each)
        return model

    def whole(self) -> onnx.ModelProto:
        return self.with_initializers(t.to_proto(name) for name, t in self.weights.items())


def initializers_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for inner in graphs_of(node):
            yield from initializers_in(inner)


def _interface(graph: Graph) -> set[str]:
    return {info.name for info in (*graph.shell.input, *graph.shell.output)}


def _foreign_bodies(node: Node) -> Iterable[Graph]:
    """Those of an operator that is not understood. BeamSearch, for one, goes by their names."""
    return node.bodies.values() if node.bodies and not is_understood(node) else ()


def lower(model: Model) -> Lowered:
    foreign = (body for node in model.graph.operators() for body in _foreign_bodies(node))
    context = _Context(model, model.graph, set[str]().union(*map(_interface, foreign)))
    proto = onnx.ModelProto()
    proto.CopyFrom(model.shell)
    context.main_graph(model.graph, proto.graph)
    proto.functions.extend(context.functions.values())
    domains = context.domains | {e.domain for f in model.shell.functions for e in f.opset_import}
    opsets = {**dict.fromkeys(sorted(context.domains - {""}), 1), **model.opsets}
    for domain, version in opsets.items():
        if domain in domains or not domain:
            proto.opset_import.append(helper.make_opsetid(domain, version))
    needed = _IR_WITH_FUNCTIONS if proto.functions else _IR_WITH_PLAIN_INITIALIZERS
    proto.ir_version = max(proto.ir_version, needed)
    weights = {**model.defaults, **context.weights}
    return Lowered(proto, weights, frozenset(context.nested_weights), context.alias_count)


class _Names:
    """Hands out each name once, keeping the wanted one where it is free."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._tries = set(taken), Counter[str]()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


class _Context:
    """Maps each value to one ONNX name. A constant lands in the main graph, or a foreign one."""

    def __init__(self, model: Model, graph: Graph | None, reserved: Iterable[str]) -> None:
        """`graph` is the main graph. A function has none."""
        self.model = model
        self.interface = _interface(graph) if graph else set()
        self.dim_names = DimNames(graph.inputs if graph else ())
        self.value_names, self.node_names = _Names({*self.interface, *reserved}), _Names()
        self.constants: dict[Node, str] = {}
        self.weights: dict[str, Tensor] = {}
        self.nested_weights: set[str] = set()
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.domains: set[str] = set()
        self.alias_count = 0

    def main_graph(self, graph: Graph, proto: onnx.GraphProto) -> None:
        for value, info in zip(graph.outputs, graph.shell.output, strict=True):
            if value.tensor is not None and value.node not in self.constants:
                self.constants[value.node], self.weights[info.name] = info.name, value.tensor
        self._with_interface(graph, [], proto)

    def _foreign_graph(self, graph: Graph, captured: list[str], proto: onnx.GraphProto) -> None:
        """It holds its own constants: its operator may be unable to hand any more in."""
        outer, self.constants = self.constants, {}
        self._with_interface(graph, captured, proto)
        proto.initializer.extend(onnx.TensorProto(name=name) for name in self.constants.values())
        self.nested_weights.update(self.constants.values())
        self.constants = outer

    def _with_interface(self, graph: Graph, captured: list[str], proto: onnx.GraphProto) -> None:
        """Its inputs and outputs are declared just as they were."""
        proto.CopyFrom(graph.shell)
        given = [*(info.name for info in proto.input), *captured]
        names = dict(zip((*graph.inputs, *graph.captures), given, strict=True))
        wanted = [info.name for info in proto.output]
        for value, name in zip(graph.outputs, wanted, strict=True):
            if value.tensor is None:
                names.setdefault(value, name)
        self._nodes(graph, names, proto)
        for name, value in dict(zip(wanted, graph.outputs, strict=True)).items():
            if self._name(value, names) != name:
                self._copy(value, names, name, proto)
        kept = set(names.values())
        annotations = [a for a in proto.quantization_annotation if a.tensor_name in kept]
        proto.ClearField("quantization_annotation")
        proto.quantization_annotation.extend(annotations)

    def _nested_graph(self, graph: Graph, captured: list[str], proto: onnx.GraphProto) -> None:
        proto.CopyFrom(graph.shell)
        names = dict(zip(graph.captures, captured, strict=True))
        for value, info in zip(graph.inputs, proto.input, strict=True):
            names[value] = info.name = self.value_names.claim(info.name)
        self._nodes(graph, names, proto)
        returned: set[Value] = set()
        for value, info in zip(graph.outputs, proto.output, strict=True):
            name = self._name(value, names)
            # Each output needs a node of its own, but Identity once took nothing but tensors.
            passes_through = value in graph.inputs and not info.type.HasField("tensor_type")
            if value in returned or (value.node.is_leaf and not passes_through):
                name = self.value_names.claim(info.name)
                self._copy(value, names, name, proto)
            info.name = name
            # A Scan must know its outputs' ranks, which onnxruntime may no longer work out.
            if value.shape is not None and not info.type.tensor_type.HasField("shape"):
                info.type.CopyFrom(_value_info(name, value.type).type)
            returned.add(value)

    def _copy(
        self, value: Value, names: dict[Value, str], name: str, into: onnx.GraphProto
    ) -> None:
        source = self._name(value, names)
        if not value.type.is_sequence or self.model.opsets.get("", 1) >= _IDENTITY_ON_SEQUENCES:
            into.node.append(helper.make_node("Identity", [source], [name]))
            return
        filler = self._name(constant(np.zeros(0, value.dtype.numpy)), names)
        longer = self.value_names.claim(name)
        into.node.append(helper.make_node("SequenceInsert", [source, filler], [longer]))
        into.node.append(helper.make_node("SequenceErase", [longer], [name]))

    def _name(self, value: Value, names: dict[Value, str]) -> str:
        if value in names or value is ABSENT:
            return names.get(value, "")
        assert value.tensor is not None, f"{value.node} is used outside its graph"
        if value.node not in self.constants:
            self.constants[value.node] = name = self.value_names.claim(value.name or "const")
            self.weights[name] = value.tensor
        return self.constants[value.node]

    def _nodes(self, graph: Graph, names: dict[Value, str], into: onnx.GraphProto) -> None:
        aliases: dict[Value, str] = {}
        for node in graph.nodes:
            if node.kind in NOTES:
                steps = spelled_out(node)
                if node.out in names:
                    names[steps[-1].out] = names[node.out]
                for step in steps:
                    self._node(step, graph, names, aliases, into)
                names[node.out] = names[steps[-1].out]
            elif not node.is_leaf:
                self._node(node, graph, names, aliases, into)

    def _node(
        self,
        node: Node,
        graph: Graph,
        names: dict[Value, str],
        aliases: dict[Value, str],
        into: onnx.GraphProto,
    ) -> None:
        """`aliases` are the copies of inputs and outputs that have dim names of their own."""
        for value in node.outputs:
            if value not in names and value.slot not in node.omitted:
                names[value] = self.value_names.claim(value.name or node.op.name.lower())
        captured = self._captured(node, names, into) if node.bodies else []
        exposed = [v for v in node.inputs if names.get(v) in self.interface and v not in aliases]
        if isinstance(node, Call) and not self.dim_names.admit(node, exposed):
            for value in dict.fromkeys(exposed):
                aliases[value] = self.value_names.claim(names[value])
                self._copy(value, names, aliases[value], into)
                self._declare(value, aliases[value], into)
                self.alias_count += 1
        proto = into.node.add(
            input=[aliases.get(value) or self._name(value, names) for value in node.inputs],
            output=[names.get(value, "") for value in node.outputs],
        )
        self._describe(node, proto)
        for name, body in typed_bodies(node).items():
            attribute = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
            write = self._nested_graph if is_understood(node) else self._foreign_graph
            write(body, captured, attribute.g)
        for slot, type in node.declared.items():
            if Value(node, slot) not in graph.output_set:
                into.value_info.add(name=names[Value(node, slot)], type=type)
        if isinstance(node, Call) and node.op.name not in self.functions:
            self.functions[node.op.name] = self._function(node)
        needs_dim_names = bool(exposed) or broadcasts_dims(node)
        for value in node.outputs:
            if value in graph.output_set or value not in names or value.slot in node.declared:
                continue
            if isinstance(node, Call) or (needs_dim_names and self.dim_names.of(value)):
                self._declare(value, names[value], into)

    def _declare(self, value: Value, name: str, into: onnx.GraphProto) -> None:
        into.value_info.append(_value_info(name, value.type, self.dim_names.of(value)))

    def _captured(self, node: Node, names: dict[Value, str], into: onnx.GraphProto) -> list[str]:
        """The names by which its graphs read outer values. One that they hide is copied."""
        hidden = set[str]().union(*map(_interface, _foreign_bodies(node)))
        captured = []
        for value in node.captured:
            if (name := self._name(value, names)) in hidden:
                name = self.value_names.claim(name)
                self._copy(value, names, name, into)
            captured.append(name)
        return captured

    def _describe(self, node: Node, proto: onnx.NodeProto) -> None:
        if node.origin.name:
            proto.name = self.node_names.claim(node.origin.name)
        if node.origin.doc:
            proto.doc_string = node.origin.doc
        for key, text in node.origin.metadata:
            proto.metadata_props.add(key=key, value=text)
        if node.kind == "TensorList":
            proto.op_type = "SequenceConstruct" if node.operands else "SequenceEmpty"
            if not node.operands:
                proto.attribute.append(helper.make_attribute("dtype", node.out.dtype.code))
            return
        proto.op_type = node.op.name
        if domain := self.model.call_domain if isinstance(node, Call) else node.op.domain:
            proto.domain = domain
            self.domains.add(domain)
        proto.attribute.extend(to_attribute(*item) for item in node.attributes.items())

    def _function(self, call: Call) -> onnx.FunctionProto:
        body, inner = onnx.GraphProto(), _Context(self.model, None, ())
        inner._nested_graph(call.function, [], body)
        constants = [
            helper.make_node("Constant", [], [name], value=tensor.to_proto())
            for name, tensor in inner.weights.items()
        ]
        self.domains |= inner.domains
        self.functions |= {k: f for k, f in inner.functions.items() if k not in self.functions}
        return helper.make_function(
            self.model.call_domain,
            call.op.name,
            [info.name for info in body.input],
            [info.name for info in body.output],
            [*constants, *body.node],
            [
                helper.make_opsetid(d, self.model.opsets.get(d, 1))
                for d in sorted({"", *inner.domains})
            ],
            attributes=list(call.attributes),
        )


def _value_info(name: str, type: Type, dims: dict[Expr, str] | None = None) -> onnx.ValueInfoProto:
    if type.dtype is dtypes.UNKNOWN:
        return onnx.ValueInfoProto(name=name)
    return helper.make_value_info(name, type_proto(type, dims or {}))


def graph_of(inputs: Iterable[Value], outputs: Iterable[Value], name: str = "graph") -> Graph:
    """A graph with a plain interface: inputs x0, x1, ... and outputs y0, y1, ..."""
    inputs, outputs = tuple(inputs), tuple(outputs)
    shell = onnx.GraphProto(
        name=name,
        input=[_value_info(f"x{i}", value.type) for i, value in enumerate(inputs)],
        output=[_value_info(f"y{i}", value.type) for i, value in enumerate(outputs)],
    )
    return Graph(inputs, outputs, shell)
