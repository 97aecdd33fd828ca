"""Pooling, folding, CSE and dead code."""

import numpy as np
import pytest
from onnx import numpy_helper

import graphopt
from graphopt.passes import context
from tests.helpers import draw, operators, parse, simplify
from tests.passes.cases import check, table


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_constants_pool_across_nodes_initializers_and_nested_graphs():
    model = parse("""(float[2] x, bool f) => (float[2] y) <float[2] a = {nan, 2}> {
        b = Constant<value = float[2] {nan, 2}>()  s = Add(x, a)  t = Mul(s, b)
        y = If(f) <then_branch = p () => (float[2] u) <float[2] c = {nan, 2}> { u = Sub(t, c) },
                   else_branch = q () => (float[2] v) { d = Constant<value = float[2] {nan, 2}>()
                   v = Div(t, d) }> }""")
    result = simplify(model)
    assert len(result.graph.initializer) == 1
    assert not any(branch.g.initializer for branch in result.graph.node[-1].attribute)
    assert "Constant" not in operators(result)


def test_constants_that_only_look_alike_stay_apart():
    late = np.zeros(4096, np.float32)
    late[-1] = 1
    weights = {
        "plus": np.float32(0.0),
        "minus": np.float32(-0.0),
        "row": np.float32([[2, 3]]),
        "column": np.float32([[2], [3]]),
        "zeros": np.zeros(4096, np.float32),
        "late": late,
    }
    nodes = " ".join(f"y_{name} = Div(x, {name})" for name in weights)
    outputs = ", ".join(
        f"float[{','.join('?' * w.ndim)}] y_{n}".replace("[]", "") for n, w in weights.items()
    )
    model = with_weights(f"(float x) => ({outputs}) {{ {nodes} }}", **weights)
    assert len(simplify(model, tolerance=0).graph.initializer) == len(weights)


@table(
    {
        "arithmetic on constants": (
            """(float[2] x) => (float[2] y) <float[2] k = {0.5, 2.5}> { r = Round(k) e = Exp(r)
            y = Add(x, e) }""",
            "Add",
        ),
        "integer division truncates and Mod follows its flag": (
            """() => (int32[2] q, int32[2] m, int32[2] f) <int32[2] a = {-7, 7},
            int32[2] b = {2, -2}> {
            q = Div(a, b) m = Mod(a, b) f = Mod<fmod = 1>(a, b) }""",
            "",
        ),
        "Softmax before opset 13 spans the later axes": (
            "() => (float[1,2,2] y) <float[1,2,2] k = {1, 2, 3, 4}> { y = Softmax(k) }",
            "",
            11,
        ),
        "a large fill is not written out": (
            """(float[512] x) => (float[?,?] y) <int64[2] s = {512, 512}> {
            f = ConstantOfShape<value = float[1] {2}>(s) t = Trilu(f) y = Add(t, x) }""",
            "ConstantOfShape Trilu Add",
        ),
        "nor is a large Tile or Expand": (
            """() => (float[?] a, float[?,?] b) <float[2] k = {1, 2}, int64[1] n = {50000},
            int64[2] s = {50000, 2}> {
            a = Tile(k, n) b = Expand(k, s) }""",
            "Tile Expand",
        ),
        "a quantised weight stays quantised": (
            """(float[N,2] x) => (float[N,1] y) <int8[2,1] q = {-128, 5}, float s = {0.1}> {
            w = DequantizeLinear(q, s) y = MatMul(x, w) }""",
            "DequantizeLinear MatMul",
        ),
        "repeats are computed once": (
            """(float[N] x) => (float[N] y) { a = Tanh(x) b = Tanh(x) c = Exp(a) d = Exp(b)
            y = Mul(c, d) }""",
            "Tanh Exp Mul",
        ),
        "look-alikes are not repeats": (
            """(float[N] x, float[N] z) => (float[N] y) { a = Sub(x, z) b = Sub(z, x) c = Elu(a)
            d = Elu<alpha = 0.5>(a) y = Sum(b, c, d) }""",
            "Sub Sub Elu Elu Sum",
        ),
        "what no output needs goes": (
            "(float[N] x) => (float[N] y) { a = Exp(x) b = Log(a) y, mask = Dropout(x) }",
            "Identity",
        ),
        "so does an unused output of a branch": (
            """(float[N] x, bool f) => (float[N] y) { e = Exp(x) y, unused = If(f) <
            then_branch = p () => (float[N] a, float[N] b) { a = Abs(x) b = Sin(e) },
            else_branch = q () => (float[N] c, float[N] d) { c = Neg(x) d = Cos(e) }> }""",
            "If Abs Neg",
        ),
        "and loop state that nothing reads": (
            """(float[N] x, int64 n) => (float[N] y) { unused, y, helper = Loop(n, "", x, x, x) <
            body = b (int64 i, bool c, float[N] u, float[N] s, float[N] h) => (bool go, float[N] u2,
            float[N] s2, float[N] h2) {
            go = Identity(c) u2 = Sin(u) s2 = Add(s, h) h2 = Tanh(h) }> }""",
            "Loop Identity Add Tanh",
        ),
    }
)
def test_folding_and_cleaning(case):
    check(case)


@pytest.mark.parametrize(
    "random", ["RandomNormalLike(k)", "RandomUniform<shape = [4]>()", "Dropout(k, half, yes)"]
)
def test_random_operators_are_neither_folded_nor_merged(random):
    model = parse(f"""() => (float[4] y) <float[4] k = {{1, 2, 3, 4}}, float half = {{0.5}},
    bool yes = {{1}}> {{
        a = {random}  b = {random}  y = Sub(a, b) }}""")
    result = graphopt.optimize(model, target="onnx")
    assert operators(result.model) == operators(model)
    assert result.stats["verification"]["status"] != "failed"


def test_branches_that_hold_a_random_operator_are_not_merged():
    branch = """If(f) <then_branch = p () => (float[9] r) { r = RandomNormal<shape = [9]>() },
                       else_branch = q () => (float[9] s) { s = RandomNormal<shape = [9]>() }>"""
    model = parse(f"(bool f) => (float[9] y) {{ a = {branch} b = {branch} y = Sub(a, b) }}")
    result = graphopt.optimize(model, verify=False).model
    assert operators(result)["If"] == 2


def test_a_weight_is_transposed_in_place_unless_it_is_tied():
    text = "(float[N,128] x) => (float[?,?] y) {{ t = Transpose(w) h = MatMul(x, t) y = {} }}"
    assert "Transpose" not in operators(
        simplify(with_weights(text.format("Abs(h)"), w=noise(256, 128)))
    )
    tied = simplify(with_weights(text.format("MatMul(h, w)"), w=noise(256, 128)))
    assert len(tied.graph.initializer) == 1


def test_a_weight_cast_from_bytes_is_not_widened():
    model = with_weights(
        "(float[N,64] x) => (float[?,?] y) { w = Cast<to = 1>(q) y = MatMul(x, w) }",
        q=np.arange(128, dtype=np.int8).reshape(64, 2),
    )
    assert "Cast" in operators(simplify(model))


@pytest.mark.parametrize(("difference", "kept"), [(0, 1), (1, 2)])
def test_only_one_of_a_table_and_its_transposed_twin_is_kept(difference, kept):
    table = noise(2048, 128)
    twin = table.T.copy()
    twin[77, 5] += difference
    model = with_weights(
        "(int64[N] i) => (float[?,?] y) { e = Gather(table, i) y = MatMul(e, twin) }",
        table=table,
        twin=twin,
    )
    assert len(simplify(model).graph.initializer) == kept


def test_folded_weights_that_memory_cannot_hold_are_computed_when_written(monkeypatch):
    monkeypatch.setattr(context, "_RESIDENT_BYTES", 0)
    model = with_weights(
        "(float[N,64] x) => (float[?,?] y) { t = Transpose(w) a = Abs(t) y = MatMul(x, a) }",
        w=noise(96, 64),
    )
    assert operators(simplify(model, draw(model))) == {"MatMul": 1}
