"""`--precision fp16` stays right on inputs that are unlike those it measured."""

import numpy as np
import pytest

import graphopt
from tests.helpers import draw, run
from tests.kernels.weighted import with_weights

LONG = 80_000
CONSTANTS = """<float tiny = {1e-12}, float eps = {1e-10}, float one = {1}, float power = {-0.5},
    int64 second = {1}, int64[1] along = {1}, int64[1] last = {2}>"""


def layers(middle):
    """`middle` computes `h` from `m`, between two products."""
    text = f"""(float[1,N,64] x) => (float[1,?,64] y) {CONSTANTS} {{
        m = MatMul(x, w) {middle} y = MatMul(h, v) }}"""
    return with_weights(text, opset=18, w=(64, 64), v=(64, 64))


def narrowed(model, **options):
    return graphopt.optimize(model, precision="fp16", target="cpu", fuse="never", **options)


def converted(result):
    return result.stats["precision"]["converted"].get("fp16", 0)


def assert_near(result, model, feeds):
    """As on a GPU: a float16 output makes onnxruntime's CPU provider round it."""
    (want,), exposed = run(model, feeds), type(model)()
    exposed.CopyFrom(result.model)
    for node in result.model.graph.node:
        exposed.graph.output.add(name=node.output[0])
    got = run(exposed, feeds)[0]
    assert np.isfinite(want).all()
    assert np.linalg.norm(got - want) < 5e-3 * np.linalg.norm(want)


SQUARES = "q = Mul(m, m) s = ReduceMean(q, last)"
GUARDED = {
    "a maximum": "n = ReduceL2(m, last) d = Max(n, tiny) h = Div(m, d)",
    "a clip": "n = ReduceL1(m, last) c = Clip(n, tiny) z = Shape(m) d = Expand(c, z) h = Div(m, d)",
    "a reciprocal": f"{SQUARES} e = Add(s, tiny) r = Sqrt(e) i = Reciprocal(r) h = Mul(m, i)",
    "a power": f"{SQUARES} e = Add(s, tiny) i = Pow(e, power) h = Mul(i, m)",
    "elementwise": "a = Abs(m) d = Add(a, eps) h = Div(m, d)",
}


@pytest.mark.parametrize("scale", [0, 1e-4])
@pytest.mark.parametrize("name", GUARDED)
def test_a_guarded_divisor_keeps_its_guard_and_its_small_values(name, scale):
    model = layers(GUARDED[name])
    result, x = narrowed(model, max_relative_error=0.05), draw(model, N=4)["x"]
    x[0, 1] *= scale
    assert converted(result) == (1 if name == "elementwise" else 2)
    assert_near(result, model, {"x": x})


def test_a_quotient_that_is_huge_at_its_guard_is_not_narrowed():
    model = layers("n = ReduceL2(m, last) d = Add(n, eps) i = Div(one, d) h = Add(m, i)")
    result, x = narrowed(model), draw(model, N=4)["x"]
    x[0, 1] = 0
    assert_near(result, model, {"x": x})


LENGTH = "z = Shape(m) n = Gather(z, second) count = Cast<to = 1>(n)"
GROWING = {
    "a length": f"{LENGTH} h = Mul(m, count)",
    "a share": f"{LENGTH} r = Sigmoid(m) c = Mul(count, count) h = Div(r, c)",
    "a sum": "r = Abs(m) a = Add(r, one) h = ReduceSum(a, along)",
    "a running sum": "r = Abs(m) a = Add(r, one) h = CumSum(a, second)",
    "a product over the length": "t = Transpose<perm = [0, 2, 1]>(m) p = Abs(t) a = Abs(m) "
    "b = Add(a, one) c = Add(p, one) h = MatMul(c, b)",
    "positions": f"{LENGTH} p = Range(one, count, one) top = ReduceMax(p) h = Add(m, top)",
    "a loop": f"""{LENGTH} mean = ReduceMean(m, along) step = Cos(mean) h = Loop(n, , step) <
        body = b (int64 i, bool go, float[1,1,64] sum) => (bool go, float[1,1,64] next) {{
            next = Add(sum, step) }}>""",
}


@pytest.mark.parametrize("name", GROWING)
def test_what_grows_or_shrinks_with_the_input_stays_float32(name):
    model = layers(GROWING[name])
    result = narrowed(model)
    assert converted(result)
    assert "at other sizes" in result.stats["precision"]["kept"][-1]["reason"]
    assert_near(result, model, draw(model, N=LONG))


@pytest.mark.parametrize(
    "bounding",
    ["h = Tanh(s)", "q = Mul(s, s) e = ReduceMean(q, last) r = Sqrt(e) h = Div(s, r)"],
    ids=["a Tanh", "a norm"],
)
def test_narrowing_resumes_where_the_values_are_bounded_again(bounding):
    result = narrowed(layers(f"s = ReduceSum(m, along) {bounding}"))
    assert not result.stats["precision"]["kept"]


def test_an_integer_input_may_be_a_count_unless_it_is_a_mask():
    model = with_weights(
        """(float[N,64] x, int64[N,1] k) => (float[N,64] y) {
            f = Cast<to = 1>(k) h = Mul(x, f) y = MatMul(h, w) }""",
        w=(64, 64),
    )
    x = draw(model, N=2)["x"]
    assert converted(narrowed(model, inputs={"x": x, "k": [[1], [0]]})) == 1
    counting = narrowed(model, inputs={"x": x, "k": [[7], [20]]})
    assert_near(counting, model, {"x": x, "k": np.int64([[7], [LONG]])})


LOUD = "big = Mul(x, gain) up = MatMul(big, w) out = Tanh(up)"
NESTED = {
    "a branch": f"""y = If(on) <then_branch = t () => (float[N,64] a) {{ a = MatMul(x, w) }},
        else_branch = e () => (float[N,64] out) {{ {LOUD} }}>""",
    "a loop": f"""y = Loop(two, , x) <body = b (int64 i, bool go, float[N,64] old) =>
        (bool go, float[N,64] new) {{ {LOUD} both = Add(old, out) new = Tanh(both) }}>""",
    "a scan": """y = Scan<num_scan_inputs = 1, body = b (float[64] row) => (float[64] out) {
        big = Mul(row, gain) up = MatMul(big, w) out = Tanh(up) }>(x)""",
}


def nested(name, gain):
    text = f"""(float[N,64] x, bool on) => (float[N,64] y) <float gain = {{{gain}}},
        int64 two = {{2}}> {{ {NESTED[name]} }}"""
    return with_weights(text, w=(64, 64))


@pytest.mark.parametrize("name", NESTED)
def test_values_are_measured_in_nested_graphs(name):
    assert not narrowed(nested(name, 0.5)).stats["precision"]["kept"]
    kept = narrowed(nested(name, 3e4), max_relative_error=0.5).stats["precision"]["kept"]
    assert "too near the end of float16" in {each["name"]: each["reason"] for each in kept}["up"]


def test_a_branch_that_the_inputs_do_not_take_is_left_as_it_is():
    model = nested("a branch", 3e4)
    x = draw(model, N=5)["x"]
    result = narrowed(model, inputs={"x": x, "on": True})
    assert "do not reach it" in result.stats["precision"]["kept"][0]["reason"]
    feeds = {"x": x, "on": np.array(False)}
    np.testing.assert_allclose(run(result.model, feeds), run(model, feeds), atol=1e-6)
