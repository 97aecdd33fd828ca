"""Importing a model that graphopt wrote, with its fusions as calls and not inlined.

The functions that are for one device alone are inlined unless they are asked for. That leaves plain
products and weights.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx

from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.validity import check_text
from graphopt.ir.graph import Graph
from graphopt.ir.model import CALL_DOMAIN, Call, Device, Model
from graphopt.ir.node import Node, Value


def import_with_calls(source: Source, devices: Collection[Device] = (Device.ALL,)) -> Model:
    """An error names the file, since a command may have been given two."""
    try:
        return _imported(source, devices)
    except InputError as error:
        raise InputError(f"{source.path or 'the model'}: {error}") from None


def _imported(source: Source, devices: Collection[Device]) -> Model:
    proto = source.proto
    check_text(*(function.domain for function in proto.functions))
    domain = next((f.domain for f in proto.functions if f.domain.startswith(f"{CALL_DOMAIN}.")), "")
    if not domain:
        return import_model(source)
    kept = (f for f in proto.functions if f.domain == domain and Device.of(f.name) in devices)
    bodies = {function.name: _body(function, proto.ir_version) for function in kept}
    bare = copy.copy(source)  # without their functions, the calls are imported as they stand
    bare.proto = copy.deepcopy(proto)
    bare.proto.ClearField("functions")
    bare.proto.functions.extend(
        f for f in proto.functions if f.domain != domain or f.name not in bodies
    )
    model = import_model(bare)

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.bodies:
            inner = {name: body.transform(visit, False) for name, body in node.bodies.items()}
            return node.with_bodies(inner, node.captured).outputs
        if node.op.domain != domain or (body := bodies.get(node.op.name)) is None:
            return None
        if (len(body.inputs), len(body.outputs)) != (len(node.operands), node.output_count):
            raise InputError(f"the node {node} does not fit the function that it calls")
        typed = body.retyped([value.type for value in node.operands], [])
        if Device.of(node.op.name) is not Device.ALL:  # it may call others
            typed = typed.transform(visit, equivalent=False)
        return Call(node.op.name, typed, node.operands, node.origin).outputs

    graph = model.graph.transform(visit, equivalent=False)
    return replace(model, graph=graph, library_id=domain.removeprefix(f"{CALL_DOMAIN}."))


def _body(function: onnx.FunctionProto, ir_version: int) -> Graph:
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names]
        for names in (function.input, function.output)
    )
    graph = onnx.GraphProto(name=function.name, node=function.node, input=inputs, output=outputs)
    proto = onnx.ModelProto(ir_version=ir_version, opset_import=function.opset_import, graph=graph)
    return import_model(Source(proto)).graph
