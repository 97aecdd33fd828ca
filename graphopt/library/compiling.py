"""The compilers' jobs for a library. Each leaves its result in the cache, unless it is there."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.cpu.dispatch import compiled_for
from graphopt.cpu.targets import targets
from graphopt.files import replacing
from graphopt.fusion.kernel import Kernel
from graphopt.gpu import nvrtc
from graphopt.ir.hashing import digest
from graphopt.library import sources
from graphopt.library.cache import cache_folder, cached
from graphopt.library.generating import Unit, folder_of, joined
from graphopt.library.toolchain import Compiler
from graphopt.platforms import Platform
from graphopt.version import generator_digest

Job = Callable[[], Path]


def has_cuda(platform: Platform) -> bool:
    return platform.system != "macos"


class DeviceCode:
    """What NVRTC makes of the kernels, which is the same for every platform."""

    def __init__(self, kernels: Sequence[Kernel], architectures: tuple[int, ...]) -> None:
        self._kernels, self.architectures = set(kernels), architectures
        self.modules: list[Sequence[Kernel]] = []  # the kernels that share each image

    def images(self, platform: Platform) -> dict[str, int]:
        """By suffix. The oldest PTX runs on every newer GPU, and the newest makes more of one."""
        numbers = self.architectures if has_cuda(platform) else ()
        ends = (*numbers[:1], *numbers[-1:])
        return {f"sm_{n}.cubin": n for n in numbers} | {f"sm_{n}.ptx": n for n in ends}

    def path(self, module: Sequence[Kernel], suffix: str) -> Path:
        return folder_of(module) / f"nvrtc-{nvrtc.version()}" / suffix

    def jobs(self, unit: Unit) -> Iterator[Job]:
        if module := [kernel for kernel in unit.kernels if kernel in self._kernels]:
            self.modules.append(module)
            source = unit.source(module, "cu")
            yield from (partial(self._compiled, module, source, n) for n in self.architectures)

    def _compiled(self, module: Sequence[Kernel], source: str, number: int) -> Path:
        def make(report: Path) -> None:
            made = nvrtc.compile_cuda(source, module[0].name, number, sources.SUPPORT_FOLDERS)
            for suffix, code in (("cubin", made.cubin), ("ptx", made.ptx)):
                with replacing(self.path(module, f"sm_{number}.{suffix}")) as draft:
                    draft.write_bytes(code)
            report.write_text(json.dumps(made.resources))

        return cached(self.path(module, f"sm_{number}.json"), make)

    def resources(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for module in self.modules:
            found |= {kernel.name: {} for kernel in module}
            for number in self.architectures:
                report = json.loads(self.path(module, f"sm_{number}.json").read_text())
                for kernel in module:
                    own = {name: used for name, used in report.items() if name.endswith(kernel.key)}
                    found[kernel.name][f"sm_{number}"] = own
        return found


class HostObjects:
    """One platform's objects, and the library that they are linked into."""

    def __init__(self, compiler: Compiler, device: DeviceCode) -> None:
        self._compiler, self._device, self._objects = compiler, device, list[Path]()
        self._tag = digest(compiler.identity, generator_digest())[:12]
        self._key = ""

    def runtime_job(self) -> Job:
        files = sorted(sources.SUPPORT_FOLDERS[-1].glob("*.cc"))
        source = joined({file.name: file.read_text("utf-8") for file in files})
        return self._object(source, cache_folder() / "runtime" / self._tag / "runtime.o")

    def jobs(self, unit: Unit) -> Iterator[Job]:
        every = targets(self._compiler.platform)
        built = {kernel: compiled_for(kernel, every) for kernel in unit.kernels}
        for target in every:
            if own := [kernel for kernel in unit.kernels if target in built[kernel]]:
                made = folder_of(own) / self._tag / f"{target.name}.o"
                yield self._object(unit.source(own, "cc"), made, target.compiler_flags)

    def table_job(self, table: str, texts: Mapping[str, str]) -> Job:
        """The table includes the launchers among the `texts`."""
        self._key = digest(table, self._tag, bool(self._device.architectures) and nvrtc.version())
        made = cache_folder() / "libraries" / f"{self._key}.o"
        launchers = {name: text for name, text in texts.items() if name.endswith(".launch.cc")}
        return self._object(table, made, headers=launchers)

    def _object(
        self,
        source: str,
        made: Path,
        flags: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> Job:
        def make(draft: Path) -> None:
            with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
                for name, text in {**(headers or {}), "unit.cc": source}.items():
                    Path(folder, name).write_text(text, "utf-8")
                self._compiler.compile(Path(folder, "unit.cc"), draft, flags)

        self._objects.append(made)
        return partial(cached, made, make)

    def link(self) -> Path:
        """Once all the jobs are done."""

        def make(draft: Path) -> None:
            with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
                self._compiler.link([*self._objects, *self._embedded(Path(folder))], draft)

        suffix = self._compiler.platform.suffix
        return cached(cache_folder() / "libraries" / f"{self._key}{suffix}", make)

    def _embedded(self, folder: Path) -> list[Path]:
        """The object that holds the device code, if there is any."""
        device, symbols = self._device, []
        for module in device.modules:
            for suffix in device.images(self._compiler.platform):
                symbols.append(sources.image_symbol(module, suffix))
                shutil.copyfile(device.path(module, suffix), folder / symbols[-1])
        if not symbols:
            return []
        (folder / "images.cc").write_text(sources.images_source(symbols), "utf-8")
        self._compiler.compile(folder / "images.cc", folder / "images.o")
        return [folder / "images.o"]
