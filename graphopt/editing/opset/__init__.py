"""`--opset`. onnx's version converter is for the opsets that graphopt does not understand.

Between the others it refuses many ordinary nodes, and changes the results of some.
"""

from __future__ import annotations

from dataclasses import replace

import onnx
from onnx import helper, version_converter

from graphopt.editing.opset.adapters import ADAPTERS
from graphopt.editing.opset.respelling import Inexpressible, Respeller
from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.lowering import lower
from graphopt.io.reading import Source
from graphopt.io.validity import nodes_in
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.ir.node import constant
from graphopt.ir.operators import NEWEST_OPSET, OLDEST_OPSET

_SMALL_BYTES = 1024  # the converter reads axes and scales, and nothing larger
_CONVERTER_ERRORS = (version_converter.ConvertError, onnx.shape_inference.InferenceError)


def with_opset(model: Model, version: int) -> Model:
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= version <= newest:
        raise InputError(f"--opset is a number from {OLDEST_OPSET} to {newest}, not {version}")
    if (current := model.opsets.get("", version)) == version:
        return model
    first, last = (min(max(each, OLDEST_OPSET), NEWEST_OPSET) for each in (current, version))
    model = _by_onnx(model, first)
    respeller = Respeller(model, last, ADAPTERS)
    try:
        model = _in_opset(model, respeller.graph(model.graph), last)
    except Inexpressible as refusal:
        cause = f"{respeller.at} {refusal}"
        raise InputError(f"cannot convert opset {current} to {version}: {cause}") from None
    return _by_onnx(model, version)


def _by_onnx(model: Model, version: int) -> Model:
    """Without reading the large weights."""
    if (current := model.opsets[""]) == version:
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
    return _in_opset(model, graph, version)


def _in_opset(model: Model, graph: Graph, version: int) -> Model:
    shell = onnx.ModelProto()
    shell.CopyFrom(model.shell)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    shell.ir_version = max(shell.ir_version, needed)
    return replace(model, graph=graph, shell=shell, opsets={**model.opsets, "": version})


def _restore_origins(before: onnx.GraphProto, after: onnx.GraphProto) -> None:
    """The converter drops the exporter's notes, and the name of a node that it replaces."""
    earlier = {tuple(node.output): node for node in nodes_in(before.node)}
    for node in nodes_in(after.node):
        if old := earlier.get(tuple(node.output)):
            node.name, node.doc_string = node.name or old.name, old.doc_string
            node.ClearField("metadata_props")
            node.metadata_props.extend(old.metadata_props)
