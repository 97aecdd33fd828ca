import numpy as np
import pytest
from onnx import numpy_helper

import graphopt
from tests.helpers import assert_same, draw, operators, parse, run


def merged(nodes, outputs, **options):
    results = ", ".join(f"float[B,N,?] {name}" for name in outputs.split())
    model = parse(f"(float[B,N,8] x, float[B,N,8] other) => ({results}) {{ {nodes} }}")
    shapes = {"u": (8, 4), "v": (8, 6), "w": (8, 4), "bias": (6,), "row": (1, 1, 4)}
    for seed, (name, shape) in enumerate(shapes.items()):
        array = np.random.default_rng(seed).standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    result = graphopt.optimize(model, fuse="never", verify=False, **options).model
    for feeds in (draw(model), draw(model, B=0)):
        assert_same(run(result, feeds), run(model, feeds))
    return operators(result)


THREE = "a = MatMul(x, u) p = MatMul(x, v) b = Add(bias, p) q = MatMul(x, w) c = Add(q, row)"


def test_siblings_of_any_width_become_one_product_with_one_bias():
    assert merged(THREE, "a b c") == {"MatMul": 1, "Add": 2, "Split": 1}


def test_a_product_that_is_read_without_its_bias_keeps_both():
    assert merged(THREE, "a p b") == {"MatMul": 1, "Add": 1, "Split": 1}


def test_an_input_of_unknown_type():
    model = parse(
        """(float[8] x) => (float[2,1] a, float[2,1] b)
        <int64[2] to = {2, 4}, float[4,1] u = {1, 2, 3, 4}, float[4,1] v = {5, 6, 7, 8}> {
        f = custom.Op(x) r = Reshape(f, to) a = MatMul(r, u) b = MatMul(r, v) }""",
        domains=', "custom": 1',
    )
    assert operators(graphopt.optimize(model, verify=False).model)["MatMul"] == 1


def test_the_onnx_target_has_no_kernel_to_read_the_split():
    assert merged(THREE, "a b c", target="onnx")["MatMul"] == 3


@pytest.mark.parametrize(
    "nodes",
    [
        "a = MatMul(x, u) b = MatMul(other, v) t = Transpose(u) c = MatMul(a, t)",
        "a = MatMul(x, u) b = MatMul(x, v) c = MatMul(other, u)",
    ],
    ids=["other inputs", "a shared weight"],
)
def test_what_stays_apart(nodes):
    assert merged(nodes, "a b c")["MatMul"] == 3
