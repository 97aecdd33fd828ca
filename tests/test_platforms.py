"""Libraries for other machines, and the compilers that build them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

import graphopt
from graphopt.cpu.targets import targets
from graphopt.io import runtime
from graphopt.library import sources, toolchain
from graphopt.library.toolchain import Compiler
from graphopt.platforms import PLATFORMS, host
from tests import arm
from tests.explain.conftest import cli, save
from tests.helpers import assert_same, draw, run
from tests.kernels.test_products import ROWS, with_weights
from tests.test_interruptions import names
from tests.test_library import gate, sabotage

__all__ = ["cli", "save"]

pytestmark = [
    pytest.mark.every_target,
    pytest.mark.skipif(host().name != "linux-x86_64", reason="it is the build machine"),
]
# Between them, its kernels use threads, scratch memory, libm, float16 and the matrix tiles.
MODEL = """(float[N,259] a, float16[N,259] b)
    => (float[N,80] y, float[1,1] mean, float16[N,259] h) {
    wide = Cast<to = 1>(b) s = Add(a, wide) t = Erf(s) u = Atan(t) mean = ReduceMean(u)
    p = Softmax(s) h = Cast<to = 10>(p) y = MatMul(u, w) }"""


@pytest.fixture(autouse=True)
def no_compiler_is_named(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)


def test_a_plain_install_needs_no_compiler_and_its_library_only_glibc_2_17(compiled, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        path = compiled(gate())
    symbols = subprocess.check_output(["readelf", "-W", "--dyn-syms", path.with_suffix(".so")])
    needed = re.findall(rb"UND (\w+)(?:@GLIBC_2\.(\d+))?", symbols)
    assert b"memcpy" in dict(needed)
    assert [name for name, minor in needed if not minor or int(minor) > 17] == []
    sabotage(path)
    assert_same(graphopt.load(path).run(None, draw(gate())), run(gate(), draw(gate())))


def test_cxx_overrules_zig_and_the_systems_compiler_stands_in_for_it(monkeypatch):
    def found(name):
        compiler = Compiler.find(PLATFORMS[name])
        return compiler and Path(compiler.command[0]).name

    assert found("linux-x86_64") == "zig"
    monkeypatch.setenv("CXX", "g++")
    assert (found("linux-x86_64"), found("linux-aarch64")) == ("g++", "zig")
    monkeypatch.delenv("CXX")
    monkeypatch.setattr(toolchain, "_zig", lambda: None)
    assert found("linux-x86_64") == "c++"
    with pytest.raises(graphopt.BuildError, match="linux-aarch64 needs zig: pip install ziglang"):
        graphopt.optimize(gate(), platform="linux-aarch64")


@pytest.mark.index
@pytest.mark.skipif(not arm.IS_AVAILABLE, reason="needs qemu-user and libstdc++6-arm64-cross")
def test_neon_kernels_are_right_under_emulation(tmp_path):
    model, path = with_weights(MODEL, "bfloat16", w=(259, 80)), tmp_path / "m.onnx"
    options = {"target": "cpu", "fuse": "always", "verify": False}
    result = graphopt.optimize(model, platform="linux-aarch64", **options)
    assert result.library is None
    assert any(kernel["cpu_only"] for kernel in result.stats["kernels"])
    library = result.save(path)["library"]
    sabotage(path)
    session = arm.ArmSession(path, library)
    for rows in filter(None, ROWS):
        feeds = draw(model, N=rows)
        assert_same(session.run(None, feeds), run(model, feeds))
    with pytest.raises(RuntimeError, match="do not broadcast"):
        session.run(None, draw(model, a=[2, 259], b=[3, 259]))


def test_each_platform_has_its_file_and_load_finds_this_machines(cli, save, tmp_path):
    save(gate())
    command = "optimize m.onnx -o out/m.onnx --arch sm_80"
    said = cli(f"{command} --platform macos-arm64 linux-x86_64").stdout
    assert "compiled for macos-arm64 but not run" in said and "m.linux-x86_64.so')" in said
    out = tmp_path / "out"
    assert names(out) == ["m.kernels", "m.linux-x86_64.so", "m.macos-arm64.dylib", "m.onnx"]
    sabotage(out / "m.onnx")
    assert_same(graphopt.load(out / "m.onnx").run(None, draw(gate())), run(gate(), draw(gate())))

    stats = json.loads(cli(f"{command} --platform macos-arm64 --json").stdout)
    assert names(out) == ["m.dylib", "m.kernels", "m.onnx"]
    assert (stats["files"]["library"], stats["cuda_architectures"]) == ("out/m.dylib", [])
    assert stats["verification"]["kernels_checked"] == 1
    code = (out / "m.dylib").read_bytes()
    assert code[:8] == bytes.fromhex("cffaedfe0c000001") and b"_RegisterCustomOps\0" in code
    with pytest.warns(UserWarning, match="there is m.dylib, but this machine is linux-x86_64"):
        graphopt.load(out / "m.onnx")
    assert "the platforms are: linux-x86_64" in cli(f"{command} --platform linux", 2).stderr


def test_a_strangers_library_for_another_platform_stays(tmp_path):
    (tmp_path / "m.dll").write_text("mine")
    for _ in range(2):
        graphopt.optimize(gate(), verify=False, arch="sm_80").save(tmp_path / "m.onnx")
    (tmp_path / "m.dylib").write_text("mine too")
    with pytest.raises(graphopt.InputError, match=r"m\.dylib is in the way"):
        graphopt.optimize(gate(), verify=False, platform="macos-arm64").save(tmp_path / "m.onnx")
    assert names(tmp_path) == ["m.dll", "m.dylib", "m.kernels", "m.onnx", "m.so"]


def test_the_windows_code_compiles(compiled, tmp_path):
    """It is not linked here, since zig would first take minutes to build the C runtime."""
    windows = PLATFORMS["windows-x86_64"]
    (kernel,) = compiled(gate()).with_suffix(".kernels").glob("*[0-9a-f].cc")
    for source in (kernel, *sources.SUPPORT_FOLDERS[-1].glob("*.cc")):
        flags = ["-O0", *targets(windows)[-1].compiler_flags]
        Compiler.find(windows).compile(source, tmp_path / f"{source.stem}.o", flags)
    assert b"-export:RegisterCustomOps" in (tmp_path / "registration.o").read_bytes()


WITHOUT_POSIX = """import os, signal, sys
import click, filelock, onnx, onnxruntime, psutil, rich.progress, subprocess
sys.modules.update(fcntl=None, resource=None)
sys.platform = "win32"
del os.pread, os.memfd_create, os.sched_getaffinity, os.symlink, signal.SIGPIPE
import graphopt
graphopt.optimize(sys.argv[1], target="onnx").save(sys.argv[2])"""


def test_the_plain_commands_use_nothing_that_windows_lacks(tmp_path):
    model = with_weights("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=(64, 64))
    onnx.save(model, tmp_path / "m.onnx")
    command = [sys.executable, "-c", WITHOUT_POSIX, tmp_path / "m.onnx", tmp_path / "o.onnx"]
    subprocess.run(command, check=True)
    assert_same(run(tmp_path / "o.onnx", draw(model)), run(model, draw(model)), 0)


def test_an_overwritten_onnxruntime_gpu_is_reported_with_its_cure(tmp_path, monkeypatch):
    record = tmp_path / "onnxruntime_gpu-1.31.0.dist-info" / "METADATA"
    record.parent.mkdir()
    record.write_text("Name: onnxruntime-gpu\nVersion: 1.31.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [runtime.CPU])
    result = graphopt.optimize(gate(), target="onnx", verify=False)
    cure = "-m pip install --force-reinstall --no-deps onnxruntime-gpu==1.31.0"
    assert [warning.endswith(cure) for warning in result.stats["warnings"]] == [True]
    with pytest.warns(UserWarning, match=cure):
        graphopt.load(result.save(tmp_path / "m.onnx")["model"])
    monkeypatch.setattr(ort, "get_available_providers", lambda: [runtime.CUDA, runtime.CPU])
    assert runtime.installation_warnings() == []
