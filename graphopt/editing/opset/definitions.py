"""The functions by which the standard defines some operators in terms of simpler ones."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir.attributes import to_attribute
from graphopt.ir.graph import Graph
from graphopt.ir.infer.schemas import type_proto
from graphopt.ir.node import Node
from graphopt.ir.operators import schema

_DOMAIN = "definition"


def definition(node: Node) -> Graph | None:
    """A graph from the operands that the node has to the outputs that it is asked for."""
    found: Any = schema(node.op.name, "", node.op.version)  # onnx's stubs lack its functions
    plain, dependent = (
        found.function_opset_versions,
        found.context_dependent_function_opset_versions,
    )
    versions = [version for version in (*plain, *dependent) if version <= node.op.version]
    if node.bodies or not versions:
        return None
    inputs = [f"x{i}" * value.present for i, value in enumerate(node.operands)]
    outputs = [f"y{i}" * (i not in node.omitted) for i in range(node.output_count)]
    call = helper.make_node(node.op.name, inputs, outputs)
    defaults = {k: a.default_value for k, a in found.attributes.items() if a.default_value.type}
    call.attribute.extend(to_attribute(*item) for item in {**defaults, **node.attributes}.items())
    if (version := max(versions)) in plain:
        encoded = found.get_function_with_opset_version(version)
    else:
        types = [type_proto(value.type, {}).SerializeToString() for value in node.operands]
        encoded = found.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    function = onnx.FunctionProto.FromString(encoded)
    if not function.node:
        return None
    function.output[:] = [
        asked and own for own, asked in zip(function.output, outputs, strict=False)
    ]
    function.domain = call.domain = _DOMAIN
    given, asked = ([onnx.ValueInfoProto(name=n) for n in side if n] for side in (inputs, outputs))
    graph = helper.make_graph([call], node.op.name, given, asked)
    model = helper.make_model(graph, functions=[function], opset_imports=function.opset_import)
    return import_model(Source(model)).graph
