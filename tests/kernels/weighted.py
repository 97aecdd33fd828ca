"""Models with random weights, and ways to serve them on the CPU."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

import graphopt
from graphopt.io.runtime import CPU, CPU_ONLY_KEY, Session
from graphopt.ir.dtypes import BFLOAT16
from tests.helpers import parse

STORED = {"float32": np.float32, "float16": np.float16, "bfloat16": BFLOAT16.numpy}


def with_weights(text, stored="float32", opset=18, **shapes):
    model, random = parse(text, opset), np.random.default_rng(1)
    for name, shape in shapes.items():
        values = (random.standard_normal(shape) / max(shape) ** 0.5).astype(STORED[stored])
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model


def saved(model, folder, **options):
    options = {"target": "cpu", "verify": False, **options}
    return graphopt.optimize(model, **options).save(folder / "model.onnx")["model"]


def served(path, threads=0):
    return Session(path, path.with_suffix(".so"), threads=threads)


def final_graph(path, folder, cpu_only=None):
    """What onnxruntime makes of a model: with the library, if it is told about the device."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "final.onnx")
    if cpu_only is not None and path.with_suffix(".so").exists():
        options.add_session_config_entry(CPU_ONLY_KEY, cpu_only)
        options.register_custom_ops_library(str(path.with_suffix(".so")))
    ort.InferenceSession(path, options, [CPU])
    graph = onnx.load(folder / "final.onnx").graph
    weights = (numpy_helper.to_array(each) for each in graph.initializer)
    matrices = sorted(w.tobytes() for w in weights if w.ndim > 1 and w.size > 64)
    return Counter(node.op_type for node in graph.node), matrices
