"""The kernels' sources, generated once each and gathered into units that are compiled together.

A compiler takes longer to start than to compile a small kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt.cpu.targets import Target
from graphopt.fusion.kernel import Kernel
from graphopt.ir.hashing import digest
from graphopt.library import sources
from graphopt.library.cache import cache_folder, cached

# About two seconds of compiling. It does not follow the cores, so that no library does.
_UNIT_CHARACTERS = 200_000


@dataclass(frozen=True)
class Unit:
    kernels: Sequence[Kernel]
    texts: Mapping[str, str]  # by file name

    def source(self, kernels: Iterable[Kernel], suffix: str) -> str:
        names = (f"{kernel.name}.{suffix}" for kernel in kernels)
        return joined({name: self.texts[name] for name in names})


def joined(texts: Mapping[str, str]) -> str:
    """One source, in which a compiler's message still names the right file and line."""
    return "".join(f'#line 1 "{name}"\n{text}\n' for name, text in texts.items())


def folder_of(kernels: Iterable[Kernel]) -> Path:
    """In the cache, for what is made of these kernels together."""
    return cache_folder() / "kernels" / digest([kernel.key for kernel in kernels])[:16]


def units(
    kernels: Sequence[Kernel], built_for: Sequence[Target], on_gpu: Collection[Kernel]
) -> Iterator[Unit]:
    """Each as soon as its kernels have been generated."""
    members, texts = list[Kernel](), dict[str, str]()
    for kernel in kernels:
        members.append(kernel)
        paths = _generated(kernel, built_for, kernel in on_gpu)
        texts |= {path.name: path.read_text("utf-8") for path in paths}
        if sum(map(len, texts.values())) >= _UNIT_CHARACTERS or kernel is kernels[-1]:
            yield Unit(members, texts)
            members, texts = [], {}


def _generated(kernel: Kernel, built_for: Sequence[Target], with_cuda: bool) -> list[Path]:
    """The kernel's source files: for the CPU, and then for the GPU and its launcher."""
    folder = folder_of([kernel])
    cpu = folder / "-".join(target.name for target in built_for) / f"{kernel.name}.cc"
    device, launcher = (folder / f"{kernel.name}.{suffix}" for suffix in ("cu", "launch.cc"))

    def write_cuda(draft: Path) -> None:
        device_code, host_code = sources.cuda_sources(kernel)
        cached(device, lambda path: path.write_text(device_code, "utf-8"))
        draft.write_text(host_code, "utf-8")

    cached(cpu, lambda path: path.write_text(sources.cpu_source(kernel, built_for), "utf-8"))
    return [cpu, device, cached(launcher, write_cuda)] if with_cuda else [cpu]
