"""What graphopt asks of the CUDA driver, and what it tells onnxruntime's CUDA provider."""

import ctypes
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import onnx
import onnxruntime as ort
import pytest

import graphopt
from graphopt.gpu import nvrtc
from graphopt.gpu.device import Gpu, gpus
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import CPU, CUDA, RuntimeFailure, Session
from graphopt.timing.stopwatch import Setup, Stopwatch
from graphopt.verify.running import trials
from tests.helpers import parse

WITHOUT_CUDNN = {"sdpa_kernel": "631"}


class Opened(Exception):
    pass


@pytest.fixture
def providers_of(monkeypatch, tmp_path):
    """The providers with which a function opens a model of some shape."""
    given = []

    def session(model, options, providers, **_):
        given.append(providers)
        raise Opened

    def providers_of(opener, shape="N"):
        path = tmp_path / "m.onnx"
        onnx.save(parse(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Abs(x) }}"), path)
        with suppress(Opened, RuntimeFailure):
            opener(path)
        return given.pop()

    monkeypatch.delenv("ORT_ENABLE_CUDNN_FLASH_ATTENTION", raising=False)
    monkeypatch.setattr(ort, "InferenceSession", session)
    return providers_of


def served(path):
    graphopt.load(path, [CUDA, CPU])


def timed(path):
    Stopwatch(path, None, {}, Setup("cuda"))


def test_the_check_runs_the_attention_kernels_that_are_served(providers_of, monkeypatch):
    monkeypatch.setattr(trials, "RemoteSession", lambda _, opening, **__: Session(**vars(opening)))

    def checked(path):
        with trials.trials() as bench:
            bench.session(trials.Runnable(import_model(Source(path)), path), CUDA)

    assert providers_of(checked) == [(CUDA, WITHOUT_CUDNN | {"use_tf32": "0"})]


@pytest.mark.parametrize("opener", [served, timed])
def test_cudnn_is_left_out_only_if_shapes_can_vary(providers_of, opener):
    for shape in ("N", "2,?", ""):
        assert providers_of(opener, shape)[0] == (CUDA, WITHOUT_CUDNN)
    assert providers_of(opener, "2,3")[0] == (CUDA, {})


@pytest.mark.parametrize("opener", [served, timed])
def test_a_choice_in_the_environment_stands(providers_of, opener, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION", "1")
    assert providers_of(opener)[0] == (CUDA, {"sdpa_kernel": "629"})
    monkeypatch.setenv("ORT_ENABLE_CUDNN_FLASH_ATTENTION", "1")
    assert providers_of(opener)[0] == (CUDA, {})


def test_a_choice_in_the_arguments_stands(providers_of):
    own, other = {"sdpa_kernel": 0}, {"device_id": 1}
    assert providers_of(lambda path: graphopt.load(path, [(CUDA, own), CPU])) == [(CUDA, own), CPU]
    assert providers_of(lambda path: graphopt.load(path, [CUDA], provider_options=[other])) == [
        (CUDA, WITHOUT_CUDNN | other)
    ]


@pytest.mark.gpu
def test_a_served_model_never_reaches_cudnn(tmp_path, monkeypatch):
    text = """(float16[B,S,128] x) => (float16[B,S,128] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x) }"""
    onnx.save(parse(text, domains=', "com.microsoft": 1'), tmp_path / "m.onnx")
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    code = """import graphopt, numpy
graphopt.load("m.onnx").run(None, {"x": numpy.ones((1, 64, 128), "float16")})"""
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "SdpaKernel=" in said and "SdpaKernel=CUDNN" not in said


@pytest.fixture
def two_gpus(monkeypatch):
    """The attributes are numbered as in cuda.h."""
    attributes = [
        {75: 8, 76: 6, 97: 101_376, 38: 6 << 20, 16: 84},
        {75: 12, 76: 0, 97: 99_000, 38: 96 << 20, 16: 170},
    ]

    def answering(answer):
        def call(pointer, *arguments):
            pointer[0] = answer(*arguments)
            return 0

        return call

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=answering(lambda: 2),
        cuDeviceGet=answering(lambda ordinal: ordinal),
        cuDeviceGetName=lambda name, size, n: setattr(name, "value", b"G%d" % n),
        cuDeviceGetAttribute=answering(lambda which, n: attributes[n][which]),
    )
    nvrtc.version()  # while libraries still load
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    gpus.cache_clear()
    yield driver
    gpus.cache_clear()


def test_the_driver_describes_each_gpu(two_gpus):
    assert gpus() == (Gpu("G0", 86, 101_376, 6 << 20, 84), Gpu("G1", 120, 99_000, 96 << 20, 170))
    assert (nvrtc.architectures([]), nvrtc.architectures(["sm_80"])) == ((86, 120), (80,))


def test_a_gpu_that_is_newer_than_the_compiler_gets_code_that_it_runs():
    assert nvrtc.architectures(["sm_103", "sm_121"]) in ((100, 120), (103, 121))  # by NVRTC's age


def test_a_driver_that_does_not_start_has_no_gpus(two_gpus):
    two_gpus.cuInit = lambda flags: 100  # no device
    assert (gpus(), nvrtc.architectures([])) == ((), nvrtc.DEFAULT_ARCHITECTURES)


@pytest.mark.gpu
def test_a_real_gpu_is_described():
    gpu = gpus()[0]
    assert gpu.name and gpu.architecture >= 75 and gpu.multiprocessors
    assert gpu.shared_bytes >= 48 << 10 and gpu.l2_bytes >= 1 << 20
