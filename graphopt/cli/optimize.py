"""`graphopt optimize`."""

from __future__ import annotations

import gc
import json
from pathlib import Path
from typing import Any

import click

from graphopt.cli.common import FILE, Command, parse_dims, parse_shapes


@click.command(cls=Command)
@click.argument("model", type=FILE)
@click.option("-o", "--output", type=FILE, help="The optimised model.  [default: MODEL.opt.onnx]")
@click.option(
    "--target",
    type=click.Choice(["all", "cuda", "cpu", "onnx"]),
    default="all",
    show_default=True,
    help="The devices to plan for. onnx: standard operators only, and no library.",
)
@click.option(
    "--fuse",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    show_default=True,
    help="always: ignore the cost model.",
)
@click.option(
    "--keep", multiple=True, metavar="GLOB", help="Leave these nodes out of every fusion."
)
@click.option(
    "--arch",
    multiple=True,
    metavar="sm_NN...",
    help="CUDA architectures.  [default: the GPUs present, else sm_80 and sm_90]",
)
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    callback=parse_shapes,
    metavar="NAME:1,3,224,224...",
    help="Fix an input's shape.",
)
@click.option(
    "--dim",
    "dims",
    multiple=True,
    callback=parse_dims,
    metavar="NAME=N...",
    help="Fix a named dim.",
)
@click.option("--verify/--no-verify", default=True, help="Check the result against the original.")
@click.option("--inputs", type=FILE, help="An .npz file of inputs for the check.")
@click.option("--rtol", type=click.FloatRange(0), help="The check's relative tolerance.")
@click.option("--atol", type=click.FloatRange(0), help="The check's absolute tolerance.")
@click.option("--passes", metavar="A,B", help="Run only these passes.")
@click.option("--skip", multiple=True, metavar="A,B", help="Leave these passes out.")
@click.option(
    "--dump-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the IR here after each pass that changes it.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def optimize(model: Path, output: Path | None, as_json: bool, **options: Any) -> None:
    """Write a smaller model, and a library of fused kernels beside it.

    Exits 0 on success, 1 if the result fails verification, and 2 on bad usage or input.
    """
    gc.set_threshold(200_000)  # a graph is many small objects, and few of them are garbage
    from graphopt import pipeline, result, terminal

    output = output or model.with_name(f"{model.name.removesuffix('.onnx')}.opt.onnx")
    result.refuse_overwriting(output, [model])
    with terminal.progress_display() as progress:
        optimised = pipeline.optimize(model, progress=progress, **options)
        progress("Writing", None)
        files = optimised.save(output)
    for warning in optimised.stats["warnings"]:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        paths = {role: str(path) for role, path in files.items()}
        click.echo(json.dumps({**optimised.stats, "files": paths}, indent=1))
    else:
        terminal.show_summary(optimised.stats, files)
