"""Libraries for linux-aarch64, run by onnxruntime's own build for it under qemu-user."""

import functools
import itertools
import math
import os
import shutil
import struct
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

from graphopt import optimization
from graphopt.cpu.targets import targets
from graphopt.gpu import nvrtc
from graphopt.io import runtime
from graphopt.ir import dtypes
from graphopt.ir.hashing import digest
from graphopt.library.cache import cache_folder, cached
from graphopt.library.toolchain import Compiler
from graphopt.platforms import PLATFORMS
from graphopt.serving import libraries
from tests import emulator
from tests.fuzz import batches

ARM = PLATFORMS["linux-aarch64"]
LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")  # Debian's libstdc++6-arm64-cross
IS_AVAILABLE = bool(shutil.which("qemu-aarch64")) and (LIBRARIES / "libstdc++.so.6").exists()
SERVER = Path(__file__).with_name("server.cc")
# onnxruntime reads /proc/cpuinfo, and crashes on an x86's. qemu looks under its root first.
CORE = """processor\t: {}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


def _make_root(root):
    (root / "proc").mkdir(parents=True)
    (root / "proc" / "cpuinfo").write_text("".join(map(CORE.format, range(os.cpu_count()))))
    (root / "lib").symlink_to(LIBRARIES)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    wheel = ["--platform", "manylinux_2_28_aarch64", f"onnxruntime=={ort.__version__}"]
    subprocess.run([*pip, "--target", root / "wheel", *wheel], check=True, capture_output=True)
    (library,) = (root / "wheel").rglob("libonnxruntime.so*")
    library.rename(root / "libonnxruntime.so")
    shutil.rmtree(root / "wheel")
    Compiler.find(ARM).compile(SERVER, root / "server.o")
    Compiler.find(ARM).run([root / "server.o", "-ldl", "-o", root / "server"])


@functools.cache
def _root():
    name = digest(ort.__version__, SERVER.read_text(), os.cpu_count())[:12]
    return cached(cache_folder() / "arm" / name, _make_root)


def _numbers(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


class ArmSession:
    """It stands in for an InferenceSession. The default core has nothing beyond NEON."""

    def __init__(self, model, library, threads=2, core="cortex-a72"):
        root = _root()
        arguments = [root / "libonnxruntime.so", model, library, str(threads)]
        self._command = [
            "qemu-aarch64",
            "-cpu",
            core,
            "-L",
            root,
            root / "server",
            *arguments,
        ]
        self._process, self._turn = None, threading.Lock()

    def get_providers(self):
        return [runtime.CPU]

    def get_inputs(self):
        return []

    get_outputs = get_inputs

    def _send(self, data):
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def _receive(self, size):
        if len(data := self._process.stdout.read(size)) < size:
            raise BrokenPipeError
        return data

    def _receive_numbers(self, count):
        return struct.unpack(f"<{count}q", self._receive(8 * count))

    def _receive_tensor(self):
        code, rank = self._receive_numbers(2)
        dtype, shape = dtypes.from_code(code), self._receive_numbers(rank)
        self._send(_numbers(size := math.prod(shape) * dtype.size))
        return np.frombuffer(self._receive(size), dtype.numpy).reshape(shape)

    def run(self, _, feeds, options=None):
        with self._turn:
            return self._exchange(feeds)

    def _exchange(self, feeds):
        if self._process is None:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
            self._process = subprocess.Popen(self._command, env=environment, **pipes)
            weakref.finalize(self, self._process.communicate)
        try:
            self._send(_numbers(len(feeds)))
            for name, array in feeds.items():
                self._send(_numbers(len(name.encode())) + name.encode())
                code = dtypes.from_numpy(array.dtype).code
                self._send(_numbers(code, array.ndim, *array.shape, array.nbytes) + array.tobytes())
            return [self._receive_tensor() for _ in range(*self._receive_numbers(1))]
        except BrokenPipeError:
            process, self._process = self._process, None
            raise RuntimeError(
                f"{process.stderr.read().decode()} (exit {process.wait()})"
            ) from None


def emulate_arm(monkeypatch, folder):
    """From here on, libraries are built for ARM, and a Session runs them there."""
    native, models = runtime.open_session, itertools.count()

    def open_session(model, options, paths, provider):
        if paths[-1] is None:
            return native(model, options, paths, provider)
        if isinstance(model, bytes):
            data, model = model, folder / f"arm-{next(models)}.onnx"
            model.write_bytes(data)
        return ArmSession(model, paths[-1], options.intra_op_num_threads or 2)

    def out_of_reach(*_):
        pytest.skip("it needs a library for this machine")

    build, register = optimization.build_library, ort.SessionOptions.register_custom_ops_library
    recipes = {}

    def build_library(kernels, domain, *others):
        made = build(kernels, domain, *others)
        recipes[made.libraries[ARM].read_bytes()] = kernels, domain
        return made

    def register_here(options, path):
        """A test may look at the graph that onnxruntime makes before it runs the kernels."""
        if not options.optimized_model_filepath:
            out_of_reach()
        register(options, str(build(*recipes[Path(path).read_bytes()], False).library))

    monkeypatch.setattr(optimization, "build_library", build_library)
    monkeypatch.setattr(optimization, "platforms_named", lambda names: (ARM,))
    monkeypatch.setattr(batches, "targets", lambda: targets(ARM))
    monkeypatch.setattr(batches, "Compiler", SimpleNamespace(find=lambda: Compiler.find(ARM)))
    monkeypatch.setattr(ArmSession, "io_binding", out_of_reach, raising=False)
    monkeypatch.setattr(runtime, "open_session", open_session)
    monkeypatch.setattr(emulator, "device_sources", out_of_reach)
    monkeypatch.setattr(nvrtc, "_library", lambda: None)
    monkeypatch.setattr(libraries, "_path_by_content", out_of_reach)
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", register_here)
