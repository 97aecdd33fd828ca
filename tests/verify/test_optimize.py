import numpy as np
import pytest

import graphopt
from graphopt.fusion import kernel
from graphopt.fusion.decompose import pointwise
from graphopt.ir import scalar as sc
from graphopt.passes import algebra
from graphopt.passes.rewriter import Rule
from tests.helpers import parse

CHAIN = "(float[N,64] x) => (float[N,64] y) { a = Abs(x) y = Softsign(a) }"


def verdict(text, **options):
    return graphopt.optimize(parse(text), **{"target": "onnx", **options}).stats["verification"]


def test_a_wrong_rule_fails(monkeypatch):
    monkeypatch.setitem(
        algebra.RULES._by_kind, "Abs", [Rule("wrong", lambda node, _: node.operand(0))]
    )
    with pytest.raises(
        graphopt.VerificationError, match=r"without a library, 'y'\[\d+, \d+\] is -"
    ):
        verdict(CHAIN)


def test_a_wrong_kernel_fails_although_the_models_own_inputs_hide_it(monkeypatch):
    monkeypatch.setitem(pointwise._PLAIN, "Softsign", lambda x: x)
    monkeypatch.setattr(kernel, "generator_digest", lambda: "with a wrong Softsign")
    with pytest.raises(graphopt.VerificationError, match="a kernel differs from its nodes"):
        verdict(CHAIN, target="cpu", inputs={"x": np.zeros((1, 64), np.float32)})


def test_a_right_result_passes_and_its_kernels_are_counted():
    found = verdict(CHAIN, target="cpu")
    assert (found["status"], found["kernels_checked"], found["ran_cuda"]) == ("passed", 1, False)


@pytest.mark.parametrize("window", [200, 400])
def test_made_up_inputs_grow_until_a_wide_convolution_fits(window):
    text = f"(float[B,1,T] x, float[2,1,{window}] w) => (float[B,2,?] y) {{ y = Conv(x, w) }}"
    assert verdict(text)["status"] == "passed"


def test_random_operators_are_pinned():
    text = (
        "(float[N,9] x) => (float[N,9] y) { i = Identity(x) r = RandomNormalLike(i) y = Add(r, x) }"
    )
    assert verdict(text)["status"] == "passed"


def test_integer_overflow_on_made_up_inputs_is_no_failure():
    text = (
        "(int64[N,37] x) => (int64[N,1] y) <int64[1] k = {1}> { a = Abs(x) y = ReduceProd(a, k) }"
    )
    assert (
        verdict(text, target="cpu", inputs={"x": np.ones((2, 37), np.int64)})["status"] == "passed"
    )


def test_a_product_that_overflows_on_a_long_row_is_no_failure():
    text = "(float[N,M] x) => (float[N,1] y) <int64[1] k = {1}> { e = Exp(x) y = ReduceProd(e, k) }"
    assert verdict(text, target="cpu")["status"] == "passed"


LOOKUP = """(int64[N] i) => (float[N] y)
    <float[2] table = {3, 4}, int64 k = {250}, int64 b = {1250}> {
    d = Sub(b, i) j = Div(d, k) y = Gather(table, j) }"""


@pytest.mark.parametrize(
    "text",
    [
        LOOKUP,
        "(float[N] x) => (float[N] y) { y = Sub(x, x) }",
        "(int64 n) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> { y = Range(zero, n, one) }",
    ],
    ids=["they crash it", "the output is trivial", "they decide its size"],
)
def test_made_up_inputs_may_be_inconclusive(text):
    found = verdict(text)
    assert found["status"] == "inconclusive"
    assert "--inputs" in found["detail"]


def test_a_size_that_is_only_hard_to_infer_casts_no_doubt():
    text = """(int64[N] ids) => (int64[?] y) <int64[1] zero = {0}> { n = Shape(ids)
        f = Cast<to = 1>(n) r = Sqrt(f) end = Cast<to = 7>(r) y = Slice(ids, zero, end) }"""
    assert verdict(text)["status"] == "passed"


def test_made_up_sizes_suit_a_decoder_with_a_cache():
    text = """(float[batch,new] x, float[batch,total] mask, float[batch,past] cache)
        => (float[?,?] y) { all = Concat<axis = 1>(cache, x) y = Add(all, mask) }"""
    assert verdict(text)["status"] == "passed"


@pytest.mark.parametrize("option", [{"rtol": float("nan")}, {"atol": -1}])
def test_a_tolerance_that_nothing_could_meet_is_refused(option):
    with pytest.raises(graphopt.InputError, match="is a number from 0 up"):
        verdict(CHAIN, **option)


def test_real_inputs_settle_it(tmp_path):
    np.savez(tmp_path / "feeds.npz", i=np.int64([1000, 1500]))
    assert verdict(LOOKUP, inputs=tmp_path / "feeds.npz")["status"] == "passed"


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({}, "lack the input 'i'"),
        ({"i": np.int64([1000]), "k": 1}, "have 'k', but the inputs are: i"),
        ({"i": np.int64([[1000]])}, r"is int64\[1, 1\], not int64"),
        ({"i": np.int64([5])}, "the original model fails on the feeds"),
        (__file__, "not a file of arrays"),
    ],
)
def test_wrong_feeds_are_refused(feeds, cause):
    with pytest.raises(graphopt.InputError, match=cause):
        verdict(LOOKUP, inputs=feeds)


@pytest.mark.parametrize(
    ("shape", "reduction"),
    [
        ("1,1080,1920,3", "y = ReduceMean(a, axes)"),
        ("1,1,2160,3840", "y = GlobalAveragePool(a)"),
    ],
)
def test_float64_acquits_a_kernel_that_sums_better_than_onnxruntime(shape, reduction):
    text = f"""(float[{shape}] x) => (float[?,?,?,?] y)
        <int64[2] axes = {{1, 2}}, float k = {{0.7}}> {{ a = Mul(x, k) {reduction} }}"""
    ones = np.ones(list(map(int, shape.split(","))), np.float32)
    found = verdict(text, target="cpu", fuse="always", inputs={"x": ones})
    assert (found["status"], found["kernels_checked"]) == ("passed", 1)
    assert "float64 sides with the kernels" in found["detail"]


def test_a_nan_from_a_kernel_is_not_put_down_to_a_maximum_that_met_none(wrong_softsign):
    wrong_softsign("NaN", lambda x: sc.call("sqrt", x))
    text = """(float[N,64] x) => (float[?,?] y) <int64[1] k = {1}> {
        s = Softsign(x) y = ReduceMax(s, k) }"""
    with pytest.raises(graphopt.VerificationError, match="is nan"):
        verdict(text, target="cpu", fuse="always")


def test_a_body_that_pairs_up_its_rows_is_checked_at_sizes_that_it_takes():
    text = """(float[N,M,8] x) => (float[?,?,?] y)
        <int64[1] a = {0}, int64[1] b = {1}, int64[1] end = {99999}, int64[1] two = {2}> {
        even = Slice(x, a, end, b, two) odd = Slice(x, b, end, b, two)
        both = Concat<axis = 2>(even, odd) y = Softmax(both) }"""
    found = verdict(text, target="cpu", fuse="always")
    assert (found["status"], found["kernels_checked"]) == ("passed", 1)


@pytest.mark.parametrize("kind", ["Gelu", "Sigmoid", "Softplus"])
def test_a_tail_in_which_onnxruntime_has_few_digits_is_no_failure(kind):
    text = f"(float[N,64] x, float[64] b) => (float[N,64] y) {{ a = Add(x, b) y = {kind}(a) }}"
    tails = np.linspace(-20, -4, 64 * 64).reshape(64, 64)
    options = {"target": "cpu", "fuse": "always", "inputs": {"x": tails, "b": np.zeros(64)}}
    stats = graphopt.optimize(parse(text, opset=20), **options).stats
    assert stats["verification"]["status"] != "failed"
