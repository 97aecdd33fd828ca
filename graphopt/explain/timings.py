"""What a person sees of `graphopt bench`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from graphopt.explain.terminal import facts, show, table
from graphopt.explain.wording import duration
from graphopt.ir.text import quoted

_SHOWN_INPUTS, _SHOWN_OPERATORS = 4, 14


def _operator_table(path: str, operators: Sequence[Mapping[str, Any]]) -> Table:
    total, rest = sum(each["seconds"] for each in operators) or 1, operators[_SHOWN_OPERATORS:]

    def row(name: str, parts: Sequence[Mapping[str, Any]]) -> Sequence[object]:
        calls, seconds = (sum(part[key] for part in parts) for key in ("calls", "seconds"))
        return name, calls, duration(seconds), f"{seconds / total:.1%}"

    rows = [row(quoted(each["operator"]), [each]) for each in operators[:_SHOWN_OPERATORS]]
    rows += [row(f"and {len(rest)} more", rest)] if rest else []
    return table((f"Operators of {path}", ">Calls", ">Time", ">Share"), rows)


def show_bench(figures: Mapping[str, Any]) -> None:
    shapes = [f"{quoted(name)} {shape}" for name, shape in figures["inputs"].items()]
    more = [f"and {len(shapes) - _SHOWN_INPUTS} more"] * (len(shapes) > _SHOWN_INPUTS)
    listed = ", ".join(shapes[:_SHOWN_INPUTS] + more) or "none"
    setting = [
        ("Device", figures["device"].upper() + ", replaying a CUDA graph" * figures["cuda_graph"]),
        ("Inputs", "made up: " * figures["made_up_inputs"] + listed),
        ("Rounds", f"{figures['rounds']:,}"),
    ]
    rows = []
    for model in figures["models"]:
        times = {key: duration(seconds) for key, seconds in model["seconds"].items()}
        name = model["path"] + " + library" * model["library"]
        rows.append((name, times["median"], f"{times['low']} to {times['high']}", times["least"]))
    parts: list[RenderableType] = [facts(setting), ""]
    parts.append(table(("Model", ">Median", ">Middle half", ">Least"), rows))
    if (ratio := figures["speed_up"]) is not None:
        verdict = f"{ratio['median']:.2f}x ({ratio['low']:.2f}x to {ratio['high']:.2f}x)"
        noise = ", which is within the noise" * (ratio["low"] <= 1 <= ratio["high"])
        parts += ["", f"Speed-up of the second: {verdict}{noise}"]
    for model in figures["models"]:
        if model["operators"] is not None:
            parts += ["", _operator_table(model["path"], model["operators"])]
    show(*parts)
