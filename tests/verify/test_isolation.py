"""Whatever a kernel or a model does to its process, graphopt's own goes on."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnx
import pytest

import graphopt
from graphopt.fusion import kernel
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import RuntimeFailure
from graphopt.library import sources
from graphopt.verify.running import crew
from graphopt.verify.running.trials import Runnable, trials
from graphopt.verify.running.worker import Allowance, Overrun
from tests.explain.models import chain
from tests.explain.test_blame import follow_advice, reproducer
from tests.helpers import draw, parse
from tests.verify.test_guessing import ENDLESS


def break_softsign(patch):
    """Makes each kernel that has a Softsign write to address 0."""
    emit = sources.cpu_source

    def crashing(each, built_for):
        fault = "*(volatile int*)0 = 1;" * ("Softsign" in each.operators)
        return emit(each, built_for).replace("(Call& call) {", f"(Call& call) {{{fault}")

    patch(sources, "cpu_source", crashing)
    patch(kernel, "generator_digest", lambda: "Softsign writes to address 0")


def test_a_kernel_that_crashes_is_blamed_and_reproduced(cli, save, monkeypatch):
    save(chain("Neg", "Tanh", "MatMul", "Abs", "Softsign"))
    break_softsign(monkeypatch.setattr)
    fault = follow_advice(cli, "optimize m.onnx --target cpu")
    assert [each["name"].partition("_")[0] for each in fault["kernels"]] == ["AbsSoftsign"]
    assert reproducer() == {"Abs": 1, "Softsign": 1}


@pytest.fixture
def crew_of_three(monkeypatch):
    monkeypatch.setattr(crew, "crew_size", lambda checks: 3)


def test_among_several_workers_the_crash_is_blamed_on_its_kernel(crew_of_three, monkeypatch):
    model = chain("Neg", "Tanh", "MatMul", "Abs", "Softsign", "MatMul", "Abs", "Sigmoid")
    stats = graphopt.optimize(model, target="cpu").stats
    assert stats["verification"]["kernels_checked"] == len(stats["kernels"]) >= 3
    break_softsign(monkeypatch.setattr)
    with pytest.raises(graphopt.VerificationError) as raised:
        graphopt.optimize(model, target="cpu")
    (blamed,) = raised.value.stats["fault"]["kernels"]
    assert blamed["name"].startswith("AbsSoftsign")


def test_the_first_failure_stops_the_other_workers(crew_of_three):
    endless = parse(ENDLESS)
    runnable = Runnable(import_model(Source(endless)))
    running, failures = threading.Semaphore(0), []

    def check(number, bench):
        if number == 0:
            return running.acquire() and running.acquire()
        session = bench.session(runnable)
        running.release()
        with pytest.raises(RuntimeFailure) as raised:
            session.run(draw(endless), Allowance(seconds=60))
        failures.append(raised.type)
        return False

    with trials() as first:
        outcomes = crew.checked_by_crew(check, range(3), first)
        assert next(outcomes)
        outcomes.close()
    assert len(failures) == 2 and Overrun not in failures


UNGUARDED = """import graphopt
from tests.verify.test_isolation import break_softsign, chain
print("started")
break_softsign(setattr)
try:
    graphopt.optimize(chain("Abs", "Softsign"), target="cpu")
except graphopt.VerificationError as error:
    print(error.reproducer.nodes, error)
"""


def test_a_script_without_a_main_guard_runs_once_and_survives(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    environment = os.environ | {"PYTHONPATH": str(Path(graphopt.__file__).parents[1])}
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment)
    started, outcome = printed.decode().splitlines()
    assert started == "started"
    assert outcome.startswith("2 verification failed") and "(Segmentation fault)" in outcome


def test_an_original_that_crashes_onnxruntime_on_a_guess_is_guessed_at_again():
    text = """(int32[N] x) => (int32[N] y) <int32 least = {-2147483648}, int32 two = {2}> {
        s = Sub(two, x) r = Min(s, two) y = Div(least, r) }"""
    stats = graphopt.optimize(parse(text), target="onnx").stats
    assert stats["verification"]["status"] == "passed"


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def process_stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ["Z", "0"]


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_an_endless_run_ends_with_the_command(tmp_path, sent, code):
    onnx.save(parse(ENDLESS), tmp_path / "m.onnx")
    (tmp_path / "set").mkdir()
    onnx.save_tensor(onnx.helper.make_tensor("x", 1, [4], [1] * 4), tmp_path / "set/input_0.pb")
    words = ["verify", tmp_path / "m.onnx", tmp_path / "m.onnx", "--inputs", tmp_path / "set"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-m", "graphopt", *words], env=environment) as command:

        def busy_children():
            stats = {p.name: process_stat(p.name) for p in Path("/proc").glob("[0-9]*")}
            own = {pid: stat for pid, stat in stats.items() if int(stat[1]) == command.pid}
            return [pid for pid, stat in own.items() if int(stat[11]) > 100]  # a second's work

        try:
            (worker,) = wait_for(busy_children)
        finally:
            command.send_signal(sent)
    assert command.returncode == code
    wait_for(lambda: process_stat(worker)[0] == "Z")


def test_a_kernel_is_not_blamed_if_its_nodes_crash_on_an_empty_tensor():
    model = parse("""(float[1,2,W] x) => (float[1,2,?] y)
        <int64[1] one = {1}, int64[1] end = {9999999}, int64[1] last = {2}, float[2] g = {2, 3}> {
        ["cut"] s = Slice(x, one, end, last) n = Neg(s) y = InstanceNormalization(n, g, g) }""")
    result = graphopt.optimize(model, target="cpu", keep="cut", inputs=draw(model, W=9))
    verdict = result.stats["verification"]
    assert (verdict["status"], verdict["kernels_checked"]) == ("passed", 1)
