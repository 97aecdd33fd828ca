"""The figures of `graphopt bench`, for a terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from graphopt.ir.text import quoted

_SHOWN_INPUTS, _SHOWN_OPERATORS = 4, 14


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _table(first: str, *others: str) -> Table:
    columns = (Column(title, justify="right", no_wrap=True) for title in others)
    return Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False)


def _operator_table(path: str, operators: Sequence[Mapping[str, Any]]) -> Table:
    table = _table(f"Operators of {path}", "Calls", "Time", "Share")
    total, rest = sum(each["seconds"] for each in operators) or 1, operators[_SHOWN_OPERATORS:]
    rows = [(quoted(each["operator"]), [each]) for each in operators[:_SHOWN_OPERATORS]]
    for name, parts in rows + [(f"{len(rest)} more", list(rest))] * bool(rest):
        calls, seconds = (sum(part[key] for part in parts) for key in ("calls", "seconds"))
        table.add_row(name, f"{calls:,}", _duration(seconds), f"{seconds / total:.1%}")
    return table


def show_bench(figures: Mapping[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    shapes = [f"{quoted(name)} {shape}" for name, shape in figures["inputs"].items()]
    more = [f"{len(shapes) - _SHOWN_INPUTS} more"] * (len(shapes) > _SHOWN_INPUTS)
    device = figures["device"].upper() + " with a CUDA graph" * figures["cuda_graph"]
    inputs = "made-up inputs" if figures["made_up_inputs"] else "the inputs"
    listed = ", ".join(shapes[:_SHOWN_INPUTS] + more) or "(none)"
    console.print(f"{figures['rounds']:,} rounds on {device}, with {inputs} {listed}\n")

    table = _table("Model", "Median", "Middle half", "Least")
    for model in figures["models"]:
        times = {key: _duration(seconds) for key, seconds in model["seconds"].items()}
        name = model["path"] + " + library" * model["library"]
        table.add_row(name, times["median"], f"{times['low']} to {times['high']}", times["least"])
    console.print(table)
    if (ratio := figures["speed_up"]) is not None:
        verdict = f"{ratio['median']:.2f}x ({ratio['low']:.2f}x to {ratio['high']:.2f}x)"
        noise = ", which is within the noise" * (ratio["low"] <= 1 <= ratio["high"])
        console.print(f"\nSpeed-up of the second: {verdict}{noise}")
    for model in figures["models"]:
        if model["operators"] is not None:
            console.print("", _operator_table(model["path"], model["operators"]))
