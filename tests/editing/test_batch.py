import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphopt
from graphopt.ir.text import declared
from tests.helpers import assert_same, draw, operators, parse, run

# Each is exported at a batch of {b}. The export at another size is what the result must equal.
EXPORTS = {
    "heads merged with the batch": """(float[{b},5,8] x) => (float[{b},5,8] y)
        <int64[4] apart = {{{b}, 5, 2, 4}}, int64[3] merged = {{{b2}, 5, 4}},
         int64[4] back = {{{b}, 2, 5, 4}}, int64[3] whole = {{{b}, -1, 8}}> {{
        h = Reshape(x, apart) t = Transpose<perm = [0, 2, 1, 3]>(h) q = Reshape(t, merged)
        k = Transpose<perm = [0, 2, 1]>(q) s = MatMul(q, k) p = Softmax(s) o = MatMul(p, q)
        u = Reshape(o, back) v = Transpose<perm = [0, 2, 1, 3]>(u) y = Reshape(v, whole) }}""",
    "the sequence first": """(float[{b},5,8] x) => (float[{b},5,8] y)
        <int64[2] rows = {{{b5}, 8}}, int64[3] steps = {{5, {b}, 8}},
         int64[3] heads = {{5, {b2}, 4}}, int64 first = {{0}}> {{
        t = Transpose<perm = [1, 0, 2]>(x) r = Reshape(t, rows) g = Gemm(r, w) s = Reshape(g, steps)
        h = Reshape(s, heads) c = CumSum(h, first) j = Reshape(c, steps)
        y = Transpose<perm = [1, 0, 2]>(j) }}""",
    "a class token": """(float[{b},5,8] x) => (float[{b},8] y)
        <int64[3] sizes = {{{b}, 1, 8}}, int64[1] axis = {{1}}> {{
        token = Expand(bias, sizes) all = Concat<axis = 1>(token, x) n = Expand(bias, sizes)
        s = Mul(all, n) y = ReduceMean<keepdims = 0>(s, axis) }}""",
    "resizing and flattening": """(float[{b},2,3,3] x) => (float[{b},50] y)
        <int64[4] sizes = {{{b}, 2, 5, 5}}> {{ r = Resize(x, "", "", sizes) y = Flatten(r) }}""",
    "an initial state": """(float[{b},5,8] x) => (float[{b},8] y)
        <int64[3] sizes = {{1, {b}, 8}}, int64[3] square = {{1, 8, 8}}, int64[1] axis = {{0}}> {{
        t = Transpose<perm = [1, 0, 2]>(x) m = Reshape(w, square) state = Expand(bias, sizes)
        all, last = RNN<hidden_size = 8>(t, m, m, "", "", state) y = Squeeze(last, axis) }}""",
    "a length that is free already": """(float[{b},S,8] x) => (float[{b},S,2,4] y)
        <int64[1] batch = {{{b}}}, int64[2] heads = {{2, 4}}> {{
        length = Shape<start = 1, end = 2>(x) sizes = Concat<axis = 0>(batch, length, heads)
        y = Reshape(x, sizes) }}""",
    "a target that was computed": """(float[{b},5,8] x) => (float[{b},40] y)
        <int64[1] rest = {{-1}}> {{ batch = Shape<end = 1>(x) sizes = Concat<axis = 0>(batch, rest)
        ones = ConstantOfShape<value = float[1] {{1}}>(batch) column = Reshape(ones, sizes)
        flat = Reshape(x, sizes) y = Add(flat, column) }}""",
}


def exported(text, batch):
    model = parse(text.format(b=batch, b2=2 * batch, b5=5 * batch))
    for seed, (name, shape) in enumerate({"w": (8, 8), "bias": (8,)}.items()):
        values = np.random.default_rng(seed).standard_normal(shape, "f") / 3
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", EXPORTS)
def test_a_freed_model_equals_one_exported_at_that_size(name, batch):
    result = graphopt.optimize(
        exported(EXPORTS[name], batch), dynamic={"x": {0: "n"}}, target="onnx"
    )
    onnx.checker.check_model(result.model, full_check=True)
    assert result.stats["verification"]["status"] == "passed"
    for info in (*result.model.graph.input, *result.model.graph.output):
        assert declared(info.type).startswith("float32[n, ")
    for size in (1, 7):
        other = exported(EXPORTS[name], size)
        assert_same(run(result.model, draw(other)), run(other, draw(other)))


def test_the_command_frees_every_input_and_leaves_no_shape_arithmetic(cli, save):
    save("""(float[1,6] x, float[1,6] z, float scale) => (float[1,2,3] y) <int64[3] s = {1, 2, 3}> {
        a = Add(x, z) m = Mul(a, scale) y = Reshape(m, s) }""")
    cli("optimize m.onnx --dynamic 0=batch --target onnx")
    result = onnx.load("m.opt.onnx")
    assert [declared(info.type) for info in result.graph.input][:2] == ["float32[batch, 6]"] * 2
    assert operators(result) == {"Add": 1, "Mul": 1, "Reshape": 1}


@pytest.mark.parametrize(
    ("batch", "body", "cause"),
    [
        (1, "t = ReduceMean(a, zero)", "ReduceMean 'culprit' takes the batch's axis away"),
        (1, "t = Gather(a, zero)", "Gather 'culprit' takes the batch's axis away"),
        (1, "t = Softmax<axis = 0>(a)", "Softmax 'culprit' gives other results in a batch of 3"),
        (1, "t = Concat<axis = 0>(a, row)", "Concat 'culprit' gives a size that does not grow"),
        (1, "t = Gemm<transB = 1>(a, a)", "Gemm 'culprit' sets its samples against each other"),
        (1, "t = Add(a, rows)", "Add 'culprit' stretches it to a fixed size of 2"),
        (2, "t = Add(a, rows)", "Add 'culprit' gives other results in a batch of 5"),
        (2, "t = Reshape(a, thirds)", "Reshape 'culprit' splits it"),
    ],
)
def test_the_node_that_prevents_it_is_named(batch, body, cause):
    model = parse(f"""(float[{batch},3] x) => (float[?,?] y) <int64[1] zero = {{0}},
        int64[2] thirds = {{3, 2}}, float[1,3] row = {{1, 2, 3}},
        float[2,3] rows = {{1, 2, 3, 4, 5, 6}}> {{ a = Tanh(x) ["culprit"] {body} y = Exp(t) }}""")
    with pytest.raises(graphopt.InputError, match=cause):
        graphopt.optimize(model, dynamic={"x": {0: "n"}}, target="onnx", verify=False)


def test_an_input_that_keeps_its_batch_is_not_taken_for_a_constant():
    model = parse("(float[2,3] x, float[2,3] z) => (float[2,3] y) { a = Abs(z) y = Add(x, a) }")
    alike = {"x": draw(model)["x"], "z": np.ones((2, 3), "f")}
    with pytest.raises(graphopt.InputError, match="free that one too"):
        graphopt.optimize(model, dynamic={"x": {0: "n"}}, inputs=alike)


def test_a_check_that_shows_nothing_asks_for_inputs():
    model = parse(
        "(float[1,3] x) => (float[1,3] y) <float k = {100}> { s = Sub(x, k) y = Relu(s) }"
    )
    options = {"dynamic": {"x": {0: "n"}}, "target": "onnx"}
    with pytest.raises(graphopt.InputError, match=r"every sample gives the same.*--inputs"):
        graphopt.optimize(model, **options)
    given = {"x": np.arange(200, 212, dtype="f").reshape(4, 3)}
    assert (
        graphopt.optimize(model, inputs=given, **options).stats["verification"]["status"]
        == "passed"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("x=batch", "is not like input:0=batch"),
        ("y:0=batch", "there is no input 'y'"),
        ("x:2=batch", "has no axis 2"),
        ("x:1=batch", "no fixed size"),
        ("x:0=a z:0=b", "under one name"),
        ("0=batch", "x has 1, z has 2"),
    ],
)
def test_bad_requests(cli, save, words, cause):
    save("(float[1,N] x, float[2,N] z) => (float[2,N] y) { y = Add(x, z) }")
    assert cause in cli(f"optimize m.onnx --dynamic {words}", 2).stderr
