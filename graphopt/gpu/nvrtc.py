"""Compiling CUDA with NVRTC, which needs neither a GPU nor a toolkit."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from graphopt.errors import BuildError, InputError
from graphopt.gpu.device import gpus

DEFAULT_ARCHITECTURES = (75, 80, 90)
# CUDA 12's comes first: what it builds also runs under the drivers of CUDA 13, and not the reverse.
WHEELS = ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc")
_LIBRARY = re.compile(r"(lib)?nvrtc(-builtins)?(\.so\.[\d.]+|64_[\d_]+\.dll)")
_FIRST_WITH_CACHE = (12, 9)
_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # so that a value that is computed twice has the same bits both times
    "--ptxas-options=-v",
    "--diag-suppress=177",
)
# GPUs that are newer than NVRTC 12.8, and the earlier architecture whose code each of them runs.
_SERVED_BY = {88: 86, 103: 100, 110: 100, 121: 120}


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    resources: dict[str, dict[str, int]]  # by function: registers, stack and spilled bytes


@cache
def _library() -> ctypes.CDLL | None:
    for wheel in (
        found for name in WHEELS for found in importlib.metadata.distributions(name=name)
    ):
        files = sorted(file for file in wheel.files or () if _LIBRARY.fullmatch(file.name))
        # The built-ins sort first. NVRTC looks for them by name, among those that are loaded.
        if loaded := [ctypes.CDLL(str(file.locate())) for file in files]:
            return loaded[-1]
    return None


def _call(function: str, *arguments: object) -> int:
    return int(getattr(_library(), f"nvrtc{function}")(*arguments))


@cache
def release() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def version() -> str | None:
    return None if _library() is None else "{}.{}".format(*release())


def architectures(requested: Sequence[str]) -> tuple[int, ...]:
    """Those asked for, else those of the GPUs present, else the defaults."""
    _call("GetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
    _call("GetSupportedArchs", supported := (ctypes.c_int * count.value)())
    names = {f"sm_{number}": number for number in supported if number >= DEFAULT_ARCHITECTURES[0]}
    names = {f"sm_{n}": earlier for n, earlier in _SERVED_BY.items()} | names
    if unknown := [name for name in requested if name not in names]:
        known = ", ".join(sorted(names, key=lambda name: (len(name), name)))
        raise InputError(f"NVRTC {version()} builds no kernels for {unknown[0]}; it has {known}")
    wanted = requested or [f"sm_{gpu.architecture}" for gpu in gpus()]
    return tuple(sorted({names[name] for name in wanted if name in names})) or DEFAULT_ARCHITECTURES


def compile_cuda(source: str, name: str, architecture: int, includes: Sequence[Path]) -> Compiled:
    options = [*_OPTIONS, f"--gpu-architecture=sm_{architecture}"]
    options += [f"-I{path}" for path in includes]
    if release() >= _FIRST_WITH_CACHE:
        options.append("--no-cache")  # it starts the driver, and a hit has no log of resources
    program, file = ctypes.c_void_p(), f"{name}.cu".encode()
    _call("CreateProgram", ctypes.byref(program), source.encode(), file, 0, None, None)

    def fetched(what: str) -> bytes:
        _call(f"Get{what}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        _call(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    try:
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        failed = _call("CompileProgram", program, len(options), words)
        log = fetched("ProgramLog").decode(errors="replace").rstrip("\0")
        if failed:
            raise BuildError(f"NVRTC failed on {name}.cu for sm_{architecture}:\n{log}")
        return Compiled(fetched("CUBIN"), fetched("PTX"), _resources(log))
    finally:
        _call("DestroyProgram", ctypes.byref(program))


def _resources(log: str) -> dict[str, dict[str, int]]:
    pattern = (
        r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
        r".*?Used (\d+) registers"
    )
    return {
        name: {"registers": int(registers), "stack_bytes": int(stack), "spill_bytes": int(spills)}
        for name, stack, spills, registers in re.findall(pattern, log, re.DOTALL)
    }
