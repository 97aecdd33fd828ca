"""`--opset`: onnx's version converter, run without the large weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx
from onnx import helper, version_converter

from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.lowering import lower
from graphopt.io.reading import Source
from graphopt.io.validity import graphs_of
from graphopt.ir.model import Model
from graphopt.ir.node import constant
from graphopt.ir.operators import OLDEST_OPSET

_SMALL_BYTES = 1024  # the converter reads axes and scales, and nothing larger
_CONVERTER_ERRORS = (version_converter.ConvertError, onnx.shape_inference.InferenceError)


def with_opset(model: Model, version: int) -> Model:
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= version <= newest:
        raise InputError(f"--opset is a number from {OLDEST_OPSET} to {newest}, not {version}")
    if (current := model.opsets.get("", version)) == version:
        return model
    lowered = lower(model)
    staying = lowered.nested | model.defaults.keys()
    large = {
        name: tensor
        for name, tensor in lowered.weights.items()
        if tensor.nbytes > _SMALL_BYTES and name not in staying
    }
    proto = lowered.with_initializers(
        tensor.to_proto(name) for name, tensor in lowered.weights.items() if name not in large
    )
    proto.graph.input.extend(
        helper.make_tensor_value_info(name, tensor.dtype.code, tensor.shape)
        for name, tensor in large.items()
    )
    try:
        converted = version_converter.convert_version(proto, version)
    except (*_CONVERTER_ERRORS, RuntimeError) as error:
        cause = str(error).rpartition("` failed: ")[2].strip()
        raise InputError(f"onnx cannot convert opset {current} to {version}: {cause}") from None
    _restore_origins(proto.graph, converted.graph)

    imported = import_model(Source(converted))
    weights = {v: constant(large[v.name], v.name) for v in imported.graph.inputs if v.name in large}
    inputs = tuple(value for value in imported.graph.inputs if value not in weights)
    graph = replace(imported.graph.substitute(weights), inputs=inputs, shell=model.graph.shell)
    shell = onnx.ModelProto()
    shell.CopyFrom(model.shell)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    shell.ir_version = max(shell.ir_version, needed)
    return replace(model, graph=graph, shell=shell, opsets={**model.opsets, "": version})


def _nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in graphs_of(node):
            yield from _nodes_in(inner)


def _restore_origins(before: onnx.GraphProto, after: onnx.GraphProto) -> None:
    """The converter drops the exporter's notes, and the name of a node that it replaces."""
    earlier = {tuple(node.output): node for node in _nodes_in(before)}
    for node in _nodes_in(after):
        if old := earlier.get(tuple(node.output)):
            node.name, node.doc_string = node.name or old.name, old.doc_string
            node.ClearField("metadata_props")
            node.metadata_props.extend(old.metadata_props)
