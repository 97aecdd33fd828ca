"""The source files of a kernel library."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from graphopt.cpu.dispatch import compiled_for, served_by
from graphopt.cpu.targets import Target, targets
from graphopt.fusion.decompose.random import DRAWS
from graphopt.fusion.emit.printer import Printed
from graphopt.fusion.emit.scopes import indented
from graphopt.fusion.kernel import Kernel
from graphopt.gpu import nvrtc
from graphopt.ir.model import Device
from graphopt.ir.node import Value
from graphopt.library.launchers import CpuLauncher, CudaLauncher

_PACKAGE = Path(__file__).parent.parent
SUPPORT_FOLDERS = tuple(_PACKAGE / part / "support" for part in ("fusion", "cpu", "gpu", "library"))
_DRAWS = f"const uint64* const {DRAWS.symbol.name}"


def _file(headers: Iterable[str], *parts: str) -> str:
    includes = (f'#include "{header}"' for header in headers)
    return "\n".join(
        [*includes, "", "namespace graphopt {", *parts, "}  // namespace graphopt", ""]
    )


def _launcher(space: str, name: str, lines: list[str]) -> str:
    body = "\n".join(indented(lines))
    return f"namespace {space} {{\nvoid {name}(Call& call) {{\n{body}\n}}\n}}  // namespace {space}"


def _cpu_code(kernel: Kernel, target: Target) -> list[str]:
    launcher = CpuLauncher(kernel, target)
    functions = (printed.source for printed in launcher.functions)
    draws = [f"{_DRAWS} = call.draws_on_host();"] * kernel.is_random
    entry = _launcher("GRAPHOPT_ISA", kernel.name, draws + launcher.lines)
    earlier = [_declared(launcher.fallback, kernel)] if launcher.fallback else []
    return [*earlier, "namespace {\n", *functions, "}  // namespace\n", entry]


def _declared(target: Target, kernel: Kernel) -> str:
    return f"namespace {target.name} {{ void {kernel.name}(Call&); }}"


def _instruction_headers(target: Target) -> Iterator[str]:
    names = (each.name for own in target.lineage for each in own.instructions)
    headers = [*(f"mma_{name}.h" for name in names), *["models.h"] * bool(target.base)]
    yield f"#ifdef GRAPHOPT_FOR_{target.name}"
    yield from (f'#include "{header}"' for header in headers)
    yield "#endif"


def cpu_source(kernel: Kernel, built_for: Sequence[Target] = targets()) -> str:
    """It is compiled once for each target. Only products are scheduled for each in its own way."""
    if not kernel.has_products:
        return _file(["call.h", "cpu.h"], *_cpu_code(kernel, built_for[-1]))
    includes, parts = list[str](), list[str]()
    for target in compiled_for(kernel, built_for):
        includes += _instruction_headers(target)
        parts += [f"#ifdef GRAPHOPT_FOR_{target.name}", *_cpu_code(kernel, target), "#endif"]
    return "\n".join([*includes, _file(["call.h", "cpu.h"], *parts)])


def device_source(functions: Sequence[Printed], *others: str) -> str:
    return _file(["device.cuh"], "", *(printed.source for printed in functions), *others)


def _beginning_draws(name: str) -> str:
    return (
        f'extern "C" __global__ void __launch_bounds__(1) {name}(\n'
        "    uint64* draws, uint64* runs, uint64 key, uint64 mask) {\n"
        "  begin_draws(draws, runs, key, mask);\n"
        "}\n"
    )


def cuda_sources(kernel: Kernel) -> tuple[str, str]:
    """The device code, and the host code that launches it."""
    launcher = CudaLauncher(kernel)
    beginning = [f"begin_draws_{kernel.key}"] * kernel.is_random
    names = ", ".join(f'"{name}"' for name in (*(p.name for p in launcher.functions), *beginning))
    table = f"const char* const {kernel.name}_functions[] = {{{names}}};\n"
    lines = ["using Index = int64;", "const auto [shared_limit, cluster_limit] = call.limits();"]
    lines += [f"{_DRAWS} = call.draws_on_device({len(launcher.functions)});"] * kernel.is_random
    host = _file(["call.h"], "", table, _launcher("cuda", kernel.name, lines + launcher.lines))
    return device_source(launcher.functions, *map(_beginning_draws, beginning)), host


def _operands(name: str, values: Sequence[Value]) -> str:
    def operand(value: Value) -> str:
        on_host = name.endswith("inputs") and value.type.values is not None
        return f"{{{value.dtype.code}, {value.dtype.size}, {str(on_host).lower()}}}"

    return f"const Operand {name}[] = {{{', '.join(map(operand, values))}}};"


def _tests(target: Target) -> str:
    runs_here = " && ".join(f"cpu::has_{feature}()" for feature in target.features) or "true"
    return f'    {{"{target.name}", [] {{ return {runs_here}; }}}},'


def image_symbol(module: Sequence[Kernel], suffix: str) -> str:
    return f"{module[0].name}_{suffix.replace('.', '_')}"


def images_source(symbols: Iterable[str]) -> str:
    """It embeds a file of each name."""
    return _file(["table.h"], *(f"EMBED({symbol});" for symbol in symbols))


def _image_list(module: Sequence[Kernel], images: Mapping[str, int]) -> Iterator[str]:
    entries = []
    for suffix, architecture in images.items():
        symbol = image_symbol(module, suffix)
        yield f"EMBEDDED({symbol});"
        entries.append(f"{{{architecture}, {str(suffix.endswith('ptx')).lower()}, {symbol}}}")
    yield f"const Image {module[0].name}_images[] = {{{', '.join(entries)}}};\n"


def library_source(
    domain: str,
    kernels: Sequence[Kernel],
    built_for: Sequence[Target],
    modules: Sequence[Sequence[Kernel]],
    images: Mapping[str, int],
) -> str:
    """The table of ops. The kernels of a module share their device code.

    `images` gives the architecture of each version of that code, by suffix.
    """
    head, entries = ["arm.h", "table.h", "x86.h"], []
    lines = [line for module in modules if images for line in _image_list(module, images)]
    module_of = {kernel: module[0].name for module in modules for kernel in module}
    for kernel in kernels:
        name = kernel.name
        own = compiled_for(kernel, built_for)
        lines += [_declared(target, kernel) for target in own]
        lines += [_operands(f"{name}_inputs", kernel.body.inputs)]
        lines += [_operands(f"{name}_outputs", kernel.body.outputs)]
        serving = served_by(kernel, built_for)
        cpu = ", ".join(f"{target.name}::{name}" if target else "nullptr" for target in serving)
        lines += [f"const Launcher {name}_launchers[] = {{{cpu}}};"]
        entry = f'"{name}", LIST({name}_inputs), LIST({name}_outputs), {name}_launchers'
        entry += f", Device::{kernel.device.name}, {str(kernel.is_random).lower()}"
        if images and kernel.device is not Device.CPU:
            head.append(f"{name}.launch.cc")
            entry += f", cuda::{name}, LIST({name}_functions), LIST({module_of[kernel]}_images)"
            if kernel.has_products:
                entry += f", {{{kernel.factor_type.code}, {kernel.factor_type.size}}}"
        entries.append(f"    {{{entry}}},")
        lines.append("")
    major, minor = nvrtc.release() if images else (0, 0)
    tests = map(_tests, built_for)
    tail = [
        *("const Target targets[] = {", *tests, "};"),
        "const List<Target> kTargets = LIST(targets);",
        *("const Operator operators[] = {", *entries, "};"),
        "const List<Operator> kOperators = LIST(operators);",
        f'const char kDomain[] = "{domain}";',
        f"const int kCudaRelease = {1000 * major + 10 * minor};",
    ]
    return _file(head, "", *lines, *tail, "")
