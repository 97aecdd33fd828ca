"""Runs a library's CUDA kernels without a GPU.

The library is the one that graphopt built, unchanged. It finds a stand-in CUDA driver, which
runs the emitted .cu files, compiled as C++, and checks each access for bounds, alignment and races.
All that happens in a worker process, so that it never meets a real driver.
"""

import ctypes
import hashlib
import multiprocessing
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from graphopt.errors import BuildError
from graphopt.io.runtime import RuntimeFailure, Session
from graphopt.library.cache import cache_folder, cached
from graphopt.library.sources import SUPPORT_FOLDERS
from graphopt.version import generator_digest

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-fPIC", "-w", f"-I{HERE}", *(f"-I{f}" for f in SUPPORT_FOLDERS)]


class Gpu(NamedTuple):
    """By default, new enough to load any library, and with the least shared memory of any."""

    architecture: int = 129
    shared_kib: int = 64
    driver: int = 13000


USUAL = Gpu()


class DeviceError(Exception):
    pass


def _cached(name, text, make):
    own = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    key = hashlib.sha256(own + (generator_digest() + text).encode()).hexdigest()[:24]
    return cached(cache_folder() / "emulator" / key / name, make)


def _driver():
    sources = [HERE / name for name in ("driver.cc", "memory.cc", "products.cc", "provider.cc")]
    flags = ["-O2", "-U_FORTIFY_SOURCE", "-shared", "-Wl,-soname,libcuda.so.1"]
    return _cached(
        "libcuda.so.1",
        "",
        lambda path: subprocess.run([*COMPILE, *flags, *sources, "-ldl", "-o", path], check=True),
    )


def device_sources(model):
    """The CUDA sources of a saved model, without the comments that head them."""
    texts = (path.read_text() for path in sorted(model.with_suffix(".kernels").glob("*.cu")))
    return [text[text.index("#include") :] for text in texts]


def compile_device_code(source, level, path):
    kernels = re.findall(r"__launch_bounds__\((\d+)[, \d]*\) (\w+)\(", source)
    text = source + "".join(f"EMULATE({name}, {threads});\n" for threads, name in kernels)
    flags = [level, "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-fsanitize=thread"]
    flags += ["--param=tsan-instrument-func-entry-exit=0", "-fvisibility-inlines-hidden", "-pipe"]
    command = [*COMPILE, *flags, "-include", "cuda.h", "-xc++", "-c", "-", "-o", f"{path}.o"]
    done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
    if done.returncode:
        raise BuildError(done.stderr[:2000])
    subprocess.run(["g++", "-shared", f"{path}.o", _driver(), "-o", path], check=True)
    return path


class Device:
    """The emulator, loaded into this process. It serves the library that it was last given."""

    def __init__(self, device_code, library, gpu=USUAL):
        self.library = _driver()
        self.driver = ctypes.CDLL(str(self.library))
        self.driver.take_launches.restype = self.driver.last_image.restype = ctypes.c_char_p
        self.driver.choose_gpu(*gpu)
        # Under new names, so that these kernels replace any others that are called the same.
        self._folder = tempfile.TemporaryDirectory()
        for number, path in enumerate(device_code):
            ctypes.CDLL(shutil.copy(path, Path(self._folder.name, f"{number}.so")))
        self.driver.choose_library(bytes(shutil.copy(library, Path(self._folder.name, "ops.so"))))

    def session(self, model, misaligned=False):
        self.driver.misalign_tensors(misaligned)
        self.launches()
        return Session(model, self.library, threads=1)

    def launches(self):
        """The names of the kernels launched since this was last called."""
        return self.driver.take_launches().decode().split()


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _in_worker(function, *arguments):
    try:
        return _worker().submit(function, *arguments).result()
    except RuntimeFailure as failure:
        raise DeviceError(str(failure)) from None


def _run(device_code, model, feeds, misaligned, gpu):
    device = Device(device_code, model.with_suffix(".so"), gpu)
    session = device.session(model, misaligned)
    return [(session.run(each), device.launches()) for each in feeds]


def _replay(device_code, model, feeds, times):
    device = Device(device_code, model.with_suffix(".so"))
    session = device.session(model)
    captured = session.run(feeds)
    device.driver.replay_last_call(True)
    try:
        return [captured, *(session.run(feeds) for _ in range(times))]
    finally:
        device.driver.replay_last_call(False)


def _load(device_code, model, gpu):
    device = Device(device_code, model.with_suffix(".so"), gpu)
    device.session(model)
    return device.driver.last_image().decode()


def _call(device_code, function, model, arguments):
    device = Device(device_code, model.with_suffix(".so"))
    return function(model, device.library, *arguments)


def _device_code(sources):
    return [
        _cached("kernels.so", source, partial(compile_device_code, source, "-Og"))
        for source in sources
    ]


def image_loaded(model, architecture, **more):
    """Which of its images a saved model's library gives to a GPU of this architecture."""
    return _in_worker(_load, _device_code(device_sources(model)), model, Gpu(architecture, **more))


def replay(model, feeds, times):
    """For a model of one fusion: the outputs of a run, and of each replay of it as a CUDA graph."""
    return _in_worker(_replay, _device_code(device_sources(model)), model, feeds, times)


def call(function, model, *arguments):
    """`function(model, library, *arguments)`, with a library that runs the model's CUDA ops."""
    return _in_worker(_call, _device_code(device_sources(model)), function, model, arguments)


def emulate(model, feeds, *, misaligned=False, gpu=USUAL, edit=lambda source: source):
    """For a saved model and each of the feeds: the outputs, and the names of the kernels launched.

    `edit` changes the CUDA source first. With `misaligned`, no tensor starts on a 16-byte boundary.
    """
    device_code = _device_code(map(edit, device_sources(model)))
    return _in_worker(_run, device_code, model, feeds, misaligned, gpu)
