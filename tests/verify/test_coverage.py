"""A check passes only for the kernels that it ran, and for the outputs that showed something."""

import json
from pathlib import Path

import numpy as np
import pytest

import graphopt
from benchmarks import mutation
from graphopt.ir import scalar as sc
from graphopt.verify import kernels
from tests.explain.models import chain
from tests.helpers import parse
from tests.kernels.weighted import with_weights

ON_DEMAND = """(float[N,8] x, bool wanted) => (float[N,8] y) { y = If(wanted) <
    then_branch = t () => (float[N,8] s) { a = Abs(x) s = Softsign(a) },
    else_branch = e () => (float[N,8] n) { n = Identity(x) }> }"""
ROWS = np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)


def verdict(model, **options):
    model = parse(model) if isinstance(model, str) else model
    try:
        stats = graphopt.optimize(model, target="cpu", fuse="always", strict=True, **options).stats
    except graphopt.VerificationError as error:
        stats = error.stats
    return stats["verification"]


@pytest.fixture
def no_trial_sizes(monkeypatch):
    monkeypatch.setattr(kernels, "_sizes", lambda *_: iter(()))


@pytest.mark.parametrize(
    ("wanted", "status", "checked"), [(True, "passed", 1), (False, "inconclusive", 0)]
)
def test_a_kernel_that_cannot_run_alone_must_run_in_the_model(
    no_trial_sizes, wanted, status, checked
):
    found = verdict(ON_DEMAND, inputs={"x": ROWS, "wanted": wanted})
    assert (found["status"], found["kernels_checked"]) == (status, checked)
    assert ("no check ran the kernel AbsSoftsign" in found["detail"]) != wanted


def test_a_kernel_that_only_ever_gets_no_rows_has_not_run(no_trial_sizes):
    text = """(float[N,8] x, float[M,8] z) => (float[?,8] y) {
        a = Abs(z) s = Softsign(a) ["join"] y = Concat<axis = 0>(x, s) }"""
    found = verdict(text, keep="join", inputs={"x": ROWS, "z": ROWS[:0]})
    assert (found["status"], found["kernels_checked"]) == ("inconclusive", 0)


def gated_layer():
    text = "(float[N,64] x) => (float[N,64] y) { m = MatMul(x, w) a = Abs(m) y = Softsign(a) }"
    return with_weights(text, w=(64, 64))


def test_a_kernel_within_another_is_run_in_the_model_too(no_trial_sizes):
    stats = graphopt.optimize(gated_layer(), target="cpu", strict=True).stats
    found = stats["verification"]
    assert (found["status"], found["kernels_checked"]) == ("passed", len(stats["kernels"]))


def test_a_kernel_with_no_code_for_this_processor_is_not_counted(cli, save, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", "baseline")
    text = """(float[1,32,H,W] x) => (float[1,32,?,?] y) {
        a = Conv(x, w) t = Tanh(a) y = Conv(t, w) }"""
    save(with_weights(text, w=(32, 32, 3, 3)))
    stats = json.loads(cli("optimize m.onnx --target cpu --json").stdout)
    if not any(each["cpu_only"] for each in stats["kernels"]):
        pytest.skip("this platform has no kernels for convolutions")
    found = stats["verification"]
    assert found["kernels_checked"] < len(stats["kernels"])
    assert "no check ran the kernel Cpu" in found["detail"]
    assert "inconclusive: no check ran" in cli("optimize m.onnx --target cpu --strict", 1).stderr
    assert "the kernel Cpu" in cli("verify m.onnx m.opt.onnx --strict", 1).stderr


def test_strict_verify_needs_inputs_that_reach_each_kernel(cli, save):
    save(ON_DEMAND)
    cli("optimize m.onnx --target cpu --fuse always")
    np.savez("off.npz", x=ROWS, wanted=False)
    np.savez("on.npz", x=ROWS, wanted=True)
    assert "no check ran" in cli("verify m.onnx m.opt.onnx --strict --inputs off.npz", 1).stderr
    cli("verify m.onnx m.opt.onnx --strict --inputs off.npz --inputs on.npz")


@pytest.mark.parametrize("order", ["m.onnx m.opt.onnx", "m.opt.onnx m.onnx"])
def test_strict_verify_needs_the_library_of_either_model(cli, save, order):
    save(chain("Abs", "Softsign"))
    cli("optimize m.onnx --target cpu")
    cli(f"verify {order} --strict")
    Path("m.opt.so").unlink()
    assert "INCONCLUSIVE: m.opt.so is missing" in cli(f"verify {order} --strict", 1).stderr


def test_strict_needs_a_compiler_if_there_are_kernels(cli, save):
    save(chain("Abs", "Softsign"))
    result = cli("optimize m.onnx --target cpu --strict", 1, CXX="no-such-compiler")
    assert "no library was built" in result.stderr


def test_a_wrong_kernel_that_takes_only_whole_frames_is_found(wrong_softsign):
    wrong_softsign("negated", lambda x: -x / (sc.call("abs", x) + 1.0))
    found = verdict(mutation.BRANCHING.partition("> g ")[2].replace("Tanh", "Softsign"))
    assert found["status"] == "failed" and "a kernel differs from its nodes" in found["detail"]


def test_the_mutation_test_sees_each_fault_in_a_branch_or_a_library():
    assert {status for _, status in mutation.branch_verdicts()} == {"failed"}
    assert {status for _, status in mutation.library_verdicts()} == {"inconclusive", "refused"}


BESIDE = """(float[N,8] x) => (float[N,8] plain, %s other)
    <float far = {1000}, int64[1] last = {1}> { plain = Sin(x) below = Sub(x, far) %s }"""


@pytest.mark.parametrize("words", ["", "--inputs rows.npz"])
@pytest.mark.parametrize(
    ("type", "nodes", "doubt"),
    [
        ("int64[2,?]", "hits = Relu(below) other = NonZero(hits)", "is empty"),
        ("float[N,8]", "other = Relu(below)", "only zeros"),
        ("bool[N,8]", "other = Greater(below, x)", "only zeros"),
        ("float[N,8]", "other = Sqrt(below)", "NaN"),
        ("int64[N,1]", "flat = Relu(below) other = ArgMax<axis = 1>(flat)", ""),
        ("float[N,8]", "size = Shape(x) other = ConstantOfShape(size)", ""),
    ],
    ids=["empty", "zeros", "false", "NaN", "the class 0", "a placeholder"],
)
def test_each_output_must_show_something(compare, words, type, nodes, doubt):
    np.savez("rows.npz", x=ROWS)
    text = BESIDE % (type, nodes)
    detail = compare(text, text, int(bool(doubt)), f"--strict {words}")["detail"]
    assert doubt in detail and ("'other'" in detail) == bool(doubt)


def test_one_set_of_inputs_makes_up_for_another(compare):
    text = BESIDE % ("float[N,8]", "other = Relu(below)")
    np.savez("none.npz", x=ROWS[:0])
    np.savez("large.npz", x=ROWS + 1000)
    assert "is empty" in compare(text, text, 1, "--strict --inputs none.npz")["detail"]
    compare(text, text, 0, "--strict --inputs none.npz --inputs large.npz")
