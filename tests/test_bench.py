"""What `bench` reports and refuses. No test here depends on how long anything takes."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphopt
from graphopt.cli import main
from graphopt.io.runtime import has_gpu
from graphopt.timing.stopwatch import Spread, race
from tests.helpers import parse

MODEL = "(float[B,N,64] x) => (float[B,N,64] y) { a = Abs(x) b = Exp(a) y = Softsign(b) }"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "a.onnx")
    graphopt.optimize("a.onnx", arch="sm_80", verify=False).save("b.onnx")
    return lambda *words: CliRunner().invoke(
        main, ["bench", "--seconds", "0", *words], catch_exceptions=False
    )


def test_two_models_side_by_side(bench):
    figures = json.loads(bench("a.onnx", "b.onnx", "--by-operator", "--json").stdout)
    assert figures["inputs"] == {"x": [1, 128, 64]}
    assert [model["library"] for model in figures["models"]] == [False, True]
    ran = [{each["operator"]: each["calls"] for each in m["operators"]} for m in figures["models"]]
    assert ran == [{"Abs": 1, "Exp": 1, "Softsign": 1}, {"AbsExpSoftsign": 1}]
    for spread in (figures["speed_up"], *(model["seconds"] for model in figures["models"])):
        assert 0 < spread["least"] <= spread["low"] <= spread["median"] <= spread["high"]


def test_the_terminal_output(bench):
    text = bench("a.onnx", "b.onnx", "--dim", "N=3", "--by-operator").stdout
    for fact in ("made up: x [1, 3, 64]", "b.onnx + library", "Speed-up", "Operators of a.onnx"):
        assert fact in text
    assert "Speed-up" not in bench("a.onnx").stdout


def test_given_inputs_and_no_library(bench):
    np.savez("feeds.npz", x=np.ones((2, 5, 64), np.float32))
    figures = json.loads(bench("b.onnx", "--inputs", "feeds.npz", "--no-library", "--json").stdout)
    assert (figures["inputs"], figures["made_up_inputs"]) == ({"x": [2, 5, 64]}, False)
    assert not figures["models"][0]["library"]


def test_dims_of_one_name_get_one_size(bench):
    text = "(float[B,S] x, float[S,S] m) => (float[B,S] y) { y = MatMul(x, m) }"
    onnx.save(parse(text), "square.onnx")
    figures = json.loads(bench("square.onnx", "--json").stdout)
    assert figures["inputs"] == {"x": [1, 128], "m": [128, 128]}


def test_a_missing_library_is_pointed_out(bench, tmp_path):
    (tmp_path / "b.so").unlink()
    result = bench("b.onnx")
    assert (result.exit_code, "b.so is missing" in result.stderr) == (0, True)


def test_outputs_whose_size_changes_from_run_to_run(bench):
    text = """(float[900] x) => (int64[1,?] y) <float zero = {0}> {
        r = RandomNormalLike(x) g = Greater(r, zero) y = NonZero(g) }"""
    onnx.save(parse(text), "random.onnx")
    assert bench("random.onnx").exit_code == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.onnx other.onnx", "other.onnx does not run"),
        ("a.onnx --provider cpu --cuda-graph", "needs the CUDA provider"),
        ("a.onnx --dim M=1", "no input has a dim named 'M'"),
        ("absent.onnx", "is missing"),
        ("strings.onnx", "not a tensor of numbers"),
    ],
)
def test_trouble_is_named(bench, words, cause):
    onnx.save(parse("(float[2] z) => (float[2] y) { y = Abs(z) }"), "other.onnx")
    onnx.save(parse("(string[2] z) => (string[2] y) { y = Identity(z) }"), "strings.onnx")
    result = bench(*words.split())
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_cuda_is_used_or_refused_but_never_replaced_by_the_cpu(bench):
    result = bench("a.onnx", "--provider", "cuda", "--json")
    if has_gpu():
        assert json.loads(result.stdout)["device"] == "cuda"
    else:
        assert (result.exit_code, "no working CUDA provider" in result.stderr) == (2, True)


@pytest.mark.gpu
def test_a_cuda_graph_is_captured_with_the_kernels_in_it(bench):
    figures = json.loads(bench("a.onnx", "b.onnx", "--cuda-graph", "--json").stdout)
    assert figures["cuda_graph"] and figures["models"][1]["library"]


def test_rivals_take_turns_and_none_always_goes_first():
    order = []

    class Rival:
        calls = 1

        def __init__(self, name):
            self.name = name

        def seconds(self, calls):
            order.append(self.name)
            return len(order)

    first, second = race([Rival("a"), Rival("b")], 0)
    assert "".join(order[:6]) == "abbaab"
    assert (first[:3], second[:3]) == ([1, 4, 5], [2, 3, 6])


def test_spread():
    assert Spread.of([5, 1, 4, 2, 3]) == Spread(1, 2, 3, 4)
