import re
from contextlib import nullcontext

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
    "a slice of every axis": """(float[{b},5,8] x) => (float[{b},2,4] y)
        <int32[3] from = {{0, 1, 0}}, int32[3] to = {{{b}, 3, 8}}, int32[3] by = {{1, 1, 2}}> {{
        y = Slice(x, from, to, "", by) }}""",
    "two views through one network": """(float[{b},8] x) => (float[{b},8] y)
        <int64[2] halves = {{{b}, {b}}}, int64[1] from = {{{b}}}, int64[1] to = {{{b2}}}> {{
        n = Neg(x) both = Concat<axis = 0>(x, n) m = MatMul(both, w) r = Relu(m)
        first, rest = Split(r, halves) second = Slice(r, from, to)
        y = Sum(first, rest, second) }}""",
    "a squeeze of all ones": """(float[{b},8,1,1] x) => (float[{b},8] y)
        <int64[2] s = {{{b}, 8}}> {{
        q = Squeeze(x) m = MatMul(q, w) a = Add(m, bias) y = Reshape(a, s) }}""",
    "branches": """(float[{b},8] x, bool c) => (float[{b},2,4] y) <int64[3] s = {{{b}, 2, 4}}> {{
        y = If(c) <then_branch = t () => (float[{b},2,4] p) {{ p = Reshape(x, s) }},
        else_branch = e () => (float[{b},2,4] q) {{ n = Neg(x) q = Reshape(n, s) }}> }}""",
    "a loop that starts from zeros": """(float[{b},2,4] x) => (float[{b},8] y)
        <int64[2] s = {{{b}, 8}}, int64 n = {{3}}> {{ zeros = ConstantOfShape(s)
        y = Loop(n, "", zeros) <body = l (int64 i, bool c, float[{b},8] h)
        => (bool go, float[{b},8] next) {{ go = Identity(c) f = Reshape(x, s) a = Add(f, h)
        next = MatMul(a, w) }}> }}""",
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
    for info in (result.model.graph.input[0], *result.model.graph.output):
        assert declared(info.type).startswith("float32[n, ")
    for size in (1, 7):
        other = exported(EXPORTS[name], size)
        assert_same(run(result.model, draw(other)), run(other, draw(other)))


def one_sample(body, opset=18):
    """`x` is [1, 4, 8]. A weight such as `w4x8` has that shape, and `i2x3` is [[0, 1, 2], ...]."""
    model = parse(f"(float[1,4,8] x) => (float[] y) {body}", opset)
    for kind, sizes in sorted(set(re.findall(r"\b([wi])(\d[\dx]*)\b", body))):
        shape = [int(size) for size in sizes.split("x")]
        values = np.random.default_rng(0).standard_normal(shape, "f") / 2
        values = values if kind == "w" else np.indices(shape)[-1]
        model.graph.initializer.append(numpy_helper.from_array(values, kind + sizes))
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


ROWS = "<int64[2] rows = {4, 8}, int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}>"
HEADS = "<int64[3] heads = {2, 4, 4}, int64[3] whole = {1, 4, 8}, int64[1] one = {1}>"
PLACES = "<int64[1,2,2] places = {0, 1, 0, 3}, int64[1] last = {-1}>"
# Each has its batch of 1 built in, in a way that an export at another size would not have.
SINGLE = {
    "a bias for each head": HEADS
    + "{ h = Reshape(x, heads) a = Add(h, w2x4x4) m = MatMul(a, w2x4x4) y = Reshape(m, whole) }",
    "one mask for all heads": HEADS
    + """{ h = Reshape(x, heads) m = ReduceMean(x, one) n = ReduceMax<keepdims = 1>(h, one)
    t = Transpose<perm = [0, 2, 1]>(m) k = ReduceSum(t, one) a = Add(h, k) e = Expand(k, heads)
    s = Sum(a, e, n) y = Reshape(s, whole) }""",
    "a token for each head": HEADS
    + "{ h = Reshape(x, heads) c = Concat<axis = 1>(w2x1x4, h) y = ReduceSum(c, one) }",
    "a bias for each row": ROWS + "{ r = Reshape(x, rows) y = Gemm(r, w8x3, w4x3) }",
    "lengths": """<int32[1] n = {3}, int64[1] k = {3}, int64[2] flat = {1, 2}> {
    t = Transpose<perm = [1, 0, 2]>(x) r = ReverseSequence(t, k)
    all, h = GRU<hidden_size = 2>(r, w1x6x8, w1x6x2, "", n, w1x1x2) y = Reshape(h, flat) }""",
    "fixed positions": """{ g = GatherElements<axis = 2>(x, i1x4x3)
    y = ScatterElements<axis = 2>(w1x4x8, i1x4x3, g) }""",
    "a fixed grid": "<int64[1] one = {1}> { u = Unsqueeze(x, one) y = GridSample(u, w1x3x3x2) }",
    "rows that are picked": PLACES + "{ y = GatherND(x, places) }",
    "rows that are set": PLACES + "{ y = ScatterND(x, places, w1x2x8) }",
    "rows of a constant that are set": PLACES
    + "{ g = GatherND(x, places) y = ScatterND(w1x4x8, places, g) }",
    "a list of places": """<int64[2,3] places = {0, 1, 2, 0, 3, 4}> {
    y = ScatterND(x, places, w2) }""",
    "the best row": ROWS
    + """{ s = MatMul(x, w8) best = ArgMax<axis = 1, keepdims = 0>(s) r = Reshape(x, rows)
    y = Gather(r, best) }""",
    "all flattened": "{ f = Flatten<axis = 0>(x) y = MatMul(f, w32x3) }",
    "a repeated batch": """<int64[3] twice = {2, 1, 1}, int64[3] whole = {1, 8, 8}> {
    t = Tile(x, twice) a = Mul(t, w2x1x8) p, q = Split<num_outputs = 2>(a) y = Sub(p, q) }""",
    "attention on the first sample": ROWS
    + """{ s = Gather(x, first) t = Transpose(s) m = MatMul(s, t) p = Softmax<axis = 0>(m)
    o = Gemm<transA = 1, alpha = 0.5>(p, s, w8) u = Unsqueeze(o, zero) y = Add(u, x) }""",
    "rows that are mixed": ROWS
    + """{ r = Reshape(x, rows) c = CumSum(r, first) m = MatMul(w3x4, c)
    j = Concat<axis = 0>(m, w2x8)
    e = Einsum<equation = "ij,kj->ik">(j, r) y = ReduceMax(e, zero) }""",
    "a vector": """<int64[1] flat = {-1}, int64[1] two = {2}, int64[1] end = {9},
    int64[2] pads = {1, 2}, int64[2] row = {1, -1}> { v = Reshape(x, flat) s = Slice(v, two, end)
    p = Pad(s, pads) t = Tile(p, two) best, at = TopK(t, two) g = Gather(t, at) n = Shape(g)
    c = Expand(w1, n) d = MatMul(g, best) a = Add(d, c) y = Reshape(a, row) }""",
    "a convolution of squeezed rows": ROWS
    + "{ s = Squeeze(x, zero) u = Unsqueeze(s, one) c = Conv(u, w2x1x3) y = ReduceSum(c, zero) }",
    "a branch on the batch's size": ROWS
    + """{ n = Shape<end = 1>(x) c = Equal(n, one) r = If(c) <
    then_branch = t () => (float[4,8] p) { p = Squeeze(x, zero) },
    else_branch = e () => (float[4,8] q) { q = Reshape(x, rows) }> m = MatMul(r, w8x3)
    y = Unsqueeze(m, zero) }""",
}


@pytest.mark.parametrize("name", SINGLE)
def test_each_sample_gets_what_the_original_gives_it(name):
    model, x = one_sample(SINGLE[name]), np.random.default_rng(1).standard_normal((5, 4, 8), "f")
    result = graphopt.optimize(model, dynamic={"x": {0: "n"}}, target="onnx").model
    onnx.checker.check_model(result, full_check=True)
    wanted = [run(model, {"x": sample[None]})[0] for sample in x]
    assert_same(run(result, {"x": x}), [np.concatenate(wanted)])


def test_an_output_that_had_no_axis_for_the_batch_gets_one():
    model = parse("(float[1,3] x) => (float[3] y) { s = Squeeze(x) y = Softmax<axis = 0>(s) }", 11)
    result = graphopt.optimize(model, dynamic={"x": {0: "n"}}, target="onnx").model
    assert declared(result.graph.output[0].type) == "float32[n, 3]"
    x = np.log(np.float32([[1, 1, 2], [3, 1, 1]]))
    assert_same(run(result, {"x": x}), [np.float32([[0.25, 0.25, 0.5], [0.6, 0.2, 0.2]])])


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


def test_a_branch_that_the_inputs_do_not_take_is_checked_too():
    model = parse("""(float[1,3] x, bool c) => (float[1,3] y) { y = If(c) <
        then_branch = t () => (float[1,3] p) { p = Tanh(x) },
        else_branch = e () => (float[1,3] q) { ["culprit"] q = Softmax<axis = 0>(x) }> }""")
    given = {"x": draw(model, x=(3, 3))["x"], "c": np.array(True)}
    with pytest.raises(graphopt.InputError, match="gives other results in a batch of 3"):
        graphopt.optimize(model, dynamic={"x": {0: "n"}}, inputs=given, verify=False)


@pytest.mark.parametrize(("leak", "is_rounding"), [(1e-8, True), (1e-3, False)])
def test_only_a_difference_as_small_as_rounding_is_excused(leak, is_rounding):
    model = parse(f"""(float[1,8] x) => (float[1,8] y)
        <float leak = {{{leak}}}, int64 first = {{0}},
        float[8] gates = {{1, 1, 1, 1, 1e-12, 1e-12, 1e-12, 1e-12}}> {{ g = Mul(x, gates)
        before = CumSum<exclusive = 1>(x, first) l = Mul(before, leak) y = Add(g, l) }}""")
    refusal = pytest.raises(graphopt.InputError, match="CumSum 'before' gives other results")
    with nullcontext() if is_rounding else refusal:
        freed = graphopt.optimize(model, dynamic={"x": {0: "n"}}, target="onnx", verify=False)
        assert declared(freed.model.graph.output[0].type) == "float32[n, 8]"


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
