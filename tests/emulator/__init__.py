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
from functools import cache
from pathlib import Path

from graphopt.io.runtime import RuntimeFailure, Session
from graphopt.library.cache import cache_folder, cached
from graphopt.library.sources import SUPPORT_FOLDERS
from graphopt.version import generator_digest

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-fPIC", "-w", f"-I{HERE}", *(f"-I{f}" for f in SUPPORT_FOLDERS)]


class DeviceError(Exception):
    pass


def _cached(name, text, make):
    own = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    key = hashlib.sha256(own + (generator_digest() + text).encode()).hexdigest()[:24]
    return cached(cache_folder() / "emulator" / key / name, make)


def _driver():
    sources = [HERE / name for name in ("driver.cc", "memory.cc", "provider.cc")]
    flags = ["-O2", "-U_FORTIFY_SOURCE", "-shared", "-Wl,-soname,libcuda.so.1"]
    return _cached(
        "libcuda.so.1",
        "",
        lambda path: subprocess.run([*COMPILE, *flags, *sources, "-ldl", "-o", path], check=True),
    )


def _device_code(source):
    kernels = re.findall(r"__launch_bounds__\((\d+)\) (\w+)\(", source)
    text = source + "".join(f"EMULATE({name}, {threads});\n" for threads, name in kernels)
    flags = ["-Og", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-fsanitize=thread"]

    def make(path):
        command = [
            *COMPILE,
            *flags,
            "-fvisibility-inlines-hidden",
            "-include",
            "cuda.h",
            "-xc++",
            "-c",
            "-",
        ]
        subprocess.run([*command, "-o", f"{path}.o"], input=text.encode(), check=True)
        subprocess.run(["g++", "-shared", f"{path}.o", _driver(), "-o", path], check=True)

    return _cached("kernels.so", text, make)


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run(driver_path, device_code, model, library, feeds, misaligned):
    driver = ctypes.CDLL(str(driver_path))
    driver.take_launches.restype = ctypes.c_char_p
    with tempfile.TemporaryDirectory() as folder:
        # Under new names, so that these kernels replace any others that are called the same.
        for number, path in enumerate(device_code):
            ctypes.CDLL(shutil.copy(path, Path(folder, f"{number}.so")))
        driver.choose_library(bytes(shutil.copy(library, Path(folder, "library.so"))))
        try:
            session = Session(model, driver_path, threads=1)
            driver.misalign_tensors(misaligned)
            driver.take_launches()
            return [(session.run(each), driver.take_launches().decode().split()) for each in feeds]
        except RuntimeFailure as failure:
            raise DeviceError(str(failure)) from None


def emulate(model, feeds, *, misaligned=False, edit=lambda source: source):
    """For a saved model and each of the feeds: the outputs, and the names of the kernels launched.

    `edit` changes the CUDA source first. With `misaligned`, no tensor starts on a 16-byte boundary.
    """
    sources = [
        edit(path.read_text()) for path in sorted(model.with_suffix(".kernels").glob("*.cu"))
    ]
    device_code = [_device_code(source[source.index("#include") :]) for source in sources]
    arguments = (_driver(), device_code, model, model.with_suffix(".so"), feeds, misaligned)
    return _worker().submit(_run, *arguments).result()
