"""Runs models under onnxruntime's real CUDA provider, with a stand-in for NVIDIA's libraries.

Where each node lands, what is launched and what is copied are all real. No value is.
"""

import fcntl
import os
import pickle
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from graphopt.ir.hashing import digest
from graphopt.library.cache import cache_folder, cached

HERE = Path(__file__).parent
HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
# The calls of cuBLAS, cuDNN and the runtime that stand for work on the device.
_WORKING = re.compile(r"emm|Matmul$|Execute$|Forward$|AddTensor|nnReduceTensor|Memset|Memcpy2D")


@dataclass(frozen=True)
class Run:
    """`kernels` are graphopt's, by their schedule. `launches` counts those and all the others."""

    launches: int
    kernels: Counter
    copies: Counter
    error: str

    @staticmethod
    def of(events, error):
        by_kind = {"launch": Counter(), "kernel": Counter(), "copy": Counter()}
        for kind, name in map(str.split, events.splitlines()):
            by_kind[kind][re.sub(r"_\d+_[0-9a-f]{16}$", "", name)] += 1
        theirs, ours, copies = by_kind.values()
        return Run(theirs.total() + ours.total(), ours, copies, error)


def _read(*command):
    return subprocess.check_output(command, text=True)


def _cached_folder(path, make):
    """One worker at a time: a folder cannot be renamed over another."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return cached(path, make)


def _gpu_package():
    """onnxruntime-gpu in a folder of its own, since its files have the names of onnxruntime's."""
    wanted = f"onnxruntime-gpu=={onnxruntime.__version__}"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", wanted, "--target"]
    return _cached_folder(cache_folder() / "dry-run" / wanted, lambda path: _read(*pip, path))


def _stand_ins(package):
    provider = package / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so"
    source = HERE / "stand_in.cc"

    def build(folder):
        linked = re.findall(r"\bU (_*cu\w+)", _read("nm", "--dynamic", provider))
        opened = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
        generated = (
            f"__attribute__((weak)) int {name}() {{ "
            + f'record_call("{name}"); ' * bool(_WORKING.search(name))
            + "return 0; }\n"
            for name in {*linked, *map(bytes.decode, opened)}
        )
        folder.mkdir()
        (folder / "rest.c").write_text("void record_call(const char*);\n" + "".join(generated))
        sources = [source, "-xc", folder / "rest.c"]
        _read("g++", "-w", "-shared", "-fPIC", f"-I{HEADERS}", *sources, "-o", folder / "all.so")
        needed = re.findall(r"NEEDED +(libcu\S+)", _read("objdump", "-p", provider))
        for name in {*needed, "libcudnn.so", "libcudnn.so.9"}:
            (folder / name).symlink_to("all.so")

    return _cached_folder(package.with_name(digest(package.name, source.read_bytes())), build)


def dry_run(model, feeds, *, with_library=True, architecture=90, driver=13000, **options):
    """A Run for each of the feeds, in one session with these options; and what was logged."""
    package = _gpu_package()
    library = model.with_suffix(".so") if with_library else None
    request = pickle.dumps((model, library, feeds, architecture, driver, options))
    paths = {"PYTHONPATH": str(package), "LD_LIBRARY_PATH": str(_stand_ins(package))}
    command = [sys.executable, HERE / "serve.py"]
    done = subprocess.run(command, input=request, env=os.environ | paths, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return [Run.of(*each) for each in pickle.loads(done.stdout)], done.stderr.decode()
