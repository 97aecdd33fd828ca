"""Building a library, with every core, while its kernels are still being generated."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphopt.cpu.targets import targets
from graphopt.errors import BuildError
from graphopt.fusion.kernel import Kernel
from graphopt.gpu import nvrtc
from graphopt.ir.hashing import digest
from graphopt.ir.model import Device
from graphopt.library import sources
from graphopt.library.cache import prune
from graphopt.library.compiling import DeviceCode, HostObjects, has_cuda
from graphopt.library.generating import units
from graphopt.library.toolchain import Compiler
from graphopt.platforms import Platform, host


@dataclass(frozen=True)
class Build:
    """Its libraries are in the cache."""

    library: Path | None = None  # this machine's, which can be checked and timed
    libraries: dict[Platform, Path] = field(default_factory=dict)  # those that were asked for
    sources: dict[str, str] = field(default_factory=dict)  # by file name
    architectures: tuple[int, ...] = ()  # of the device code that the library holds
    resources: dict[str, Any] = field(default_factory=dict)  # by kernel, architecture and function
    missing: tuple[str, ...] = ()  # each tool that was needed and not found, and how to get it


def library_id(kernels: Sequence[Kernel]) -> str:
    return digest(sorted(kernel.key for kernel in kernels))[:16]


def build_library(
    kernels: Sequence[Kernel],
    domain: str,
    with_cuda: bool,
    requested_architectures: Sequence[str] = (),
    on_progress: Callable[[float], None] = lambda fraction: None,
    platforms: Sequence[Platform] = (),
    with_host: bool = True,
) -> Build:
    """For the platforms, or else this machine. `with_host` adds this machine's, to be checked."""
    wanted = list(platforms) or [host()]
    built = list(dict.fromkeys(wanted + [host()] * with_host))
    compilers, missing = _compilers(built)
    on_gpu = [kernel for kernel in kernels if with_cuda and kernel.device is not Device.CPU]
    can_cuda = bool(on_gpu) and any(map(has_cuda, compilers.keys() & wanted))
    if can_cuda and not nvrtc.version():
        can_cuda = False
        missing.append(
            "NVRTC was not found, so the library has no CUDA kernels: "
            "pip install 'nvidia-cuda-nvrtc-cu12==12.8.*'"
        )
    device = DeviceCode(on_gpu, nvrtc.architectures(requested_architectures) if can_cuda else ())
    linkers = {platform: HostObjects(compiler, device) for platform, compiler in compilers.items()}
    built_for = list(dict.fromkeys(target for platform in built for target in targets(platform)))
    texts: dict[str, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            futures = [pool.submit(each.runtime_job()) for each in linkers.values()]
            for unit in units(kernels, built_for, set(on_gpu)):
                texts |= unit.texts
                futures += map(pool.submit, device.jobs(unit))
                for code in linkers.values():
                    futures += map(pool.submit, code.jobs(unit))
            tables = {
                platform: sources.library_source(
                    domain, kernels, targets(platform), device.modules, device.images(platform)
                )
                for platform in built
            }
            futures += (pool.submit(linkers[p].table_job(tables[p], texts)) for p in linkers)
            for done, future in enumerate(as_completed(futures)):
                future.result()
                on_progress((done + 1) / (len(futures) + 1))
        finally:
            pool.shutdown(cancel_futures=True)
    made = {platform: linker.link() for platform, linker in linkers.items()}
    for platform in wanted:
        texts[f"library{f'.{platform.name}' * (len(wanted) > 1)}.cc"] = tables[platform]
    prune()
    libraries = {platform: made[platform] for platform in wanted if platform in made}
    resources = device.resources()
    return Build(made.get(host()), libraries, texts, device.architectures, resources, (*missing,))


def _compilers(platforms: Sequence[Platform]) -> tuple[dict[Platform, Compiler], list[str]]:
    """Only this machine's library is done without: any other was asked for by name."""
    compilers, missing = {}, []
    for platform in platforms:
        if compiler := Compiler.find(platform):
            compilers[platform] = compiler
        elif platform != host():
            raise BuildError(f"a library for {platform.name} needs zig: pip install ziglang")
        else:
            cure = "pip install ziglang, or install g++, and see that CXX is unset or right"
            missing.append(f"no C++ compiler was found, so no library was built here: {cure}")
    return compilers, missing
