"""Made-up inputs, and their budget."""

import numpy as np
import pytest

from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.verify.inputs.feeds import made_up
from graphopt.verify.inputs.guessing import Guesser
from graphopt.verify.running.worker import Allowance
from tests.helpers import parse, run
from tests.verify.test_optimize import verdict

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 far = {1000}, float unit = {1},
    float low = {-1e9}, float high = {1e4}, float[3] table = {1, 2, 3}>"""


def first_guess(inputs, body, domains=""):
    """It must be one that the model runs on."""
    model = parse(f"({inputs}) => (float[] y) {CONSTANTS} {{ {body} }}", domains=domains)
    feeds = next(made_up(import_model(Source(model))))
    assert np.isfinite(run(model, feeds)[0]).all()
    return feeds


@pytest.mark.parametrize(
    ("type", "body"),
    [
        ("bool", "y = Where(m, x, low)"),
        ("int64", "b = Cast<to = 9>(m) y = Where(b, x, low)"),
        ("int32", "f = Cast<to = 1>(m) s = Sub(unit, f) b = Mul(s, low) y = Add(x, b)"),
        ("float", "s = Sub(m, unit) b = Mul(s, high) y = Add(x, b)"),
        (
            "uint8",
            """c = Equal(one, one) y = If(c) <else_branch = e () => (float[] p) { p = Neg(x) },
            then_branch = t () => (float[] q) { b = Cast<to = 9>(m) q = Where(b, x, low) }>""",
        ),
    ],
)
def test_a_mask_is_ones_and_then_padding(type, body):
    for row in first_guess(f"float[B,S] x, {type}[B,S] m", body)["m"].tolist():
        assert (set(row), row) == ({0, 1}, sorted(row, reverse=True))


def test_a_bias_of_scores_masks_some():
    feeds = first_guess("float[B,S] x, float[B,S] m", "t = Tanh(x) a = Add(t, m) y = Softmax(a)")
    assert (feeds["m"][:, -1] <= -1e4).all() and (feeds["m"][:, 0] > -9).all()


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ("y = Gather(table, i)", range(3)),
        ("j = Sub(i, far) y = Gather(table, j)", range(1000, 1003)),
        ("j = Transpose(i) k = Cast<to = 6>(j) l = Add(i, one) y = Gather(table, l)", range(-1, 2)),
        ("y = GatherElements<axis = 1>(x, i)", range(5)),
    ],
)
def test_indices_cover_their_range(body, values):
    assert set(first_guess("float[B,5] x, int64[B,40] i", body)["i"].flat) == set(values)


def test_ids_include_the_padding_id_that_they_are_compared_with():
    body = "p = Equal(i, far) e = Gather(x, i) y = Where(p, low, e)"
    ids = first_guess("float[30000] x, int64[B,S] i", body)["i"]
    assert (ids[:, -1] == 1000).all() and ids.max() > 1000


def test_lengths_fit_the_rows_that_they_count():
    body = """s = Shape(x) t = Gather(s, one) r = Range(zero, t, one) b = Less(r, n)
        y = Where(b, x, low)"""
    feeds = first_guess("float[B,S] x, int64[B,1] n", body)
    assert 0 < feeds["n"].min() < feeds["n"].max() == feeds["x"].shape[1]


def test_what_goes_under_a_root_or_divides_is_positive():
    body = "r = Sqrt(x) q = Div(far, i) f = Cast<to = 1>(q) y = Add(r, f)"
    assert all((a > 0).all() for a in first_guess("float[999] x, int64[999] i", body).values())


def test_strings_are_those_that_the_model_looks_up():
    body = 'y = ai.onnx.ml.LabelEncoder<keys_strings = ["é", "b"], values_floats = [1.0, 2.0]>(s)'
    assert {"é", "b"} < set(first_guess("string[99] s", body, ', "ai.onnx.ml": 2')["s"])


@pytest.mark.parametrize("names", ["P S T", "? ? ?", "n n n"])
def test_a_masks_length_is_the_sum_of_the_caches_and_the_inputs(names):
    past, new, total = names.split()
    inputs = f"float[1,{total}] m, float[1,{past}] a, float[1,{past}] b, float[1,{new}] x"
    feeds = first_guess(inputs, "c = Concat<axis = 1>(a, x, b) y = Mul(c, m)")
    assert min(array.size for array in feeds.values()) > 1


def test_an_outputs_dim_name_ties_a_mask_to_a_cache():
    model = parse("""(float[B,T] m, float[B,P] past, float[B,S] x) => (float[B,T] y, float[B,T] z) {
        y = Concat<axis = 1>(past, x) z = Neg(m) }""")
    feeds = next(made_up(import_model(Source(model))))
    assert feeds["m"].shape[1] == feeds["past"].shape[1] + feeds["x"].shape[1]


def test_grouped_attention_gets_the_lengths_of_its_cache():
    inputs = "float[1,S,48] q, float[1,1,P,16] k, float[1,1,P,16] v, int32[1] last, int32 total"
    body = """y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
        q, , , k, v, last, total)"""
    feeds = first_guess(inputs, body, ', "com.microsoft": 1')
    assert feeds["last"] + 1 == feeds["total"] == feeds["q"].shape[1] + feeds["k"].shape[2]


@pytest.mark.parametrize(
    ("body", "numbers"),
    [
        ("k = Constant<value = float {%s}>() y = Min(x, k)", (6, 7)),
        ("k = Constant<value = int64 {%s}>() y = Trilu(x, k)", (-20, -21)),
    ],
    ids=["wide values", "a long input"],
)
def test_further_cases_reach_what_the_first_does_not(compare, body, numbers):
    text = f"(float[N,M] x, float[1,64] z) => (float[] y) {{ {body} }}"
    if numbers == (6, 7):
        text = text.replace("N,M", "N,64")
    compare(text % numbers[0], text % numbers[1], 1)


ENDLESS = """(float[4] x) => (float[4] y) <bool go = {1}> { y = Loop("", go, x) <
    body = b (int64 i, bool c, float[4] v) => (bool c, float[4] w) { w = Tanh(v) }> }"""
SWELLING = (
    """(float[4] x) => (float[] y) <int64[1] n = {100000000}> { t = Tile(x, n) y = Sin(t) }"""
)


@pytest.mark.parametrize(
    ("text", "budget"), [(ENDLESS, Allowance(0.5)), (SWELLING, Allowance(60, 2**26))]
)
def test_guessing_stops_at_its_budget(monkeypatch, text, budget):
    monkeypatch.setattr(Guesser, "budget", budget)
    found = verdict(text)
    assert (found["status"], "past their budget" in found["detail"]) == ("inconclusive", True)
