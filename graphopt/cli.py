"""The commands. Anything slow to import is imported inside them, so that `--help` is instant."""

from __future__ import annotations

import gc
import json
import re
from pathlib import Path
from typing import Any

import click

from graphopt.errors import GraphoptError, VerificationError
from graphopt.version import VERSION

_SHAPE = re.compile(r"(?:(.*):)?\[?(\d+(?:, ?\d+)*)?\]?", re.DOTALL)
_LISTS = {"--input-shape": r".*:\d+(,\d+)*", "--dim": r".+=\d+", "--arch": r"sm_\d+"}
_FILE = click.Path(dir_okay=False, path_type=Path)


class _Trouble(click.ClickException):
    exit_code = 2


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let one flag take several values, as in `--input-shape a:1,2 b:3`."""
        spread: list[str] = []
        for word in args:
            flag = spread[-2] if len(spread) > 1 else ""
            continues = (
                flag in _LISTS and not word.startswith("-") and re.fullmatch(_LISTS[flag], word)
            )
            spread += [flag, word] if continues else [word]
        return super().parse_args(ctx, spread)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except VerificationError as error:
            if ctx.params.get("as_json"):
                click.echo(json.dumps({**error.stats, "files": {}}, indent=1))
            raise click.ClickException(f"{error}; nothing was written") from None
        except (GraphoptError, OSError) as error:
            raise _Trouble(str(error)) from None


def _shapes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for text in given:
        if (match := _SHAPE.fullmatch(text)) is None:
            raise click.BadParameter(f"{text!r} is not like input:1,3,224,224")
        shapes[match[1] or ""] = [int(size) for size in match[2].split(",")] if match[2] else []
    return shapes


def _dims(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in given]
    for name, equals, size in pairs:
        if not name or not size.isdecimal():
            raise click.BadParameter(f"{name + equals + size!r} is not like batch=1")
    return {name: int(size) for name, _, size in pairs}


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="graphopt")
def main() -> None:
    """Simplify ONNX models and compile fused CUDA and CPU kernels for onnxruntime."""


@main.command(cls=_Command)
@click.argument("model", type=_FILE)
@click.option("-o", "--output", type=_FILE, help="The optimised model.  [default: MODEL.opt.onnx]")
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
    callback=_shapes,
    metavar="NAME:1,3,224,224...",
    help="Fix an input's shape.",
)
@click.option(
    "--dim", "dims", multiple=True, callback=_dims, metavar="NAME=N...", help="Fix a named dim."
)
@click.option("--verify/--no-verify", default=True, help="Check the result against the original.")
@click.option("--inputs", type=_FILE, help="An .npz file of inputs for the check.")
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


@main.command(cls=_Command)
def passes() -> None:
    """List the passes, in the order in which they run."""
    from graphopt.pipeline import all_passes

    for each in all_passes():
        click.echo(f"{each.name:16}{each.summary}")
