"""The types that onnxruntime infers. It has the schemas of its own operators, which onnx lacks."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from graphopt.io.lowering import lower
from graphopt.io.runtime import CPU, RuntimeFailure, open_session
from graphopt.io.writing import write_model
from graphopt.ir.model import Model
from graphopt.ir.node import Value


def runtime_types(model: Model, values: Mapping[str, Value]) -> dict[str, onnx.ValueInfoProto]:
    """Empty if onnxruntime cannot load the nodes that lead to these values."""
    import onnxruntime as ort

    outputs = [onnx.ValueInfoProto(name=name) for name in values]
    shell = onnx.GraphProto(name="types", input=model.graph.shell.input, output=outputs)
    graph = replace(model.graph, outputs=tuple(values.values()), shell=shell)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory(prefix="graphopt-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        write_model(lower(replace(model, graph=graph)), path, external=True)
        try:
            found = open_session(path, options, (), (CPU, {})).get_outputs()
        except RuntimeFailure:
            return {}
        # It says [] of a scalar and of an unknown rank alike.
        return {
            o.name: helper.make_value_info(o.name, _parsed(o.type, o.shape or None)) for o in found
        }


def _parsed(text: str, shape: Sequence[int | str | None] | None = None) -> onnx.TypeProto:
    """The text is like `seq(map(int64,tensor(float)))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parsed(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parsed(inner))
    element, _, held = inner.partition(",")
    code = onnx.TensorProto.DataType.Value(element.upper())
    if kind == "map":
        return helper.make_map_type_proto(code, _parsed(held))
    return helper.make_tensor_type_proto(code, shape)
