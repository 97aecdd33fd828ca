"""All that there is to say of one kernel, as a text per topic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphopt.cpu.targets import targets
from graphopt.fusion.emit.listing import domain_lines, loop_lines
from graphopt.fusion.emit.scopes import indented
from graphopt.fusion.kernel import Kernel
from graphopt.gpu.emitter import shared_starts
from graphopt.ir.model import Call, Device
from graphopt.ir.text import listing, quoted
from graphopt.library.build import Build
from graphopt.library.launchers import CpuLauncher, CudaLauncher, Launcher


def _sections(parts: Iterable[tuple[str, list[str]]]) -> str:
    return "\n".join("\n".join([f"{title}:", *indented(lines), ""]) for title, lines in parts)


def _resources(launcher: Launcher, measured: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    for printed in launcher.functions:
        lines = [f"shared memory: {shared_starts(printed.function)[-1]} bytes"]
        for architecture, functions in measured.items():
            used = functions[printed.name]
            lines.append(
                f"{architecture}: {used['registers']} registers, {used['stack_bytes']} bytes of "
                f"stack, {used['spill_bytes']} bytes spilled"
            )
        yield printed.name, lines


def kernel_texts(
    kernel: Kernel, calls: Sequence[Call], build: Build, with_cuda: bool
) -> dict[str, str]:
    """By file name. The sources and the registers are there once the kernel is compiled."""
    uses = "".join(f"# used for {' '.join(map(quoted, call.origin.names))}\n" for call in calls)
    texts = {"nodes.ir": f"{listing(calls[0].function, hashes=False)}\n{uses}"}
    for device in ("cuda", "cpu") if with_cuda and kernel.device is not Device.CPU else ("cpu",):
        launcher = (
            CudaLauncher(kernel)
            if device == "cuda"
            else CpuLauncher(kernel, targets()[-1].lineage[-1])
        )
        schedules = launcher.schedules
        for suffix in ("cu", "launch.cc") if device == "cuda" else ("cc",):
            if source := build.sources.get(f"{kernel.name}.{suffix}"):
                texts[f"{device}.{suffix}"] = source
        texts[f"{device}.domains"] = _sections((n, domain_lines(s)) for n, s in schedules.items())
        texts[f"{device}.loops"] = _sections(
            (printed.name, loop_lines(printed.function)) for printed in launcher.functions
        )
        if device == "cuda":
            measured = build.resources.get(kernel.name, {})
            texts["cuda.resources"] = _sections(_resources(launcher, measured))
    return texts
