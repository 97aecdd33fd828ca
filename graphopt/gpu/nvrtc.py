"""Compiling CUDA with NVRTC, which needs neither a GPU nor a toolkit."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from graphopt.errors import BuildError, InputError
from graphopt.gpu.device import gpus

DEFAULT_ARCHITECTURES = (80, 90)
_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # so that a value that is computed twice has the same bits both times
    "--no-cache",  # NVRTC's own starts the driver, and a hit in it has no log of resources
    "--ptxas-options=-v",
    "--diag-suppress=177",
)


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    resources: dict[str, dict[str, int]]  # by function: registers, stack and spilled bytes


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return None
    return nvrtc


def version() -> str | None:
    return _bindings() and "{}.{}".format(*_bindings().nvrtcVersion()[1:])


def architectures(requested: Sequence[str]) -> tuple[int, ...]:
    """Those asked for, else those of the GPUs present, else the defaults."""
    supported = _bindings().nvrtcGetSupportedArchs()[1]
    names = {f"sm_{number}": number for number in supported}
    if unknown := [name for name in requested if name not in names]:
        raise InputError(f"NVRTC {version()} has no {unknown[0]}; it has {', '.join(names)}")
    chosen = {names[name] for name in requested} or {gpu.architecture for gpu in gpus()}
    return tuple(sorted(chosen.intersection(supported))) or DEFAULT_ARCHITECTURES


def compile_cuda(source: str, name: str, architecture: int, includes: Sequence[Path]) -> Compiled:
    nvrtc = _bindings()
    options = [
        *_OPTIONS,
        f"--gpu-architecture=sm_{architecture}",
        *(f"-I{path}" for path in includes),
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])

    def fetched(what: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetched("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(f"NVRTC failed on {name}.cu for sm_{architecture}:\n{log}")
        return Compiled(fetched("CUBIN"), fetched("PTX"), _resources(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _resources(log: str) -> dict[str, dict[str, int]]:
    pattern = (
        r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
        r".*?Used (\d+) registers"
    )
    return {
        name: {"registers": int(registers), "stack_bytes": int(stack), "spill_bytes": int(spills)}
        for name, stack, spills, registers in re.findall(pattern, log, re.DOTALL)
    }
