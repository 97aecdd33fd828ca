"""What a person sees of `optimize` and `verify`: progress, a summary, or what went wrong."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from graphopt.explain.wording import (
    account_rows,
    counted,
    fault_rows,
    mention,
    padding_note,
    precision_notes,
    suggestion_note,
    tuning_note,
    verdict_notes,
)
from graphopt.io.runtime import CPU, CPU_ONLY_KEY, CUDA
from graphopt.ir.operators import known
from graphopt.ir.text import printable, quoted
from graphopt.results.model import own_library
from graphopt.serving.cuda import cuda_options
from graphopt.serving.header import read_header

_COLOURS = {"passed": "green", "failed": "red", "inconclusive": "yellow", "skipped": "yellow"}
_SHOWN_LEFT = 3
_SHOWN_OUTPUTS = 8
_PIPED_WIDTH = 100_000  # a pipe has no edge, and a folded name cannot be searched for
Cell = str | Text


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


def show(*parts: RenderableType) -> None:
    """Tables are folded to the terminal. Plain lines are not, so that they can be copied."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPED_WIDTH
    with console.capture() as captured:
        for part in parts:
            is_line = isinstance(part, str | Text)
            console.print(_safe(part) if isinstance(part, str) else part, soft_wrap=is_line)
    console.file.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _safe(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else Text(printable(cell))


def facts(rows: Iterable[tuple[str, Cell]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(label, _safe(value))
    return grid


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A title that starts with ">" is that of a column of numbers."""
    made = Table(box=None, pad_edge=False)
    for title in titles:
        if title.startswith(">"):
            made.add_column(title[1:], justify="right", no_wrap=True)
        else:
            made.add_column(title, overflow="fold")
    for row in rows:
        made.add_row(*(_safe(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    return made


def verdict(found: Mapping[str, Any], word: str = "") -> Text:
    notes = (f"; {printable(note)}" for note in verdict_notes(found))
    return Text.assemble((word or found["status"], _COLOURS[found["status"]]), *notes)


def warn_if_inconclusive(found: Mapping[str, Any], meaning: str) -> None:
    """It comes last, and on standard error, so that no summary or pipe buries it."""
    if found["status"] == "inconclusive":
        text = printable(f"\nINCONCLUSIVE: {found['detail']}.\n{meaning}")
        sys.stdout.flush()
        Console(stderr=True).print(Text(text, "bold yellow"), soft_wrap=True)


def _show_outputs(outputs: Sequence[Mapping[str, Any]]) -> None:
    """Of many outputs, the furthest off."""
    forms = {"max_error": ".1e", "relative_error": ".1e", "cosine": ".6f", "top1": ".2%"}
    measured = [each for each in outputs if any(each[key] is not None for key in forms)]
    if len(measured) > _SHOWN_OUTPUTS:
        measured.sort(key=lambda each: -(each["relative_error"] or 0))
    rows = [
        [each["name"], *("" if each[k] is None else format(each[k], f) for k, f in forms.items())]
        for each in measured[:_SHOWN_OUTPUTS]
    ]
    if len(measured) > _SHOWN_OUTPUTS:
        rows.append([f"and {len(measured) - _SHOWN_OUTPUTS} nearer ones"])
    if rows:
        show("", table(("Output", ">Largest error", ">Relative", ">Cosine", ">Top-1"), rows))


def show_summary(stats: Mapping[str, Any], files: Mapping[str, Path]) -> None:
    """What was gained and how to serve it come first."""
    nodes, size, models = stats["nodes"], stats["bytes"], stats.get("models")
    gains: list[tuple[str, Cell]] = [*account_rows(stats.get("account", {}), _SHOWN_LEFT)]
    if models and stats["kernels"]:
        kernels = counted(len(stats["kernels"]), "kernel")
        gains.append(("Library", f"{kernels} for {counted(len(models), 'model')}"))
    gains.append(("Nodes", f"{nodes['before']:,} -> {nodes['after']:,}"))
    gains.append(("Size", f"{decimal(size['before'])} -> {decimal(size['after'])}"))
    show(facts(gains))
    if stats["platforms"]:
        show("\nTo serve it:", *(f"  {line}" for line in _serving_lines(stats, files)))
    rows: list[tuple[str, Cell]] = []
    for name, own in (models or {"": stats}).items():
        if "precision" in own:
            notes = [name] * bool(name) + precision_notes(own["precision"])
            rows.append(("Precision", "\n".join(notes)))
        if notes := [padding_note(each) for each in own["padding"] if each["kernels"]]:
            rows.append(("Padding", "\n".join([name] * bool(name) + notes)))
    advice = (each for own in (models or {"": stats}).values() for each in own["suggestions"])
    if notes := list(dict.fromkeys(map(suggestion_note, advice))):
        rows.append(("Faster with", "\n".join(notes)))
    if "tuning" in stats:
        rows.append(("Tuning", tuning_note(stats["tuning"])))
    if stats["cuda_architectures"]:
        ran = "and run" if stats["verification"]["ran_cuda"] else "but not run"
        rows.append(("CUDA", f"compiled for {', '.join(stats['cuda_architectures'])} {ran}"))
    if foreign := [name for name, own in stats["platforms"].items() if not own["runs_here"]]:
        rows.append(("Platforms", f"compiled for {', '.join(foreign)} but not run"))
    rows.append(("Verification", verdict(stats["verification"])))
    rows.append(_wrote(files))
    show("", facts(rows))
    if models:
        show("", _model_table(models))
    _show_outputs(stats["verification"]["outputs"])


def show_part(stats: Mapping[str, Any], files: Mapping[str, Path]) -> None:
    nodes, size = stats["nodes"], stats["bytes"]
    rows = [
        ("Nodes", f"{nodes['after']:,} of {nodes['before']:,}"),
        ("Size", f"{decimal(size['after'])} of {decimal(size['before'])}"),
    ]
    for role in ("inputs", "outputs"):
        lines = (f"{quoted(each['name'])}: {each['type']}" for each in stats[role])
        rows.append((role.title(), "\n".join(lines)))
    show(facts([*rows, _wrote(files)]))


def _wrote(files: Mapping[str, Path]) -> tuple[str, str]:
    return "Wrote", "\n".join(map(str, reversed(list(files.values()))))


def _model_table(models: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = (
        (
            name,
            *(own["nodes"][when] for when in ("before", "after")),
            own["fusions"],
            decimal(own["bytes"]["after"]),
            own["verification"]["status"],
        )
        for name, own in models.items()
    )
    return table(("Model", ">Nodes", ">Now", ">Fusions", ">Size", "Verification"), rows)


def _serving_lines(stats: Mapping[str, Any], files: Mapping[str, Path]) -> Iterator[str]:
    """For a folder's first model, and for this machine if it has a library."""
    model = str((files.get("model") or files["folder"] / min(stats["models"])).absolute())
    library = str(known(own_library(files)).absolute())
    yield "options = onnxruntime.SessionOptions()"
    if not stats["cuda_architectures"] and any(kernel["cpu_only"] for kernel in stats["kernels"]):
        yield f"options.add_session_config_entry({CPU_ONLY_KEY!r}, '1')"
    yield f"options.register_custom_ops_library({library!r})"
    if not stats["cuda_architectures"]:
        yield f"session = onnxruntime.InferenceSession({model!r}, options)"
        return
    settings = cuda_options(read_header(Path(model)).inputs)
    why = "  # cuDNN's attention would stall on each new shape" * bool(settings)
    yield f"cuda = {(CUDA, settings)!r}{why}"
    yield f"session = onnxruntime.InferenceSession({model!r}, options, [cuda, {CPU!r}])"


def failure_text(
    error: Exception, fault: Mapping[str, Any] | None, more: Sequence[tuple[str, str]]
) -> str:
    """It is not folded, since it holds options and a command to copy."""
    rows = [*(fault_rows(fault) if fault else ()), *more]
    lines = [f"{error}; no model was written", *(f"{label:13}{text}" for label, text in rows)]
    return printable("\n".join(lines))


def show_comparison(found: Mapping[str, Any]) -> None:
    words = {"passed": "agree", "failed": "differ"}
    rows: list[tuple[str, Cell]] = [("Verdict", verdict(found, words.get(found["status"], "")))]
    if first := found["first_divergence"]:
        rows += [("First wrong", f"%{quoted(first['tensor'])}"), ("", first["detail"])]
        rows += [("In A", mention(first["a"])), ("In B", mention(first["b"]))]
        rows += [("", f"its weight {quoted(name)} differs") for name in first["weights"]]
    rtol, atol = found["tolerance"]["rtol"], found["tolerance"]["atol"]
    absolute = "rtol times the local magnitude" if atol is None else f"{atol:g}"
    sets = len(found["input_sets"])
    rows += [
        (
            "Inputs",
            f"{found['inputs']} ({sets} sets)" if sets > 1 else found["inputs"] or "made up",
        ),
        ("Tolerance", f"rtol {rtol:g}, atol {absolute}"),
    ]
    rows += [("Limits", " ".join(found["limits"]))] * bool(found["limits"])
    show(facts([*rows, *(("Library", path) for path in found["libraries"])]))
    _show_outputs(found["outputs"])
