"""Types that few operators take: a rewrite must leave a model that onnxruntime still loads."""

import pytest

import graphopt
from graphopt.io.runtime import Session
from tests.helpers import assert_same, draw, operators, parse, run

K = """<int64[3] split = {2, 2, -1}, int64[3] raised = {1, 2, 4}, int64 two = {2}, float s = {1},
    int64[1] v0 = {0}, int64[1] v2 = {2}, int64[1] v4 = {4}>"""
CASES = {
    "float8 has a Reshape but no Unsqueeze": """(float8e4m3fn[2,4] x) => (float8e4m3fn[1,2,4] y)
        K { a = Reshape(x, split) y = Reshape(a, raised) }""",
    "nor a Concat": """(float[2] x) => (float8e4m3fn[2,2] y) K { y = Loop(two, "") <
        body = b (int64 i, bool c) => (bool go, float8e4m3fn[2] t) { go = Identity(c)
        t = Cast<to = 17>(x) }> }""",
    "int4 has a Transpose but no Reshape": """(int4[1,4] x) => (float[4,1] y) K {
        t = Transpose(x) y = DequantizeLinear(t, s) }""",
    "nor a Shape": "(int4[N,4] x) => (int64[2] y) K { d = DequantizeLinear(x, s) y = Shape(d) }",
    "nor an Identity for an input": """(int4[2,4] x) => (int4[2,4] y) {
        t = Transpose(x) y = Transpose(t) }""",
    "or for a second output": """(int4[2,4] x) => (int4[4,2] y, int4[4,2] z) {
        y = Transpose(x) z = Transpose(x) }""",
}


def optimised(model):
    return graphopt.optimize(model, target="onnx", verify=False).model


@pytest.mark.parametrize("name", CASES)
def test_the_result_still_loads(name):
    model = parse(CASES[name].replace("K {", K + " {"), 21)
    result = optimised(model)
    for each in (model, result):
        Session(each.SerializeToString())
    assert operators(result).keys() <= operators(model).keys()


def test_a_sequence_of_an_unknown_type_is_not_copied():
    text = """(float[2,2] x) => (seq(float[2,2]) y, seq(float[2,2]) z) {
        t = com.microsoft.Inverse(x)
        y = SequenceConstruct(t) z = SequenceConstruct(t) }"""
    model = parse(text, 13, domains=', "com.microsoft": 1')
    result = optimised(model)
    assert operators(result) == {"Inverse": 1, "SequenceConstruct": 2}
    assert_same(run(result, draw(model)), run(model, draw(model)), 0)


@pytest.mark.parametrize(("type", "left"), [("complex64", {"Slice": 2}), ("float", {"Split": 1})])
def test_slices_of_complex_numbers_are_carried_through(type, left):
    text = f"""({type}[4] x) => ({type}[2] y, {type}[2] z) {K} {{
        y = Slice(x, v0, v2) z = Slice(x, v2, v4) }}"""
    assert operators(optimised(parse(text))) == left
