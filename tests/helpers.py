"""Models from text, and ways to run them."""

from collections import Counter

import numpy as np
import onnx
import onnx.parser

import graphopt
from graphopt.io.runtime import Session
from graphopt.ir import dtypes

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


def parse(text, opset=18, ir=10, domains=""):
    """`text` is a graph in ONNX's own syntax, without its name."""
    header = f'<ir_version: {ir}, opset_import: ["": {opset}{domains}]>'
    return onnx.parser.parse_model(f"{header} g {text}")


def operators(model):
    def walk(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from walk(attribute.g)

    return Counter(walk(model.graph))


def draw(model, seed=0, **sizes):
    """Random feeds. Named dims take `sizes`; an input's name takes its whole shape."""
    random, feeds = np.random.default_rng(seed), {}
    weights = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        if info.name in weights:
            continue
        type = info.type.tensor_type
        shape = sizes.get(info.name)
        if shape is None:
            shape = [
                d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param, 3)
                for d in type.shape.dim
            ]
        dtype = dtypes.from_code(type.elem_type)
        if dtype.is_float:
            values = random.standard_normal(shape) + 0.25
        else:
            values = random.integers(max(dtype.limits[0], -9), min(dtype.limits[1], 9) + 1, shape)
        feeds[info.name] = np.asarray(values, dtype.numpy)
    return feeds


def run(model, feeds, library=None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return Session(source, library).run(feeds)


def assert_same(got, want, tolerance=None):
    assert len(got) == len(want)
    for a, b in zip(got, want, strict=True):
        if isinstance(b, list):
            assert_same(a, b, tolerance)
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.name not in TOLERANCES or tolerance == 0:
            np.testing.assert_array_equal(a, b)
            if b.dtype.kind == "f":
                np.testing.assert_array_equal(np.signbit(a)[b == b], np.signbit(b)[b == b])
        else:
            t = tolerance or TOLERANCES[b.dtype.name]
            np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=t, atol=t)


def simplify(model, *feeds, tolerance=None, **options):
    """The simplified model, after checking it against the original on each of the feeds."""
    result = graphopt.optimize(model, target="onnx", verify=False, **options).model
    onnx.checker.check_model(result, full_check=True)
    for each in feeds or [
        draw(model),
        draw(model, 1, N=1, M=5, B=2),
        draw(model, 2, N=4, M=1, B=1),
    ]:
        assert_same(run(result, each), run(model, each), tolerance)
    return result
