"""A short rehearsal of the GPU's qualification, and the estimate that stands in for it."""

import json
import subprocess
import sys

import pytest

from benchmarks import estimate
from benchmarks.qualify.__main__ import run_step
from benchmarks.qualify.results import Results
from benchmarks.qualify.setting import Setting
from benchmarks.qualify.steps import STEPS
from benchmarks.subgraphs import SUBGRAPHS
from graphopt.io.runtime import has_gpu
from tests.helpers import parse


@pytest.fixture
def qualify(tmp_path, pytestconfig):
    def run(*flags, device="cpu"):
        command = [sys.executable, "-m", "benchmarks.qualify", "--out", tmp_path / "out"]
        command += ["--device", device, "--small", *flags]
        return subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    return run


def rows(folder, step):
    return json.loads((folder / "out" / f"{step}.json").read_text())["rows"]


def test_every_step_is_rehearsed_and_a_run_resumes(qualify, tmp_path):
    late = qualify("--only", "models", "--seconds", "0")
    assert late.returncode == 1 and "| models | ran out of time |" in late.stdout

    done = qualify("--skip", "lengths", "--seconds", "3000")
    assert done.returncode == 0, done.stdout
    assert "| lengths | was not run |" in done.stdout

    rest = qualify()
    assert (rest.returncode, rest.stderr) == (0, "lengths: passed\n")
    assert all(rows(tmp_path, step) for step in STEPS)
    assert (tmp_path / "out" / "report.md").read_text() + "\n" == rest.stdout


def test_a_bad_model_costs_its_own_row(qualify, tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    done = qualify("--only", "models", "--model", tmp_path / "broken.onnx")
    assert done.returncode == 1 and "| models | failed |" in done.stdout
    assert ["failure" in row for row in rows(tmp_path, "models").values()] == [False, True]
    assert "choose another --out" in qualify("--only", "models").stderr


def test_a_crash_is_recorded_beside_the_rows_that_came_before(tmp_path, monkeypatch):
    results = Results.begun(tmp_path, Setting("cpu", small=True), {})
    results.add("kernels", "first", {"speed-up": 2.0})
    monkeypatch.setattr(sys, "executable", "false")
    run_step("kernels", results, 60)
    report = results.write_report(STEPS)
    assert "| kernels | crashed with exit status 1 |" in report and "| first | 2.00 |" in report


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_a_missing_gpu_is_an_error_and_not_a_rehearsal(qualify, tmp_path):
    done = qualify(device="cuda")
    assert done.returncode == 2 and "no working CUDA provider" in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["masked softmax", "long log-softmax"])
def test_ragged_and_long_rows_are_estimated_to_be_bound_by_memory(name):
    subgraph = SUBGRAPHS[name]
    ((_, row),) = estimate.figures(subgraph.model("float16"), subgraph.sizes_on("cuda"))
    assert (row["bound by"], round(row["memory"], 2)) == ("memory", 1)


def test_the_estimate_sees_a_kernel_that_is_bound_by_arithmetic():
    body = " ".join(f"t{n + 1} = Sigmoid(t{n})" for n in range(8))
    model = parse(f"(float16[N,1024] t0) => (float16[N,1024] t8) {{ {body} }}")
    ((_, row),) = estimate.figures(model, {"N": 65536})
    per_element = 16 / 32 / estimate.RATES["special"]  # clocks: eight exps and eight reciprocals
    copy = 4 / estimate.BYTES_PER_SECOND * estimate.CLOCK * estimate.H100.multiprocessors
    assert row["bound by"] == "special"
    assert row["special"] == pytest.approx(per_element / copy, rel=0.01)
