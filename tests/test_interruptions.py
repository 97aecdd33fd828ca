"""Runs that are stopped, run out of disk, or meet each other; and the upkeep of the cache."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import graphopt
from graphopt.files import staging_beside
from graphopt.io import runtime
from graphopt.library import cache
from tests.helpers import assert_same, draw, parse, run
from tests.test_files import weighty
from tests.test_library import gate

# The command, but one that says when half of the model is written, and then waits.
STALLED = """import signal, time
from graphopt.cli import main
from graphopt.ir.tensor import Tensor
signal.signal(signal.SIGINT, signal.default_int_handler)
Tensor.chunks = lambda _: print("writing", flush=True) or time.sleep(600)
main()"""
ENDLESS = """(float x) => (float y) <bool yes = {1}> { y = Loop("", yes, x) <
    body = b (int64 i, bool c, float s) => (bool go, float t) { go = Identity(c) t = Neg(s) }> }"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def rerun(tmp_path):
    """The words of a command whose output, out/m.onnx, is already there."""
    onnx.save(weighty(), tmp_path / "m.onnx")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "m.onnx").write_text("earlier")
    options = ["--target", "onnx", "--no-verify", "--passes", "cse"]
    return ["optimize", tmp_path / "m.onnx", "-o", tmp_path / "out" / "m.onnx", *options]


@pytest.mark.parametrize(
    ("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_leaves_the_earlier_output_and_no_litter(rerun, tmp_path, sent, code):
    out, pipes = tmp_path / "out", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STALLED, *rerun], **pipes) as process:
        assert process.stdout.readline() == b"writing\n"
        with staging_beside(out / "other.onnx"):
            drafts = list(out.glob(".*/*/m.onnx"))
        process.send_signal(sent)
        assert (process.communicate()[1], process.returncode) == (b"", code)
    assert drafts, "a second run took the drafts of a live one"
    assert (out / "m.onnx").read_text() == "earlier"
    if sent == signal.SIGKILL:  # the next run tidies up
        graphopt.optimize(weighty(), target="onnx", verify=False).save(out / "m.onnx")
    assert names(out) == ["m.onnx"]


def test_a_full_disk_names_the_output_and_leaves_the_earlier_one(rerun, tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-m", "graphopt", *rerun],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        capture_output=True,
        text=True,
    )
    output = tmp_path / "out" / "m.onnx"
    assert (done.returncode, done.stderr) == (2, f"Error: [Errno 27] File too large: '{output}'\n")
    assert (names(output.parent), output.read_text()) == (["m.onnx"], "earlier")


def rival(seed, folder):
    """A result whose model, data and library are all unlike those of any other seed."""
    model, path = weighty(), folder / f"{seed}.onnx"
    model.graph.initializer[0].raw_data = np.full((64, 64), seed, np.float32).tobytes()
    model.graph.node[0].output[0] = "u"
    model.graph.node.extend(
        [make_node("Abs", ["u"], ["v"]), make_node(("Sin", "Cos")[seed], ["v"], ["t"])]
    )
    onnx.save(model, path, save_as_external_data=True, location=f"{seed}.data")
    return graphopt.optimize(path, target="cpu", fuse="always", verify=False)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("worker", [threading.Thread, multiprocessing.get_context("fork").Process])
def test_saves_to_one_path_at_once_leave_one_of_them_whole(tmp_path, monkeypatch, worker):
    results, out = [rival(seed, tmp_path) for seed in (0, 1)], tmp_path / "out"
    wholes = [contents(r.save(tmp_path / "alone" / "m.onnx")["model"].parent) for r in results]
    together, rename = multiprocessing.Barrier(4), Path.replace

    def save(index):
        together.wait()
        results[index % 2].save(out / "m.onnx")
        (tmp_path / f"saved {index}").touch()

    def slowly(draft, final):
        time.sleep(0.01 + 0.01 * (zlib.crc32(bytes(draft)) % 3))
        return rename(draft, final)

    monkeypatch.setattr(Path, "replace", slowly)
    for _ in range(3):
        workers = [worker(target=save, args=(index,)) for index in range(4)]
        for each in workers:
            each.start()
        for each in workers:
            each.join()
        assert len([path.unlink() for path in tmp_path.glob("saved *")]) == 4
        assert contents(out) in wholes


def test_a_model_that_runs_for_ever_can_be_interrupted_or_is_given_up(monkeypatch):
    session, feeds = runtime.Session(parse(ENDLESS).SerializeToString()), {"x": np.ones((), "f")}
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        session.run(feeds)
    signal.signal(signal.SIGUSR1, earlier)
    monkeypatch.setattr(runtime, "PATIENCE_SECONDS", 0.1)
    with pytest.raises(runtime.RuntimeFailure, match="ran for more than"):
        session.run(feeds)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_CACHE_DIR", str(tmp_path / "the cache é"))
    return cache.cache_folder()


def test_two_runs_share_a_cold_cache(own_cache, tmp_path):
    model = parse("(float[8] a) => (float[8] y) { s = Abs(a) y = Neg(s) }")
    onnx.save(model, tmp_path / "m.onnx")
    command = [sys.executable, "-m", "graphopt", "optimize", tmp_path / "m.onnx", "--no-verify"]
    outputs = [tmp_path / f"{name} é.onnx" for name in "ab"]
    runs = [subprocess.Popen([*command, "--target", "cpu", "-o", path]) for path in outputs]
    assert [each.wait() for each in runs] == [0, 0]
    assert len({path.with_suffix(".so").read_bytes() for path in outputs}) == 1
    assert_same(graphopt.load(outputs[0]).run(None, draw(model)), run(model, draw(model)))
    assert not list(own_cache.rglob(".*"))


def test_a_cache_that_cannot_be_written_says_how_to_move_it(own_cache):
    own_cache.write_text("a file")
    with pytest.raises(graphopt.BuildError, match="GRAPHOPT_CACHE_DIR"):
        graphopt.optimize(gate(), target="cpu")


def test_pruning_takes_idle_entries_then_old_ones_and_nothing_else(own_cache, monkeypatch):
    def entry(name, days):
        path = cache.cached(own_cache / "kernels" / name / "x.o", lambda p: p.write_text("code"))
        for each in (path, path.parent):
            os.utime(each, (time.time() - days * 86400,) * 2)
        return path

    idle, revived, old, recent = (digit * 16 for digit in "0123")
    for name, days in ((idle, 40), (old, 3), (recent, 0.5), ("not ours", 99)):
        entry(name, days)
    cache.cached(entry(revived, 40), pytest.fail)
    cache.prune()
    assert names(own_cache / "kernels") == [revived, old, recent, "not ours"]
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    cache.prune()
    assert old in names(own_cache / "kernels"), "it pruned twice in one day"
    os.utime(own_cache / "pruned", (0, 0))
    monkeypatch.setenv("CXX", "no-such-compiler")
    graphopt.optimize(gate(), target="cpu", verify=False)
    assert {revived, old, recent} & {*names(own_cache / "kernels")} == {revived, recent}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("#!/bin/sh\n", "wrote no object file"),
        ("#!/bin/sh\nkill -9 $$", r"failed \(Killed\)"),
        ("#!/bin/sh\necho no licence; exit 3", r"exit 3\):\nno licence"),
        ("not a program", "cannot be run"),
    ],
)
def test_a_broken_compiler_is_reported(own_cache, tmp_path, monkeypatch, script, cause):
    (tmp_path / "cxx").write_text(script)
    (tmp_path / "cxx").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "./cxx")
    with pytest.raises(graphopt.BuildError, match=cause):
        graphopt.optimize(gate(), target="cpu")
    assert not list(own_cache.rglob("*.o"))
