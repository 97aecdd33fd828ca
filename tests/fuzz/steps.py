"""Running a graph in onnxruntime one node at a time, so that every tensor can be seen."""

from functools import cache, lru_cache

import onnx
from onnx import helper

from graphopt.io.runtime import RuntimeFailure, Session

MAKES_A_LIST = "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap".split()
MAKES_A_LIST += ["SplitToSequence"]


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


def declared(name, array):
    """The type and the rank, but no sizes."""
    return helper.make_tensor_value_info(name, code_of(array.dtype), [None] * array.ndim)


def model_of(nodes, inputs, outputs, opset, weights=()):
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def bodies(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node):
    """The names that a node reads, and that its graphs read from outside."""
    names = list(filter(None, node.input))
    for body in bodies(node):
        own = {name for inner in body.node for name in inner.output}
        names += [name for inner in body.node for name in reads(inner) if name not in own]
    return names


def needed(nodes, names):
    """The nodes that these names are computed by, and every name that they read."""
    kept, live = [], set(names)
    for node in reversed(nodes):
        if live.intersection(node.output):
            kept.append(node)
            live.update(reads(node))
    return kept[::-1], live


@lru_cache(maxsize=512)
def _session(model):
    return Session(model, threads=1)


def step(node, lists, values, opset):
    """A node's results. `lists` are the nodes that make sequences: they run with their reader."""
    nodes = [*needed(lists, reads(node))[0], node]
    feeds = {name: values[name] for each in nodes for name in reads(each) if name in values}
    inputs = [declared(name, array) for name, array in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    return _session(model_of(nodes, inputs, outputs, opset).SerializeToString()).run(feeds)


def interpret(model, feeds, run=step):
    """Every tensor that the model computes, by name."""
    values = {w.name: onnx.numpy_helper.to_array(w) for w in model.graph.initializer} | feeds
    lists, opset = [], model.opset_import[0].version

    def visit(graph):
        for node in graph.node:
            if node.op_type in MAKES_A_LIST:
                lists.append(node)
                continue
            if node.op_type == "If":
                side = "then_branch" if values[node.input[0]].item() else "else_branch"
                branch = helper.get_node_attr_value(node, side)
                visit(branch)
                results = [values[info.name] for info in branch.output]
            else:
                results = run(node, lists, values, opset)
            values.update(zip(node.output, results, strict=True))

    visit(model.graph)
    return values


@cache
def newest_opset():
    """The newest that both onnx and onnxruntime have."""
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        try:
            step(helper.make_node("Constant", [], ["y"], value_int=0), [], {}, opset)
        except RuntimeFailure:
            continue
        return opset
    raise AssertionError("onnxruntime runs no opset")
