"""What a person sees of `graphopt bench`."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from graphopt.explain.terminal import facts, show, table
from graphopt.explain.wording import counted, duration
from graphopt.ir.text import quoted

_SHOWN_INPUTS, _SHOWN_OPERATORS = 4, 14
_CLOCKS = {
    "launch": "These are not times on the GPU: this onnxruntime reports only how long a launch "
    "takes. With CUDA_LAUNCH_BLOCKING=1, each node waits for the GPU.",
    "launch and device": "Each time includes a launch, and a wait for the GPU.",
}


def _operator_table(model: Mapping[str, Any]) -> Table:
    operators = model["operators"]
    total, rest = sum(each["seconds"] for each in operators) or 1, operators[_SHOWN_OPERATORS:]

    def row(name: str, parts: Sequence[Mapping[str, Any]]) -> Sequence[object]:
        calls, seconds = (sum(part[key] for part in parts) for key in ("calls", "seconds"))
        return name, calls, duration(seconds), f"{seconds / total:.1%}"

    rows = [row(quoted(each["operator"]), [each]) for each in operators[:_SHOWN_OPERATORS]]
    rows += [row(f"and {len(rest)} more", rest)] if rest else []
    time = ">Launch time" if model["operator_clock"] == "launch" else ">Time"
    return table((f"Operators of {model['path']}", ">Calls", time, ">Share"), rows)


def _latency_row(model: Mapping[str, Any]) -> list[str]:
    first, *others = model["first_calls"]
    new = [statistics.median(others), max(others)] if others else []
    times = (first, *new, model["tail"]["p99"], model["tail"]["most"])
    return [_name(model), *map(duration, times)]


def _name(model: Mapping[str, Any]) -> str:
    return str(model["path"]) + " + library" * bool(model["library"])


def show_bench(figures: Mapping[str, Any]) -> None:
    shapes = [f"{quoted(name)} {shape}" for name, shape in figures["inputs"].items()]
    more = [f"and {len(shapes) - _SHOWN_INPUTS} more"] * (len(shapes) > _SHOWN_INPUTS)
    listed = ", ".join(shapes[:_SHOWN_INPUTS] + more) or "none"
    others = len(figures["shapes"]) - 1
    listed += f"; then {counted(others, 'other')} in turn" * bool(others)
    setting = [
        ("Device", figures["device"].upper() + ", replaying a CUDA graph" * figures["cuda_graph"]),
        ("Inputs", "made up: " * figures["made_up_inputs"] + listed),
        ("Rounds", f"{figures['rounds']:,}"),
    ]
    rows = []
    for model in figures["models"]:
        times = {key: duration(seconds) for key, seconds in model["seconds"].items()}
        middle = f"{times['low']} to {times['high']}"
        rows.append((_name(model), times["median"], middle, times["least"]))
    parts: list[RenderableType] = [facts(setting), ""]
    parts.append(table(("Model", ">Median", ">Middle half", ">Least"), rows))
    new = (">New shape", ">Slowest new shape") if others else ()
    titles = ("Single calls", ">First", *new, ">99th percentile", ">Slowest")
    parts += ["", table(titles, map(_latency_row, figures["models"]))]
    if (ratio := figures["speed_up"]) is not None:
        verdict = f"{ratio['median']:.2f}x ({ratio['low']:.2f}x to {ratio['high']:.2f}x)"
        noise = ", which is within the noise" * (ratio["low"] <= 1 <= ratio["high"])
        parts += ["", f"Speed-up of the second: {verdict}{noise}"]
    for model in figures["models"]:
        if model["operators"] is not None:
            parts += ["", _operator_table(model)]
    if note := _CLOCKS.get(figures["models"][0]["operator_clock"]):
        parts += ["", note]
    show(*parts)
