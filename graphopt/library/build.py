"""Building a library: all kernels at once, and each only the first time that its key is seen."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.cpu.targets import targets
from graphopt.files import replacing
from graphopt.fusion.kernel import Kernel
from graphopt.gpu import nvrtc
from graphopt.ir.hashing import digest
from graphopt.library import sources
from graphopt.library.cache import cache_folder, cached, prune
from graphopt.library.toolchain import Compiler
from graphopt.version import generator_digest

_RUNTIME = ("call.cc", "cuda_driver.cc", "generator.cc", "registration.cc")
Job = Callable[[], Path]


@dataclass(frozen=True)
class Build:
    library: Path | None = None  # in the cache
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
) -> Build:
    compiler, missing = Compiler.find(), []
    with_cuda = with_cuda and not all(kernel.is_cpu_only for kernel in kernels)
    if compiler is None:
        missing.append("no C++ compiler was found, so no library was built: on Linux, install g++")
    elif with_cuda and not nvrtc.version():
        missing.append(
            "NVRTC was not found, so the library has no CUDA kernels: "
            "pip install cuda-bindings 'nvidia-cuda-nvrtc==13.0.*'"
        )
    can_cuda = compiler is not None and with_cuda and not missing
    architectures = nvrtc.architectures(requested_architectures) if can_cuda else ()
    builder = _Builder(kernels, compiler, architectures)
    texts: dict[str, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            futures = [pool.submit(job) for job in builder.runtime_jobs()]
            for kernel in kernels:  # its jobs start while the next one is generated
                paths = _generated(kernel, with_cuda and not kernel.is_cpu_only)
                texts |= {path.name: path.read_text() for path in paths}
                futures += [pool.submit(job) for job in builder.kernel_jobs(kernel, paths)]
            for done, future in enumerate(as_completed(futures)):
                future.result()
                on_progress((done + 1) / (len(futures) + 1))
        finally:
            pool.shutdown(cancel_futures=True)
    texts["library.cc"] = sources.library_source(domain, kernels, targets(), builder.images)
    objects = [path for future in futures if (path := future.result()).suffix == ".o"]
    library = builder.link(texts, objects) if compiler else None
    prune()
    return Build(library, texts, architectures, builder.resources(), tuple(missing))


def _folder(kernel: Kernel) -> Path:
    return cache_folder() / "kernels" / kernel.key


def _generated(kernel: Kernel, with_cuda: bool) -> list[Path]:
    """The kernel's source files: for the CPU, and then for the GPU and its launcher."""
    cpu, device, launcher = (
        _folder(kernel) / f"{kernel.name}.{s}" for s in ("cc", "cu", "launch.cc")
    )

    def write_cuda(draft: Path) -> None:
        device_code, host_code = sources.cuda_sources(kernel)
        cached(device, lambda path: path.write_text(device_code))
        draft.write_text(host_code)

    cached(cpu, lambda path: path.write_text(sources.cpu_source(kernel)))
    return [cpu, device, cached(launcher, write_cuda)] if with_cuda else [cpu]


class _Builder:
    def __init__(
        self, kernels: Sequence[Kernel], compiler: Compiler | None, architectures: tuple[int, ...]
    ) -> None:
        self.compiler, self.architectures = compiler, architectures
        self.on_gpu = [kernel for kernel in kernels if not kernel.is_cpu_only]
        self.tag = digest(compiler and compiler.identity, generator_digest())[:12]
        # PTX for the oldest architecture runs on every newer one.
        self.images = {f"sm_{number}.cubin": number for number in architectures}
        self.images |= {f"sm_{number}.ptx": number for number in architectures[:1]}

    def runtime_jobs(self) -> Iterator[Job]:
        for name in _RUNTIME if self.compiler else ():
            target = cache_folder() / "runtime" / self.tag / f"{name}.o"
            yield self._object(sources.SUPPORT_FOLDERS[-1] / name, target)

    def kernel_jobs(self, kernel: Kernel, paths: Sequence[Path]) -> Iterator[Job]:
        for number in () if kernel.is_cpu_only else self.architectures:
            yield partial(self._device_code, kernel, paths[1], number)
        for target in targets() if self.compiler else ():
            made = _folder(kernel) / self.tag / f"{target.name}.o"
            yield self._object(paths[0], made, *target.compiler_flags)

    def _object(self, source: Path, target: Path, *flags: str) -> Job:
        assert self.compiler is not None
        return partial(cached, target, partial(self.compiler.compile, source, flags=flags))

    def _image(self, kernel: Kernel, suffix: str) -> Path:
        return _folder(kernel) / f"nvrtc-{nvrtc.version()}" / suffix

    def _device_code(self, kernel: Kernel, source: Path, number: int) -> Path:
        def make(report: Path) -> None:
            made = nvrtc.compile_cuda(
                source.read_text(), kernel.name, number, sources.SUPPORT_FOLDERS
            )
            for suffix, code in (("cubin", made.cubin), ("ptx", made.ptx)):
                with replacing(self._image(kernel, f"sm_{number}.{suffix}")) as draft:
                    draft.write_bytes(code)
            report.write_text(json.dumps(made.resources))

        return cached(self._image(kernel, f"sm_{number}.json"), make)

    def resources(self) -> dict[str, dict[str, Any]]:
        return {
            kernel.name: {
                f"sm_{n}": json.loads(self._image(kernel, f"sm_{n}.json").read_text())
                for n in self.architectures
            }
            for kernel in self.on_gpu
        }

    def link(self, texts: dict[str, str], objects: Sequence[Path]) -> Path:
        def make(target: Path) -> None:
            assert self.compiler is not None
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                for file, text in texts.items():
                    (folder / file).write_text(text)
                for kernel in self.on_gpu:
                    for suffix in self.images:
                        (folder / f"{kernel.name}.{suffix}").symlink_to(self._image(kernel, suffix))
                self.compiler.compile(folder / "library.cc", folder / "library.o", ["-O1"])
                self.compiler.link([folder / "library.o", *objects], target)

        key = digest(texts["library.cc"], self.tag, self.architectures and nvrtc.version())
        return cached(cache_folder() / "libraries" / f"{key}.so", make)
