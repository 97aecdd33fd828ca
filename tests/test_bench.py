"""What `bench` reports and refuses. No test here depends on how long anything takes."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphopt
from graphopt.cli import main
from graphopt.explain.timings import show_bench
from graphopt.io.runtime import has_gpu
from graphopt.timing.bench import operator_times
from graphopt.timing.stopwatch import Setup, Spread, Stopwatch, race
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


def test_each_call_gets_the_next_shape_and_first_calls_are_kept_apart(bench, monkeypatch):
    lengths, seconds = {}, Stopwatch.seconds

    def stalling(self, calls):
        """A call takes 1 second, or 100 at a length that is new to the session."""
        seconds(self, calls)
        seen = lengths.setdefault(self, [])
        seen.append(self.outputs()[0].shape[1])
        return 100 if seen.count(seen[-1]) == 1 else 1

    monkeypatch.setattr(Stopwatch, "seconds", stalling)
    figures = json.loads(bench("a.onnx", "b.onnx", "--vary", "N=3:200", "--json").stdout)
    sizes = [shapes["x"][1] for shapes in figures["shapes"]]
    assert (len(set(sizes)), sizes[0], max(sizes), min(sizes)) == (16, 200, 200, 3)
    for model, seen in zip(figures["models"], lengths.values(), strict=True):
        assert seen[-32:] == sizes * 2
        assert model["first_calls"] == [100] * 16
        assert (model["seconds"]["high"], model["tail"]) == (1, {"calls": 16, "p99": 1, "most": 1})


def test_one_slow_call_shows_in_the_tail(bench, monkeypatch):
    times = iter([9, 1, 1, 1, 1, 1, 5])  # three of them warm up
    monkeypatch.setattr(Stopwatch, "seconds", lambda self, calls: next(times, 1))
    (model,) = json.loads(bench("a.onnx", "--json").stdout)["models"]
    assert (model["first_calls"], model["tail"]["most"], model["seconds"]["high"]) == ([9], 5, 1)


def test_several_files_of_inputs_take_turns(bench):
    for length in (5, 9):
        np.savez(f"{length}.npz", x=np.ones((2, length, 64), np.float32))
    words = ["b.onnx", "--inputs", "5.npz", "--inputs", "9.npz"]
    shapes = json.loads(bench(*words, "--json").stdout)["shapes"]
    assert shapes == [{"x": [2, 5, 64]}, {"x": [2, 9, 64]}]
    assert all(fact in bench(*words).stdout for fact in ("1 other in turn", "Slowest new shape"))


def test_calls_go_round_the_places_of_their_tensors():
    feeds = {"x": np.ones((1, 2, 64), np.float32)}
    stopwatch, addresses = Stopwatch(parse(MODEL).SerializeToString(), None, feeds, Setup()), []
    stopwatch.bind(feeds, 3)
    for _ in range(6):
        stopwatch.seconds(1)
        addresses.append(stopwatch._binding.get_outputs()[0].data_ptr())
    assert (len(set(addresses)), addresses[:3]) == (3, addresses[3:])


@pytest.mark.parametrize(
    ("device", "categories", "blocking", "clock", "microseconds"),
    [
        ("cpu", ["Node"], "0", "device", 4),
        ("cuda", ["Node", "Kernel"], "0", "device", 70),
        ("cuda", ["Node"], "0", "launch", 4),
        ("cuda", ["Node"], "1", "launch and device", 4),
    ],
)
def test_a_launch_is_not_passed_off_as_time_on_the_device(
    bench, monkeypatch, capsys, device, categories, blocking, clock, microseconds
):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", blocking)
    run = [{"name": "model_run"}] + [
        {"name": "n", "cat": cat, "dur": 4 if cat == "Node" else 70, "args": {"op_name": "Exp"}}
        for cat in categories
    ]
    times = operator_times([{**event, "ts": ts} for ts in range(8) for event in run], device)
    exp = {"operator": "Exp", "calls": 1, "seconds": microseconds / 1e6}
    assert times == {"operators": [exp], "operator_clock": clock}
    figures = json.loads(bench("a.onnx", "--json").stdout)
    figures["models"][0] |= times
    show_bench(figures)
    assert ("not times on the GPU" in capsys.readouterr().out) == (clock == "launch")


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
        ("a.onnx --vary M=1:2", "no input has a dim named 'M'"),
        ("a.onnx --vary N=9:2", "is not like length=8:512"),
        ("a.onnx --vary N=1:2 --dim N=3", "both --dim and --vary"),
        ("a.onnx --vary N=1:2 --inputs feeds.npz", "repeat --inputs"),
        ("even.onnx --vary N=3:4", "even.onnx fails on {'z': [3]}"),
        ("absent.onnx", "is missing"),
        ("strings.onnx", "not a tensor of numbers"),
    ],
)
def test_trouble_is_named(bench, words, cause):
    onnx.save(parse("(float[2] z) => (float[2] y) { y = Abs(z) }"), "other.onnx")
    onnx.save(parse("(string[2] z) => (string[2] y) { y = Identity(z) }"), "strings.onnx")
    halves = "(float[N] z) => (float[2,?] y) <int64[2] s = {2, -1}> { y = Reshape(z, s) }"
    onnx.save(parse(halves), "even.onnx")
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
