"""`--strict`, the figures for each output, their limits, and `--custom-ops`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from tests.explain.models import chain
from tests.helpers import parse
from tests.verify.test_optimize import LOOKUP


def test_an_inconclusive_check_is_the_last_word_and_strict_makes_it_exit_1(cli, save):
    save(LOOKUP)
    strict = cli("optimize m.onnx --target onnx --strict --json", 1)
    assert json.loads(strict.stdout)["verification"]["status"] == "inconclusive"
    assert "verification is inconclusive" in strict.stderr
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]
    assert "INCONCLUSIVE" in cli("optimize m.onnx --target onnx").output.splitlines()[-2]
    assert "INCONCLUSIVE" in cli("verify m.onnx m.opt.onnx", 2).stderr
    cli("verify m.onnx m.opt.onnx --strict", 1)
    np.savez("feeds.npz", i=[1000, 1500])
    assert not cli("optimize m.onnx --target onnx --strict --inputs feeds.npz").stderr
    with pytest.raises(graphopt.VerificationError, match="inconclusive"):
        graphopt.optimize("m.onnx", target="onnx", strict=True)


SHIFTED = """(float[N,2] x) => (float[N,2] y, float[N,2] z) <float[2] k = {0, %s}> {
    y = Add(x, k) z = Neg(x) }"""
A, B = SHIFTED % 0, SHIFTED % 1


@pytest.fixture
def feeds(cli):
    """B moves these by 1 in the second column, which changes the winner of one row in four."""
    np.savez("one.npz", x=[[1, 0.5], [9, 0]])
    np.savez("two.npz", x=[[0, 30], [0, 40]])
    return "--inputs one.npz --inputs two.npz"


def test_each_output_has_its_figures(cli, compare, feeds):
    y, z = compare(A, B, 0, f"{feeds} --max-error 1")["outputs"]
    want, got = np.array([1, 0.5, 9, 0]), np.array([1, 1.5, 9, 1])
    norms = np.linalg.norm(want), np.linalg.norm(got)
    assert y == {
        "name": "y",
        "max_error": 1,
        "relative_error": pytest.approx(2**0.5 / norms[0]),
        "cosine": pytest.approx(want @ got / np.prod(norms)),
        "top1": 0.75,
    }
    assert z == {"name": "z", "max_error": 0, "relative_error": 0, "cosine": 1, "top1": 1}
    shown = cli(f"verify a.onnx b.onnx {feeds} --max-error 1").stdout
    assert re.search(r"y +1\.0e\+00 +1\.6e-01 +0\.988\d+ +75\.00%", shown)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--max-relative-error 0.2 --min-cosine 0.98 --min-top1 0.75", ""),
        ("--max-error 0 --max-error y=1", ""),
        ("--max-error 0.5", "the largest error of 'y' is 1, above 0.5"),
        ("--max-relative-error 0.1", "the relative error of 'y' is 0.1559"),
        ("--min-cosine 0.99", "the cosine similarity of 'y' is 0.988"),
        ("--min-top1 y=0.8", "the top-1 agreement of 'y' is 0.75, below 0.8"),
        ("--max-error z=1", "'y'[0, 1] is 1.5, not 0.5"),
        ("--max-error 1 --rtol 0.01", "'y'[0, 1] is 1.5, not 0.5"),
    ],
)
def test_limits_stand_in_for_the_default_tolerance(compare, feeds, words, cause):
    assert cause in compare(A, B, int(bool(cause)), f"{feeds} {words}")["detail"]


def test_no_limit_lets_a_nan_through(compare):
    text = "(float[N,9] x) => (float[N,9] y) { a = %s(x) y = Sqrt(a) }"
    assert "is nan" in compare(text % "Abs", text % "Identity", 1, "--max-error 1e9")["detail"]


def test_masked_scores_do_not_flatter_the_figures(compare):
    text = """(float[N,4] x) => (float[N,4] y) <bool[4] m = {1, 1, 0, 0}, float low = {-1e9}> {
        a = %s(x) y = Where(m, a, low) }"""
    (y,) = compare(text % "Identity", text % "Neg", 1, "--min-cosine 0")["outputs"]
    assert (y["relative_error"], y["cosine"]) == (pytest.approx(2), pytest.approx(-1))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--min-cosine 2", "--min-cosine is a number from -1 to 1, not 2"),
        ("--max-error nan", "--max-error is a number from 0 up, not nan"),
        ("--min-top1 most", "'most' is not a valid float"),
        ("--min-top1 w=1", "there is no output 'w'; the outputs are: y, z"),
        ("--strict --no-verify", "need the check that --no-verify skips"),
        ("--custom-ops m.onnx", "m.onnx do not load"),
        ("--custom-ops m.opt.so", "would overwrite the library of custom operators"),
    ],
)
def test_bad_options_are_refused(cli, save, words, cause):
    save(A)
    assert cause in cli(f"optimize m.onnx --target onnx {words}", 2).stderr


def test_a_limit_gates_optimize_too(wrong_rule):
    wrong_rule("Tanh")
    model = parse("(float[N,9] x) => (float[N,9] y) { y = Tanh(x) }")
    stats = graphopt.optimize(model, target="onnx", min_top1=1).stats
    assert stats["verification"]["outputs"][0]["cosine"] < 0.99
    with pytest.raises(graphopt.VerificationError, match="cosine similarity of 'y'"):
        graphopt.optimize(model, target="onnx", min_cosine={"y": 0.99})


def test_a_model_with_its_own_operator_is_checked_with_its_library(cli, save, wrong_rule):
    save(chain("Abs", "Softsign", "MatMul", "Sinh"))
    cli("optimize m.onnx --target cpu --keep n3 -o ops/own.onnx")
    model = onnx.load("ops/own.onnx")
    model.ClearField("functions")  # so that only the library knows the operator
    save(model)
    assert "--custom-ops" in cli("optimize m.onnx --target onnx --strict", 1).stderr
    cli("optimize m.onnx --target onnx --strict --custom-ops ops/own.so")
    cli("verify m.onnx m.opt.onnx --strict --custom-ops ops/own.so")
    wrong_rule("Sinh")
    message = cli("optimize m.onnx --target onnx --custom-ops ops/own.so", 1).stderr
    assert (
        "verification failed" in cli(re.search(r"This fails on it:\n +(.*)", message)[1], 1).stderr
    )
