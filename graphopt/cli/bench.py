"""`graphopt bench`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from graphopt.cli.common import FILE, Command, Number, echo_json, size_options, warn


def _parse_ranges(
    _: click.Context, __: click.Parameter, given: tuple[str, ...]
) -> dict[str, tuple[int, int]]:
    ranges = {}
    for text in given:
        match = re.fullmatch(r"(.+)=(\d{1,18}):(\d{1,18})", text, re.DOTALL)
        if match is None or int(match[2]) > int(match[3]):
            raise click.BadParameter(f"{text!r} is not like length=8:512")
        ranges[match[1]] = int(match[2]), int(match[3])
    return ranges


@click.command(cls=Command)
@click.argument("first", metavar="A", type=FILE)
@click.argument("second", metavar="[B]", type=FILE, required=False)
@click.option(
    "--provider",
    "device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    help="Where to run.  [default: cuda if it works, else cpu]",
)
@click.option("--cuda-graph", is_flag=True, help="Capture a CUDA graph, and time its replay.")
@click.option(
    "--threads",
    type=click.IntRange(0, 4096),
    default=0,
    help="CPU threads.  [default: onnxruntime's choice]",
)
@click.option(
    "--inputs",
    "feeds_files",
    type=FILE,
    multiple=True,
    help="An .npz file of inputs. With several, each call takes the next.",
)
@size_options(
    "The shape of a made-up input.",
    "The size of a named dim.  [default: 1 for an input's first axis, else 128]",
)
@click.option(
    "--vary",
    multiple=True,
    callback=_parse_ranges,
    metavar="NAME=LOW:HIGH",
    help="Give a named dim another size in each call, as a server would.",
)
@click.option(
    "--seconds",
    type=Number(0, 86_400),
    default=3,
    show_default=True,
    help="How long to keep timing.",
)
@click.option("--library/--no-library", default=True, help="Use the library beside a model.")
@click.option("--by-operator", is_flag=True, help="Also give the time of each operator.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def bench(first: Path, second: Path | None, as_json: bool, **options: Any) -> None:
    """Time a model, or two side by side."""
    from graphopt.explain.timings import show_bench
    from graphopt.timing.bench import bench as measure

    figures = measure([first] if second is None else [first, second], **options)
    warn(figures["warnings"])
    (echo_json if as_json else show_bench)(figures)
