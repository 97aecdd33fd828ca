"""One way to run an optimised model on the CPU, in the emulator, or on a GPU."""

import onnx
import onnxruntime as ort
import pytest

from graphopt.io.runtime import CPU, CUDA, Session
from graphopt.io.validity import graphs_of
from graphopt.ir.model import Device
from tests.emulator import emulate

CUDA_DEVICES = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICES = ["cpu", *CUDA_DEVICES]


def kernels_missed(path, provider):
    """The fusions that onnxruntime would inline, or give to another provider."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.register_custom_ops_library(str(path.with_suffix(".so")))
    parts = ort.InferenceSession(path, options, [provider]).get_provider_graph_assignment_info()
    served = {node.op_type for p in parts if p.ep_name == provider for node in p.get_nodes()}
    model = onnx.load(path)
    if provider == CPU:
        called = {node.op_type for graph in graphs_in(model.graph) for node in graph.node}
        own = {f.name for f in model.functions if Device.of(f.name) is not Device.GPU}
        return (own & called) - served
    functions = {function.name: function for function in model.functions}

    def reached(nodes):
        for node in (node for node in nodes if node.op_type in functions):
            is_inlined = Device.of(node.op_type) is Device.CPU
            yield from reached(functions[node.op_type].node) if is_inlined else [node.op_type]

    return set(reached(node for graph in graphs_in(model.graph) for node in graph.node)) - served


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for inner in graphs_of(node):
            yield from graphs_in(inner)


def run_on(device, path, feeds):
    """The outputs for each of the feeds."""
    if device == "emulator":
        return [outputs for outputs, _ in emulate(path, feeds)]
    library = path.with_suffix(".so")
    assert device != "cuda" or not kernels_missed(path, CUDA)
    session = Session(path, library, CUDA if device == "cuda" else CPU)
    return [session.run(each) for each in feeds]
