"""What the tolerance lets through, and what rounding excuses."""

import numpy as np
import pytest

from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.verify.judging.compare import Tolerance, difference
from graphopt.verify.running import variants
from graphopt.verify.running.trials import Runnable, trials
from tests.helpers import draw, parse, run

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.standard_normal((64, 64), np.float32)
SCATTERED = RANDOM.random((64, 64)) < 0.05
COLUMN = np.broadcast_to(np.arange(64) == 9, (64, 64))


def differs(got, want):
    return bool(difference(np.float32(got), np.float32(want), "y", Tolerance(1e-3)))


@pytest.mark.parametrize(
    ("small", "others"),
    [
        (SCATTERED, -1e9),
        (SCATTERED, -np.inf),
        (SCATTERED, NORMAL - 1e4),
        (SCATTERED, (abs(NORMAL) + 1) * 1e3),
        (COLUMN, NORMAL * 100),
        (COLUMN.T, NORMAL * 100),
    ],
    ids=["masked", "infinite", "biased", "large", "a column", "a row"],
)
def test_large_values_hide_no_error_in_small_ones(small, others):
    want = np.where(small, NORMAL, others)
    assert differs(want + 0.01 * small, want)
    assert not differs(want + 1e-5 * small, want)


def test_the_zeros_of_a_mask_are_held_to_account():
    want = np.where(SCATTERED, 0, -1e9)
    assert differs(want + 0.01, want)


def test_an_element_that_happens_to_be_small_has_its_neighbours_rounding():
    want = np.random.default_rng(1).standard_normal((3, 200, 500))
    assert abs(want).min() < 1e-5
    assert not differs(want + 2e-6, want)


@pytest.mark.parametrize(
    "got", [[np.nan, np.inf, np.nan], [1, 3e38, np.nan], [1, np.inf, 0], [1, np.inf]]
)
def test_nan_infinity_and_shape_must_match(got):
    assert differs(got, [1, np.inf, np.nan])
    assert not differs([1.0001, np.inf, np.nan], [1, np.inf, np.nan])


CANCELLING = """(float[N,64] x) => (float[N,64] y) <float k = {%s}> {
    a = %s(x) b = Mul(a, k) c = Div(b, k) y = Sub(c, x) }"""


def test_outputs_that_are_all_rounding_error_prove_nothing(compare):
    found = compare(CANCELLING % (3, "Identity"), CANCELLING % (7, "Identity"), 2)
    assert "sensitive to rounding" in found["detail"]
    compare(CANCELLING % (3, "Identity"), CANCELLING % (7, "Identity"), 1, "--rtol 1e-3")
    compare(CANCELLING % (3, "Identity"), CANCELLING % (3, "Relu"), 1)


def test_a_few_noisy_columns_pass_and_excuse_no_fault_in_the_others(compare):
    text = """(float[N,64] x, float[N,4] z) => (float[N,68] y) <float k = {%s}, float j = {%s}> {
        a = Mul(x, j) b = Mul(z, k) c = Div(b, k) d = Sub(c, z) y = Concat<axis = 1>(a, d) }"""
    assert compare(text % (3, 1), text % (7, 1), 0)["max_error"] > 0
    compare(text % (3, 1), text % (7, 1.01), 1)


def test_float64_does_not_excuse_a_graph_that_drops_a_rounding(compare):
    text = """(float[N,64] x) => (float[N,64] y) <float k = {%s}> { a = Add(x, k) y = Sub(a, k) }"""
    assert compare(text % 12582912, text % 0, 1, "--strict")["status"] != "passed"


BODIES = {
    "a convolution and its norms": """c = Conv(x, w) i = InstanceNormalization(c, s, s) e = Erf(i)
        g = GroupNormalization<num_groups = 2>(e, s, s) p = GlobalAveragePool(g) y = Mul(g, p)""",
    "a loop": """y = Loop(n, , x) <body = b (int64 i, bool go, float[?,?,?] v) =>
        (bool go, float[?,?,?] t) { m = Mul(v, x) t = Tanh(m) }>""",
    "a sequence": """e = Exp(x) l = SequenceConstruct(e, x) c = ConcatFromSequence<axis = 0>(l)
        y = Softmax(c)""",
    "float16": "h = Cast<to = 10>(x) a = Sigmoid(h) m = Mul(a, h) y = Cast<to = 1>(m)",
}


@pytest.mark.parametrize("name", BODIES)
def test_the_variants_round_otherwise_and_change_nothing_else(name):
    proto = parse(
        f"""(float[N,4,9] x, float[4,4,1] w, float[4] s) => (float[?,?,?] y) <int64 n = {{3}}> {{
        {BODIES[name]} }}""",
        opset=21,
    )
    model, feeds = import_model(Source(proto)), draw(proto)
    (want,), salt = run(proto, feeds), {variants.SALT: np.array(123.4, np.float32)}
    with trials() as bench:
        (wide,) = bench.session(Runnable(variants.widened(model))).run(feeds)
        (shaken,) = bench.session(Runnable(variants.shaken(model))).run(feeds | salt)
    for got in (wide, shaken):
        assert got.dtype == want.dtype
        assert 0 < abs(got - want).max() < (1e-2 if name == "float16" else 1e-4)


FAINT = """(float[N,512] x) => (float[N,512] y) <float k = {%s}, float far = {%s}> {
    a = Mul(x, k) b = Div(a, k) logits = Sub(b, far) y = Sigmoid(logits) }"""


def test_faint_scores_pass_by_being_as_near_to_float64_as_the_originals(cli, save, compare):
    """onnxruntime's Sigmoid has steps of 6e-8, which are a hundredth of these scores."""
    assert compare(FAINT % (3, 12), FAINT % (1e-3, 12), 0, "--strict")["max_error"] > 0
    compare(FAINT % (3, 12), FAINT % (3, 11.9), 1, "--strict")
    cli("optimize a.onnx --target cpu --strict")


VARIANCE = """(float[N,64] x) => (float[N,1] y) <float offset = {%s}, float k = {%s},
    int64[1] last = {1}> {
    scaled = Mul(x, k) back = Div(scaled, k) v = Add(back, offset)
    squares = Mul(v, v) second = ReduceMean(squares, last)
    mean = ReduceMean(v, last) square = Mul(mean, mean) y = Sub(second, square) }"""


def test_a_cancelling_formula_passes_unless_it_loses_more_digits(compare):
    np.savez("rows.npz", x=NORMAL)
    compare(VARIANCE % (300, 1), VARIANCE % (301, 3), 0, "--strict --inputs rows.npz")
    compare(VARIANCE % (300, 1), VARIANCE % (900, 3), 1, "--strict --inputs rows.npz")


def test_a_failure_quotes_the_largest_error_of_any_element_output_or_set(compare):
    text = """(float[2] x) => (float[2] faint, float[2] y) <float k = {%s}, float tiny = {1e-9}> {
        y = Mul(x, k) faint = Mul(y, tiny) }"""
    for name, x in {"small": [1e-9, 2e-9], "large": [1e-9, 0.25], "middle": [1e-3, 0]}.items():
        np.savez(f"{name}.npz", x=x)
    found = compare(
        text % 1, text % 2, 1, "--inputs small.npz --inputs large.npz --inputs middle.npz"
    )
    assert found["detail"].endswith("on large.npz, 'y'[1] is 0.5, not 0.25")
