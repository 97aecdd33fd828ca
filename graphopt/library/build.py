"""Building a library: all kernels at once, and each only the first time that its key is seen."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.cpu.dispatch import compiled_for
from graphopt.cpu.targets import Target, targets
from graphopt.errors import BuildError
from graphopt.files import replacing
from graphopt.fusion.kernel import Kernel
from graphopt.gpu import nvrtc
from graphopt.ir.hashing import digest
from graphopt.ir.model import Device
from graphopt.library import sources
from graphopt.library.cache import cache_folder, cached, prune
from graphopt.library.toolchain import Compiler
from graphopt.platforms import Platform, host
from graphopt.version import generator_digest

_RUNTIME = (
    "call.cc",
    "cuda_driver.cc",
    "generator.cc",
    "logging.cc",
    "products.cc",
    "registration.cc",
    "system.cc",
)
Job = Callable[[], Path]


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
    can_cuda = bool(on_gpu) and any(map(_has_cuda, compilers.keys() & wanted))
    if can_cuda and not nvrtc.version():
        can_cuda = False
        missing.append(
            "NVRTC was not found, so the library has no CUDA kernels: "
            "pip install 'nvidia-cuda-nvrtc-cu12==12.8.*'"
        )
    device = _DeviceCode(on_gpu, nvrtc.architectures(requested_architectures) if can_cuda else ())
    linkers = {platform: _HostCode(compiler, device) for platform, compiler in compilers.items()}
    built_for = list(dict.fromkeys(target for platform in built for target in targets(platform)))
    texts: dict[str, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            futures = [pool.submit(job) for each in linkers.values() for job in each.runtime_jobs()]
            for kernel in kernels:  # its jobs start while the next one is generated
                paths = _generated(kernel, built_for, kernel in on_gpu)
                texts |= {path.name: path.read_text("utf-8") for path in paths}
                jobs = [*device.jobs(kernel, paths[1])] if kernel in on_gpu else []
                jobs += [job for each in linkers.values() for job in each.jobs(kernel, paths[0])]
                futures += map(pool.submit, jobs)
            for done, future in enumerate(as_completed(futures)):
                future.result()
                on_progress((done + 1) / (len(futures) + 1))
        finally:
            pool.shutdown(cancel_futures=True)
    tables = {
        platform: sources.library_source(
            domain, kernels, targets(platform), device.images(platform)
        )
        for platform in built
    }
    made = {platform: linker.link(tables[platform], texts) for platform, linker in linkers.items()}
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


def _has_cuda(platform: Platform) -> bool:
    return platform.system != "macos"


def _folder(kernel: Kernel) -> Path:
    return cache_folder() / "kernels" / kernel.key


def _generated(kernel: Kernel, built_for: Sequence[Target], with_cuda: bool) -> list[Path]:
    """The kernel's source files: for the CPU, and then for the GPU and its launcher."""
    cpu = _folder(kernel) / "-".join(target.name for target in built_for) / f"{kernel.name}.cc"
    device, launcher = (_folder(kernel) / f"{kernel.name}.{s}" for s in ("cu", "launch.cc"))

    def write_cuda(draft: Path) -> None:
        device_code, host_code = sources.cuda_sources(kernel)
        cached(device, lambda path: path.write_text(device_code, "utf-8"))
        draft.write_text(host_code, "utf-8")

    cached(cpu, lambda path: path.write_text(sources.cpu_source(kernel, built_for), "utf-8"))
    return [cpu, device, cached(launcher, write_cuda)] if with_cuda else [cpu]


class _DeviceCode:
    """What NVRTC makes of the kernels, which is the same for every platform."""

    def __init__(self, kernels: Sequence[Kernel], architectures: tuple[int, ...]) -> None:
        self.kernels, self.architectures = kernels, architectures

    def images(self, platform: Platform) -> dict[str, int]:
        """By suffix. The oldest PTX runs on every newer GPU, and the newest makes more of one."""
        numbers = self.architectures if _has_cuda(platform) else ()
        ends = (*numbers[:1], *numbers[-1:])
        return {f"sm_{n}.cubin": n for n in numbers} | {f"sm_{n}.ptx": n for n in ends}

    def path(self, kernel: Kernel, suffix: str) -> Path:
        return _folder(kernel) / f"nvrtc-{nvrtc.version()}" / suffix

    def jobs(self, kernel: Kernel, source: Path) -> Iterator[Job]:
        return (partial(self._compiled, kernel, source, number) for number in self.architectures)

    def _compiled(self, kernel: Kernel, source: Path, number: int) -> Path:
        def make(report: Path) -> None:
            made = nvrtc.compile_cuda(
                source.read_text("utf-8"), kernel.name, number, sources.SUPPORT_FOLDERS
            )
            for suffix, code in (("cubin", made.cubin), ("ptx", made.ptx)):
                with replacing(self.path(kernel, f"sm_{number}.{suffix}")) as draft:
                    draft.write_bytes(code)
            report.write_text(json.dumps(made.resources))

        return cached(self.path(kernel, f"sm_{number}.json"), make)

    def resources(self) -> dict[str, dict[str, Any]]:
        return {
            kernel.name: {
                f"sm_{n}": json.loads(self.path(kernel, f"sm_{n}.json").read_text())
                for n in self.architectures
            }
            for kernel in self.kernels
        }


class _HostCode:
    """One platform's objects, and the library that they are linked into."""

    def __init__(self, compiler: Compiler, device: _DeviceCode) -> None:
        self._compiler, self._device, self._objects = compiler, device, list[Path]()
        self._tag = digest(compiler.identity, generator_digest())[:12]

    def runtime_jobs(self) -> Iterator[Job]:
        for name in _RUNTIME:
            target = cache_folder() / "runtime" / self._tag / f"{name}.o"
            yield self._object(sources.SUPPORT_FOLDERS[-1] / name, target)

    def jobs(self, kernel: Kernel, source: Path) -> Iterator[Job]:
        for target in compiled_for(kernel, targets(self._compiler.platform)):
            made = _folder(kernel) / self._tag / f"{target.name}.o"
            yield self._object(source, made, *target.compiler_flags)

    def _object(self, source: Path, target: Path, *flags: str) -> Job:
        self._objects.append(target)
        return partial(cached, target, partial(self._compiler.compile, source, flags=flags))

    def link(self, table: str, texts: Mapping[str, str]) -> Path:
        compiler, device = self._compiler, self._device
        images = device.images(compiler.platform)

        def make(target: Path) -> None:
            with tempfile.TemporaryDirectory(prefix="graphopt-") as name:
                folder = Path(name)
                for file, text in {**texts, "library.cc": table}.items():
                    (folder / file).write_text(text, "utf-8")
                for kernel in device.kernels:
                    for suffix in images:
                        image = device.path(kernel, suffix)
                        shutil.copyfile(image, folder / f"{kernel.name}.{suffix}")
                compiler.compile(folder / "library.cc", folder / "library.o", ["-O1"])
                compiler.link([folder / "library.o", *self._objects], target)

        key = digest(table, self._tag, bool(images) and nvrtc.version())
        return cached(cache_folder() / "libraries" / f"{key}{compiler.platform.suffix}", make)
