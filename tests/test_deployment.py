"""Away from the checkout: an installed graphopt, and its libraries on other machines."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from tests.helpers import assert_same, draw, parse, run
from tests.passes.test_attention import block
from tests.test_library import gate, sabotage

pytestmark = pytest.mark.every_target
ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OLDEST_ORT = "1.18.0"
SERVER = """import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
options.register_custom_ops_library("./model.so")
session = onnxruntime.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])
numpy.savez("results.npz", *session.run(None, dict(numpy.load("feeds.npz"))))
print(onnxruntime.__version__)"""
# Between them, its kernels use threads, scratch memory, vector maths and float16 conversions.
MODEL = """(float[N,64] a, float16[N,64] b) => (float[N,64] y, float[1,1] mean) {
    wide = Cast<to = 1>(b) s = Add(a, wide) y = Tanh(s) mean = ReduceMean(y) }"""


@pytest.fixture
def serve(compiled, tmp_path):
    """Checks the library in a process that has onnxruntime and NumPy, and no graphopt."""

    def check(*prefix, **environment):
        model = parse(MODEL)
        feeds = draw(model, N=2001)
        sabotage(compiled(model, target="cpu"))
        np.savez(tmp_path / "feeds.npz", **feeds)
        command = [*prefix, sys.executable, "-c", SERVER]
        said = subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment)
        with np.load(tmp_path / "results.npz") as results:
            assert_same(list(results.values()), run(model, feeds), 1e-4)
        return said.decode().strip()

    return check


@pytest.mark.index
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="it has no wheels for this Python")
def test_the_oldest_onnxruntime_runs_a_library_and_refuses_masked_attention(serve, tmp_path):
    wanted = [f"onnxruntime=={OLDEST_ORT}", "numpy<2"]
    options = ["--no-deps", "--no-compile", "--target", tmp_path / "old"]
    subprocess.run([*PIP, "install", *options, *wanted], check=True)
    assert serve(PYTHONPATH=str(tmp_path / "old")) == OLDEST_ORT
    once = graphopt.optimize(block(), fuse="never", verify=False).model
    graphopt.optimize(once, fuse="never", verify=False).save(tmp_path / "model.onnx")
    old = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
    code = "import onnxruntime; onnxruntime.InferenceSession('model.onnx')"
    refusal = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=old, capture_output=True
    )
    assert b"has input size 9" in refusal.stderr


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_a_cpu_without_avx_runs_a_library(serve):
    serve("qemu-x86_64", "-cpu", "Nehalem")


@pytest.mark.index
def test_a_wheel_holds_the_whole_package_and_does_the_main_job(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site packages é"
    shutil.copytree(ROOT / "graphopt", source / "graphopt", ignore=lambda *_: ["__pycache__"])
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert files - set(archive.namelist()) == set()
    options = ["--no-deps", "--no-compile", "--target", site]
    subprocess.run([*PIP, "install", *options, wheel], check=True)
    onnx.save(gate(), tmp_path / "m.onnx")
    said = subprocess.check_output(
        [site / "bin" / "graphopt", "optimize", "m.onnx", "--arch", "sm_80"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "GRAPHOPT_CACHE_DIR": str(tmp_path / "cache")},
        text=True,
    )
    assert "compiled for sm_80" in said
    assert "passed" in said
