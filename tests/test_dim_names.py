"""Input dims that share a name may differ, as the two batches of a two-tower model do."""

import numpy as np
import onnx
import pytest

import graphopt
from tests.helpers import assert_same, draw, operators, parse, run

# The shape of a tower's values, that of a weight, and a layer from `{x}` to `{y}`.
LAYERS = {
    "products": (
        "{},64",
        (64, 64),
        "{y}m = MatMul({x}, {w}) {y}e = Erf({y}m) {y} = Mul({y}e, {y}m)",
    ),
    "lengths": ("2,{},32", (32, 32), "{y}m = MatMul({x}, {w}) {y} = Softmax({y}m)"),
    "images": ("{},16,8,8", (16, 16, 1, 1), "{y}m = Conv({x}, {w}) {y} = Tanh({y}m)"),
    "no kernels": ("{},8", (8,), "{y}m = Mul({x}, {w}) {y} = Hardmax({y}m)"),
}
ENDINGS = {
    "apart": "p = ReduceMax(a2) q = ReduceMax(b2) y = Add(p, q)",
    "broadcast": "p = Mul(a2, b2) y = ReduceMax(p)",
}


def towers(kind, ending, names):
    shape, weight, layer = LAYERS[kind]
    steps = [
        layer.format(x=f"{tower}{i - 1}" if i else tower, y=f"{tower}{i}", w=f"{tower}{i}w")
        for tower in "ab"
        for i in range(3)
    ]
    a, b = (shape.format(name) for name in names)
    ones = ",".join("1" * len(shape.split(",")))
    body = " ".join([*steps, ENDINGS[ending]])
    model = parse(f"(float[{a}] a, float[{b}] b) => (float[{ones}] y) {{ {body} }}")
    random = np.random.default_rng(0)
    for name in (f"{tower}{i}w" for tower in "ab" for i in range(3)):
        values = random.standard_normal(weight, np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", LAYERS)
def test_towers_run_whichever_of_them_is_larger(kind, ending, tmp_path):
    honest = towers(kind, ending, "MN")
    result = graphopt.optimize(towers(kind, ending, "NN"), target="cpu", verify=False)
    written = result.save(tmp_path / "model.onnx")
    for sizes in ({"M": 1, "N": 9}, {"M": 9, "N": 1}):
        feeds = draw(honest, **sizes)
        for library in (None, written.get("library")):
            assert_same(run(written["model"], feeds, library), run(honest, feeds), 1e-4)


def test_inputs_that_one_kernel_combines_need_no_copy():
    model = parse(
        "(float[N] a, float[N] b) => (float[N] y) { p = Exp(a) q = Abs(b) y = Mul(p, q) }"
    )
    assert "Identity" not in operators(graphopt.optimize(model, verify=False).model)


def test_a_new_name_is_none_that_an_input_bears():
    model = parse(
        '(float[N] a, float[N] b, float["graphopt.0"] c) => (float[?] y) '
        "{ p = Hardmax(a) q = Hardmax(b) y = Concat<axis = 0>(p, q, c) }"
    )
    declared = graphopt.optimize(model, verify=False).model.graph.value_info
    names = {info.type.tensor_type.shape.dim[0].dim_param for info in declared}
    assert names == {"graphopt.1", "graphopt.2"}
