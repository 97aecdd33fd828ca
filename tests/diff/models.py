"""Models to compare, and edits to make to them."""

import random
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphopt.diff import comparison
from tests.helpers import parse

LAYER = """
    ["{n}/mean"] mean{n} = ReduceMean<axes = [-1]>(x{n})
    ["{n}/centre"] centred{n} = Sub(x{n}, mean{n})
    ["{n}/left"] left{n} = MatMul(centred{n}, u{w})
    ["{n}/right"] right{n} = MatMul(centred{n}, v{w})
    ["{n}/scale"] scaled{n} = Div(left{n}, root2)
    ["{n}/erf"] erf{n} = Erf(scaled{n})
    ["{n}/gate"] gated{n} = Mul(erf{n}, right{n})
    ["{n}/mask"] masked{n} = Add(gated{n}, mask)
    ["{n}/elu"] elu{n} = Elu<alpha = 0.5>(masked{n})
    ["{n}/residual"] x{next} = Add(elu{n}, x{n})
"""


def layers(count=12, width=4, seed=0, tied=False):
    """Identical layers. Tied ones share their weights too, so that nothing tells them apart."""
    body = "".join(LAYER.format(n=n, next=n + 1, w=0 if tied else n) for n in range(count))
    model = parse(
        f"""(float[N,{width}] x0, float[N,1] given) => (float[N,{width}] y)
        <float root2 = {{1.4142135}}> {{ mask = Neg(given) {body} y = Identity(x{count}) }}""",
        opset=17,
    )
    values = np.random.default_rng(seed)
    for name in (f"{letter}{n}" for n in range(1 if tied else count) for letter in "uv"):
        weight = values.standard_normal((width, width), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def copy(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def node(model, name):
    return next(n for graph in graphs(model.graph) for n in graph.node if n.name == name)


def weight(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def set_weight(model, name, array):
    weight(model, name).CopyFrom(numpy_helper.from_array(array, name))


def insert_after(model, name, operator, *operands):
    before = node(model, name)
    result, before.output[0] = before.output[0], f"{before.output[0]}'"
    added = helper.make_node(operator, [before.output[0], *operands], [result], f"{name}/new")
    model.graph.node.append(added)


def delete(model, name, keeping=0):
    gone = node(model, name)
    for reader in model.graph.node:
        reader.input[:] = [gone.input[keeping] if v == gone.output[0] else v for v in reader.input]
    model.graph.node.remove(gone)


def disguised(model, seed=0):
    """Every inner name changed, the nodes shuffled, and some initializers made Constant nodes."""
    model, chance = copy(model), random.Random(seed)
    names = {info.name: info.name for info in (*model.graph.input, *model.graph.output)} | {"": ""}

    def renamed(name):
        return names.setdefault(name, f"{chance.getrandbits(64):x}")

    for graph in reversed(list(graphs(model.graph))):
        for each in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            each.name = renamed(each.name)
        for each in graph.node:
            each.name, each.doc_string = renamed(f"node {each.name}"), "disguised"
            each.input[:], each.output[:] = map(renamed, each.input), map(renamed, each.output)
        for tensor in list(graph.initializer):
            if chance.random() < 0.5 and all(info.name != tensor.name for info in graph.input):
                graph.node.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
                graph.initializer.remove(tensor)
        graph.node.sort(key=lambda _: chance.random())
    return model


def outline(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder) / "model.onnx")
        return comparison.load(Path(folder) / "model.onnx")


def changes(old, new, ignore=()):
    return comparison.compare(outline(old), outline(new), ignore).changes


def told(old, new):
    return sorted((change.summary, change.at) for change in changes(old, new))
