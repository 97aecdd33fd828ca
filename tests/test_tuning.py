"""`--tune`. The clock's verdict is dictated, so that no test depends on a time."""

from dataclasses import replace

import numpy as np
import pytest

import graphopt
from graphopt.gpu.device import Gpu
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.partition.partitioner import Partitioner
from graphopt.partition.shared import SharedPolicy
from graphopt.timing import tuning
from tests.devices import DEVICES, run_on
from tests.helpers import assert_same, draw, operators, parse, run

MODEL = parse("(float[N,256] x) => (float[N,256] y) { a = Abs(x) y = Softmax(a) }")
HOPPER = Gpu("H100", 90, 227 << 10, 50 << 20, 132)


@pytest.fixture
def dictate(monkeypatch, tmp_path):
    """Makes one of the rivals win, and returns how many there were in each race."""
    monkeypatch.setattr(tuning, "_hardware", lambda gpu: str(tmp_path))
    monkeypatch.setattr(tuning, "_SECONDS_PER_KERNEL", 0)
    races = []

    def dictate(index):
        def winner(samples):
            races.append(len(samples))
            return index % len(samples)

        monkeypatch.setattr(tuning, "winner", winner)
        return races

    return dictate


def tuned(**options):
    return graphopt.optimize(MODEL, **{"target": "cpu", "tune": True, **options})


def test_the_default_stays_if_it_wins(dictate):
    dictate(0)
    assert tuned().model == graphopt.optimize(MODEL, target="cpu").model


def test_another_schedule_is_built_verified_and_remembered(dictate, tmp_path):
    races = dictate(-2)
    first, again = tuned(), tuned()
    assert races == [5]  # the default, two grains, one other schedule, and the nodes
    assert first.model == again.model
    assert [result.stats["tuning"][0]["cached"] for result in (first, again)] == [False, True]
    assert first.stats["verification"]["status"] == "passed"
    (source,) = first.save(tmp_path / "m.onnx")["kernels"].glob("Abs*.cc")
    assert "inner_reduction" in source.read_text() and "persistent" not in source.read_text()
    tuned(inputs={"x": np.ones((7, 256), np.float32)})
    assert len(races) == 2


def test_a_fusion_that_loses_to_its_nodes_is_undone(dictate):
    dictate(-1)
    result = tuned()
    assert (operators(result.model), result.library) == ({"Abs": 1, "Softmax": 1}, None)


def test_only_a_clear_lead_wins():
    default = [10, 11, 10, 12, 10, 11, 10]
    assert tuning.winner([default, [t * 0.99 for t in default]]) == 0
    assert tuning.winner([default, [5, 14, 5, 15, 5, 14, 5]]) == 0
    assert tuning.winner([default, [t * 0.9 for t in default], [t * 0.8 for t in default]]) == 2


def test_there_must_be_kernels_and_a_model_that_runs():
    with pytest.raises(graphopt.InputError, match="--tune needs kernels"):
        tuned(target="onnx")
    text = """(int64[N] i) => (float[N] y) <float[2] table = {3, 4}, int64 base = {1000}> {
        square = Mul(i, i) j = Sub(square, base) g = Gather(table, j)
        m = MatMul(g, g) a = Mul(g, m) y = Exp(a) }"""
    with pytest.raises(graphopt.InputError, match="--tune must run the model"):
        graphopt.optimize(parse(text), target="cpu", tune=True)


def only_kernel(model):
    partitioner = Partitioner()
    partitioner.run(import_model(Source(model)).graph, SharedPolicy())
    (kernel,) = partitioner.kernels.values()
    return kernel


def test_the_gpus_own_shared_memory_decides_which_schedule_is_challenged():
    model = parse("(float[N,30000] x) => (float[N,30000] y) { a = Abs(x) y = Softmax(a) }")

    def challenged(gpu):
        rivals = tuning.candidates(only_kernel(model), gpu, draw(model, N=600))
        return {rival.tuning.avoided for rival in rivals}

    # Without clusters, one block must keep the whole row.
    ampere = replace(HOPPER, architecture=80, shared_bytes=163 << 10)
    assert challenged(ampere) != challenged(replace(ampere, shared_bytes=48 << 10))


@pytest.mark.parametrize("run_bytes", [1 << 20, 16 << 20, 40 << 20, 1 << 30])
def test_tensors_leave_l2_before_they_are_timed_again(run_bytes):
    between = (tuning.places(HOPPER, run_bytes) - 1) * run_bytes
    assert between + run_bytes >= 2 * HOPPER.l2_bytes
    assert between <= 4 * HOPPER.l2_bytes


@pytest.mark.gpu
def test_tuning_on_a_gpu(dictate):
    races = dictate(0)
    assert tuned(target="cuda").stats["verification"]["ran_cuda"] and races


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("last", ["Softmax", "Exp"])
def test_every_candidate_is_right(device, last, compiled, monkeypatch):
    model = parse(f"(float[N,1024] x) => (float[N,1024] y) {{ a = Abs(x) y = {last}(a) }}")
    feeds = draw(model, N=5)
    _, *rivals = tuning.candidates(only_kernel(model), None if device == "cpu" else HOPPER, feeds)
    assert len(rivals) >= 2
    for rival in rivals:
        monkeypatch.setattr(tuning.Tuner, "_chosen", lambda *_, rival=rival: rival)
        (got,) = run_on(device, compiled(model, tune=True), [feeds])
        assert_same(got, run(model, feeds))
