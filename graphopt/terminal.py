"""What a person sees: progress while graphopt works, and a summary afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_COLOURS = {"passed": "green", "inconclusive": "yellow", "skipped": "yellow"}
_SHOWN_KERNELS = 12


@contextmanager
def progress_display() -> Iterator[Callable[[str, float | None], None]]:
    console = Console(stderr=True)
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description:12}"),
        BarColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:
        task = bars.add_task("Starting", total=None)

        def show(stage: str, fraction: float | None) -> None:
            bars.tasks[0].total = None if fraction is None else 1
            bars.update(task, description=stage, completed=fraction or 0)

        yield show


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _verdict(stats: Mapping[str, Any]) -> Text:
    found = stats["verification"]
    notes = [found["detail"]] if found["detail"] else []
    if found["max_error"] is not None:
        notes.append(f"largest difference {found['max_error']:.1e}")
    if found["kernels_checked"]:
        notes.append(f"{found['kernels_checked']} of {len(stats['kernels'])} kernels checked alone")
    return Text.assemble((found["status"], _COLOURS[found["status"]]), *(f"; {n}" for n in notes))


def _kernel_table(kernels: list[dict[str, Any]]) -> Table:
    """A row for each structure: kernels that differ only in their sizes go together."""
    families: dict[str, list[dict[str, Any]]] = {}
    for kernel in kernels:
        families.setdefault(kernel["structure"], []).append(kernel)
    table = Table(box=None, pad_edge=False)
    for title in ("Uses", "Kernels"):
        table.add_column(title, justify="right")
    table.add_column("Fused operators")
    rows = [
        (sum(k["uses"] for k in f), len(f), " ".join(f[0]["operators"])) for f in families.values()
    ]
    for row in sorted(rows, key=lambda row: -row[0])[:_SHOWN_KERNELS]:
        table.add_row(*map(str, row))
    if len(rows) > _SHOWN_KERNELS:
        table.add_row("", "", f"and {len(rows) - _SHOWN_KERNELS} more")
    return table


def show_summary(stats: Mapping[str, Any], files: Mapping[str, Path]) -> None:
    console, nodes, size = (
        Console(highlight=False, markup=False, emoji=False),
        stats["nodes"],
        stats["bytes"],
    )
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold")
    facts.add_column(overflow="fold")
    stages = [nodes["before"], nodes["simplified"]] + [nodes["after"]] * bool(stats["fusions"])
    labels = ("", " simplified", " fused")
    facts.add_row(
        "Nodes", " -> ".join(f"{n:,}{label}" for n, label in zip(stages, labels, strict=False))
    )
    facts.add_row("Size", f"{decimal(size['before'])} -> {decimal(size['after'])}")
    if stats["target"] != "onnx":
        facts.add_row(
            "Fusions",
            f"{stats['fusions']:,}, served by {_counted(len(stats['kernels']), 'kernel')}",
        )
    if stats["cuda_architectures"]:
        ran = "and run" if stats["verification"]["ran_cuda"] else "but not run"
        facts.add_row("CUDA", f"compiled for {', '.join(stats['cuda_architectures'])} {ran}")
    facts.add_row("Verification", _verdict(stats))
    facts.add_row("Wrote", Text("\n".join(str(files[role]) for role in reversed(list(files)))))
    console.print(facts)
    if stats["kernels"]:
        console.print("", _kernel_table(stats["kernels"]))
    if "library" in files:
        lines = [
            "options = onnxruntime.SessionOptions()",
            f"options.register_custom_ops_library({str(files['library'].absolute())!r})",
            f"session = onnxruntime.InferenceSession({str(files['model'].absolute())!r}, options)",
        ]
        console.print("\nTo serve it:", *(f"  {line}" for line in lines), sep="\n", soft_wrap=True)
