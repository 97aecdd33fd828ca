import json

import numpy as np
import onnx
import pytest
from onnx.printer import to_text

import graphopt
from graphopt.ir.text import declared
from tests.helpers import assert_same, draw, operators, parse, run

MODEL = """(float[B,S,4] x, float[B,S,1] mask, float[2] w = {1, 2}) => (float[?,?] y, float[2] z)
    <int64[2] flat = {-1, 4}, float[4] gain = {1, 2, 3, 4}> {
    ["act"] a = Tanh(x)  m = Mul(a, mask)  g = Mul(m, gain)  r = Reshape(g, flat)
    ["halves"] left, right = Split<axis = 1, num_outputs = 2>(r)  y = Sub(left, right)
    found = NonZero(y)  count = ReduceSum<keepdims = 0>(found)  c = Cast<to = 1>(count)
    z = Mul(w, c) }"""


def ends(infos):
    return {info.name: declared(info.type) for info in infos}


def test_parts_put_together_give_the_whole():
    model = parse(MODEL)
    feeds = draw(model, B=2, S=5)
    head, tail = (
        graphopt.extract(model, outputs="r").model,
        graphopt.extract(model, "r").model,
    )
    for part in (head, tail):
        onnx.checker.check_model(part, full_check=True)
    assert ends(head.graph.output) == {"r": 'float32["B*S", 4]'}
    assert [*ends(head.graph.input), *ends(tail.graph.input)] == ["x", "mask", "r", "w"]
    assert [each.name for each in tail.graph.initializer] == ["w"]
    assert operators(head) + operators(tail) == operators(model)
    assert_same(run(tail, {"r": run(head, feeds)[0]}), run(model, feeds), 0)


def test_the_command_takes_several_names_and_keeps_an_input_that_is_needed(cli, save):
    save(MODEL)
    said = json.loads(cli("extract m.onnx -o p.onnx --from a gain --to halves found --json").stdout)
    assert said["inputs"] == [
        {"name": "a", "type": "float32[B, S, 4]"},
        {"name": "gain", "type": "float32[4]"},
        {"name": "mask", "type": "float32[B, S, 1]"},
    ]
    assert [each["name"] for each in said["outputs"]] == ["left", "right", "found"]
    assert said["outputs"][2]["type"] == "int64[2, found_1]"
    feeds = {"a": np.ones((1, 1, 4), "f"), "gain": np.float32([5, 6, 7, 8])}
    left, right, _ = run("p.onnx", feeds | {"mask": np.full((1, 1, 1), 2, "f")})
    assert (left.tolist(), right.tolist()) == ([[10, 12]], [[14, 16]])
    assert "3 of 10" in cli("extract m.onnx -o p.onnx --to g").stdout


def test_a_cut_reaches_into_the_graphs_that_read_it():
    model = parse("""(float[N] x, bool f) => (float[N] y) { a = Abs(x)
        y = If(f) <then_branch = t () => (float[N] p) { p = Neg(a) },
                   else_branch = e () => (float[N] q) { q = Exp(a) }> }""")
    part = graphopt.extract(model, "a").model
    assert run(part, {"a": np.float32([-3]), "f": np.array(True)})[0].tolist() == [3]
    with pytest.raises(graphopt.InputError, match="inside an If"):
        graphopt.extract(model, outputs="p")


def test_the_file_says_what_an_unknown_operator_gives():
    text = "(float[N] x) => (float[N] y) {} {{ t = elsewhere.Op(x) y = Neg(t) }}"
    told, untold = (
        parse(text.format(said), domains=', "elsewhere": 1') for said in ("<float[N] t>", "")
    )
    assert "float[N] t" in to_text(graphopt.extract(told, "t").model.graph)
    with pytest.raises(graphopt.InputError, match=r"type of 't'.* cannot be inferred"):
        graphopt.extract(untold, "t")


QUANTISED = "<float s = {0.1}, int8 z = {0}> { q = QuantizeLinear(x, s, z)"


@pytest.mark.parametrize(
    ("body", "type"),
    [
        (f"{QUANTISED} t = com.microsoft.QLinearMul(q, s, z, q, s, z, s, z)", "int8[N, 4]"),
        (
            f"{QUANTISED} g = com.microsoft.QLinearSigmoid(q, s, z, s, z) t = Transpose(g)",
            "int8[4, N]",
        ),
        (
            '{ g = com.microsoft.FusedGemm<transB = 1, activation = "Relu">(x, x) t = Exp(g)',
            "float32[N, N]",
        ),
    ],
)
def test_a_cut_after_onnxruntimes_own_operators(body, type):
    model = parse(
        f"(float[N,4] x) => (float[?,?] y) {body} y = Cast<to = 1>(t) }}",
        domains=', "com.microsoft": 1',
    )
    head, tail = graphopt.extract(model, outputs="t").model, graphopt.extract(model, "t").model
    assert ends(head.graph.output) == ends(tail.graph.input) == {"t": type}
    assert_same(run(tail, {"t": run(head, draw(model))[0]}), run(model, draw(model)), 0)


def test_a_cut_at_a_value_that_is_no_tensor():
    model = parse("(float[N] x) => (float[N] y) { o = Optional(x) y = OptionalGetElement(o) }")
    (info,) = graphopt.extract(model, "o").model.graph.input
    assert info.type.optional_type.elem_type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.parametrize("name", ["idle", "spare"])
def test_a_tensor_that_no_output_needs_can_be_an_end(name):
    model = parse('(float[N] x) => (float[N] y) { y = Abs(x) ["spare"] idle = Neg(y) }')
    part = graphopt.extract(model, outputs=name).model
    assert ends(part.graph.output) == {"idle": "float32[N]"}
    assert run(part, {"x": np.float32([-2, 3])})[0].tolist() == [-2, -3]
    assert len(model.graph.output) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-o p.onnx --to lefft", "no tensor or node 'lefft'; the nearest names are: left"),
        ("-o p.onnx --from r --to a", "no use for 'r'"),
        ("-o p.onnx", "give --from, --to, or both"),
        ("-o m.onnx --to a", "would overwrite the original"),
    ],
)
def test_bad_requests_write_nothing(cli, save, tmp_path, words, cause):
    save(MODEL)
    assert cause in cli(f"extract m.onnx {words}", 2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
